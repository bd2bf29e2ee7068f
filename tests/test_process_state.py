"""Calling the library leaves the caller's process as it was."""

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
