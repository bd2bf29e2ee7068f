"""Ranks that stop answering, as real processes."""

import signal
import time

import psutil
import pytest

from tests.forked import fork_command
from tests.helpers import features, has_ended, start, steps_logged, wait_until

# With the Slurm tests, so that one worker does the waiting while the others keep the cores busy.
pytestmark = pytest.mark.xdist_group("waiting")

HANGING = ["--policy.class_path", "tests.training.policies.Hanging"]


@pytest.fixture
def training(tmp_path):
    """Starts a job, and returns it with its ranks once it has made a step."""
    started = []

    def begin(*options, start=fork_command):
        data, run = features(tmp_path / "data", [5, 9, 3, 12]), tmp_path / "run"
        job = start(
            "train", "--config", "tiny-gru", "--data", data, "--out", run, "--steps", 10**6,
            "--batch_size", 2, *options,
        )  # fmt: skip
        started.append(psutil.Process(job.pid))
        wait_until(lambda: steps_logged(run), job)
        ranks = sorted(started[0].children(), key=lambda child: child.pid)
        started.extend(ranks)
        return job, ranks

    yield begin
    try:
        # A process closes its pipes a moment before it has ended.
        wait_until(lambda: all(map(has_ended, started)), seconds=10)
    finally:
        for process in started:
            if not has_ended(process):
                process.kill()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stopped_rank_is_named_and_the_job_ends(rank, training):
    job, ranks = training("--devices", 2, "--timeout", 10)
    ranks[rank].suspend()
    _, err = job.communicate(timeout=120)
    assert job.returncode == 1 and f"error: Rank {rank} stopped answering" in err
    assert "10 s (--timeout)" in err and "Traceback" not in err


@pytest.mark.parametrize(("devices", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_a_rank_that_hangs_is_named_and_not_those_that_wait_for_it(devices, strategy, training):
    job, _ = training("--devices", devices, "--strategy", strategy, "--timeout", 10, *HANGING)
    _, err = job.communicate(timeout=120)
    assert job.returncode == 1 and f"Rank {devices - 1} hung while computing at step 3" in err


@pytest.mark.parametrize("devices", [1, 2])
def test_a_second_sigterm_does_not_wait(devices, training, tmp_path):
    job, _ = training("--devices", devices, *HANGING)
    wait_until(lambda: steps_logged(tmp_path / "run") == 2, job)
    time.sleep(1)
    job.terminate()
    time.sleep(3)  # Sooner, it would pass for an echo of the first.
    assert job.poll() is None
    job.terminate()
    job.communicate(timeout=60)
    assert job.returncode == 128 + signal.SIGTERM


def test_a_rank_that_is_ended_alone_takes_the_job_with_it(training):
    job, ranks = training("--devices", 2, *HANGING)
    deadline = time.monotonic() + 60
    while job.poll() is None and time.monotonic() < deadline:
        if not has_ended(ranks[1]):
            ranks[1].send_signal(signal.SIGTERM)
        time.sleep(0.5)
    assert job.poll() not in (None, 0)


def test_a_stopped_rank_does_not_outlive_a_killed_launcher(training):
    job, ranks = training("--devices", 2, start=start)
    ranks[1].suspend()
    job.kill()
    job.communicate(timeout=60)
    wait_until(lambda: all(map(has_ended, ranks)), seconds=30)
