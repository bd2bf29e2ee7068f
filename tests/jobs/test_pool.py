"""Watched processes and their pool, as real processes."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import psutil
import pytest

from onav.jobs.children import Child
from onav.jobs.pool import call_in_children, run_tasks
from onav.jobs.process import Died, Stalled
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Piece
from onav.sim.jobs.workers import run_units
from onav.support.errors import OnavError
from onav.support.trust import honours_trust_code, is_trusting
from tests.helpers import ROOT
from tests.jobs import workers
from tests.jobs.sleeping import Sleeping

pytestmark = pytest.mark.new_interpreters


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def child():
    with closing(Child("The child", {})) as child:
        assert child.call(os.getpid) == child.pid
        yield child


def test_a_child_raises_what_its_call_raised_and_goes_on(child):
    with pytest.raises(ConnectionResetError, match="server went away"):
        child.call(workers.lose_connection)
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ValueError: invalid literal"):
        child.call(partial(int, "x"))
    assert child.call(partial(bytes, 1 << 22)) == bytes(1 << 22)


def test_a_death_is_named_with_its_status(child):
    with pytest.raises(Died, match="The child ended with status 3"):
        child.call(partial(workers.exit_with, 3))


def test_only_silence_counts_towards_the_timeout(child):
    child.call(partial(workers.work_slowly, 0))
    assert child.call(partial(workers.work_slowly, 3), timeout=2) == "done"
    with pytest.raises(Stalled, match=rf"The child \(process {child.pid}\) made no progress"):
        child.call(workers.hang, timeout=0.1)


def test_a_suspended_child_that_cannot_take_a_large_call_has_stalled(child):
    child.send_signal(signal.SIGSTOP)
    with pytest.raises(Stalled):
        child.call(partial(len, bytes(1 << 24)), timeout=0.5)
    assert child.is_suspended


def test_trust_reaches_a_child_only_when_it_was_given():
    @honours_trust_code
    def ask(trust_code):
        with closing(Child("The child", {})) as child:
            return child.call(is_trusting)

    assert ask(trust_code=True) and not ask(trust_code=False)


def test_a_script_needs_no_main_guard_and_its_stdout_stays_its_own(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from functools import partial\n"
        "from onav.jobs.pool import call_in_children\n"
        "print(sorted(call_in_children([partial(print, 'noise')] * 3, 2, 60)))\n"
    )
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, env=variables)
    assert ran.stdout == "[0, 1, 2]\n" and ran.stderr.count("noise") == 3


def test_workers_take_a_group_each_and_stay_with_it():
    tasks = [partial(workers.identify) for _ in range(4)]
    groups = dict(zip(tasks, "abab", strict=True))
    alone = run_tasks(tasks, workers.Obedient, 0, 60, group_of=groups.get)
    assert [groups[task] for task, _ in alone] == list("aabb")
    groups = dict(zip(tasks, "aabb", strict=True))
    shared = dict(run_tasks(tasks, workers.Obedient, 2, 60, group_of=groups.get))
    assert len(shared) == 4 and [shared[tasks[0]][0], shared[tasks[2]][0]] == [0, 1]


def test_a_process_is_replaced_after_its_share_of_tasks():
    results = run_tasks([workers.identify] * 3, workers.Obedient, 1, 60, tasks_per_process=2)
    first, second, third = (pid for _, (_, pid) in results)
    assert first == second != third


def test_another_attempt_gets_a_new_process(tmp_path):
    def twice(worker, task):
        with pytest.raises(Died, match="Worker 0 ended with status -9"):
            worker.run(task)
        return worker.run(task)

    task = partial(workers.die_once, tmp_path / "marker")
    assert list(run_tasks([task], workers.Obedient, 1, 60, attempt=twice)) == [(task, "recovered")]


def test_one_error_ends_the_workers_that_are_still_busy():
    with pytest.raises(OnavError, match="It is refused"):
        list(run_tasks([workers.hang, workers.refuse], workers.Obedient, 2, 600))


def test_a_result_that_cannot_be_kept_ends_the_workers():
    def keep(piece, result):
        raise OnavError("The disk is full.")

    before = set(psutil.Process().children())
    pieces = [Piece(name=name, file=name, positions=(), cost=1) for name in ("quick", "slow")]
    with pytest.raises(OnavError, match="disk is full") as caught:
        run_units(Sleeping(), pieces, Runtime(sim="builtin", workers=2), keep)
    # `caught` still holds the frames, so garbage collection cannot have ended the workers.
    assert caught.traceback and set(psutil.Process().children()) <= before


def test_a_call_that_kills_its_child_ends_the_job():
    with pytest.raises(OnavError, match="Worker 1 ended with status -9.* will continue"):
        list(call_in_children([workers.hang, workers.die], 2, 600))
