"""Calling the library leaves the caller's process as it was."""

import re
import subprocess
import sys

from tests.helpers import ROOT

MINE = """
import onav.policies

class Mine(onav.policies.GRU):
    pass

class Stops:
    def reset(self, goal):
        pass

    def act(self, observations):
        return 0
"""


def test_no_call_changes_a_seed_a_filter_a_level_a_variable_or_the_path(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    command = [sys.executable, ROOT / "tests" / "library_calls.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


PROGRESS = """
import logging, sys
import onav

def make(out):
    print(out, file=sys.stderr)
    onav.make_houses(out, train=1, val=0, episodes_per_house=1)

make("shown")
logging.basicConfig(format="theirs: %(message)s")
make("handled")
logging.getLogger("onav").setLevel(logging.WARNING)
make("quiet")
"""


def test_a_function_shows_progress_and_keeps_to_the_callers_logging(tmp_path):
    command = [sys.executable, "-c", PROGRESS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.fullmatch(r"shown\nhouses 1/1.*\nhandled\ntheirs: houses 1/1.*\nquiet\n", done.stderr)


OWN_PROGRAM = """
import gc, weakref
from onav.support.imports import importing_libraries, own_the_process

class Cycle:
    def __init__(self):
        self.itself = self

own_the_process()
earlier = weakref.ref(Cycle())
with importing_libraries():
    import decimal
assert gc.isenabled() and gc.get_freeze_count() and earlier() is None
model = Cycle()
with importing_libraries():
    import decimal
model = weakref.ref(model)
gc.collect()
assert model() is None
"""


def test_onavs_own_programs_keep_their_imports_and_no_garbage():
    subprocess.run([sys.executable, "-c", OWN_PROGRAM], check=True)
