"""Signals, kills and full disks, done to real processes."""

import resource
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

import onav
from benchmarks.kill_stress import kill_repeatedly
from benchmarks.synthetic import random_samples, write_dataset
from onav.policies.saved import load_policy
from onav.training.launch.launcher import launch
from onav.training.launch.placement import Placement, given_placement
from tests.forked import fork_command
from tests.helpers import ROOT, features, json_lines, same_weights, start, steps_logged, wait_until


@pytest.fixture
def arguments(tmp_path):
    data = features(tmp_path / "data", [5, 9, 3, 12, 7])
    return [
        "train", "--config", "tiny-gru", "--data", data, "--out", tmp_path / "run",
        "--batch_size", 2,
    ]  # fmt: skip


def ranks_of(process):
    return sorted(psutil.Process(process.pid).children(), key=lambda child: child.pid)


def test_kill_9_at_random_moments_changes_no_bit(tmp_path):
    outcome = kill_repeatedly(tmp_path, kills=3, seed=0, start=fork_command)
    assert outcome["identical"] and outcome["kills"] == 3


def test_sigterm_to_one_rank_stops_all_at_one_saved_step(arguments, tmp_path, cli):
    process = fork_command(*arguments, "--steps", 10**6, "--devices", 2)
    wait_until(lambda: steps_logged(tmp_path / "run") > 2, process)
    assert "Another job is training" in cli(*arguments, "--devices", 1)[2]
    ranks_of(process)[1].terminate()
    _, err = process.communicate(timeout=120)
    step = steps_logged(tmp_path / "run")
    assert process.returncode == 143 and f"Saved step {step} on SIGTERM" in err
    assert not (tmp_path / "run" / "policy").exists()
    assert "Traceback" not in err and "\r" not in err
    assert [p.name for p in tmp_path.glob("run/checkpoints/*")] == [f"step-{step:08d}.ckpt"]


def test_a_warning_during_start_up_saves_after_the_first_step(arguments, tmp_path):
    process = start(*arguments, "--steps", 10**6, "--devices", 2)
    wait_until(lambda: len(ranks_of(process)) == 2, process)
    for target in (*ranks_of(process), process):
        target.send_signal(signal.SIGUSR1)
    _, err = process.communicate(timeout=300)
    assert process.returncode == 128 + signal.SIGUSR1 and "Saved step 1 on SIGUSR1" in err


def test_a_dead_rank_ends_the_job(arguments, tmp_path):
    process = fork_command(*arguments, "--steps", 10**6, "--devices", 2)
    wait_until(lambda: steps_logged(tmp_path / "run"), process)
    survivor, victim = ranks_of(process)
    victim.kill()
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1 and "error: Rank 1 died with status -9" in err
    assert not survivor.is_running()


def test_under_torchrun_one_ranks_non_finite_loss_stops_both(tmp_path):
    samples = list(random_samples([9, 5], 6))
    samples[1].arrays["gps"][0] = np.nan  # The shorter one goes to rank 1.
    data = write_dataset(tmp_path / "data", iter(samples))
    torchrun = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
    ]  # fmt: skip
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--config", "tiny-gru", "--data", data, "--out", tmp_path / "run"]
    done = subprocess.run(
        [*torchrun, ROOT / "train.py", *options], capture_output=True, text=True, timeout=300
    )
    assert done.returncode and "2 cpu rank(s)" in done.stderr.replace("cuda", "cpu")
    assert "loss of step 1 is not finite" in done.stderr and "scene1/1" in done.stderr
    assert "scene0/0" not in done.stderr and not (tmp_path / "run" / "checkpoints").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(arguments, tmp_path, cli):
    assert cli(*arguments, "--steps", 2, "--devices", 1)[0] == 0
    (good,) = tmp_path.glob("run/checkpoints/*")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (good.stat().st_size // 2, limits[1]))
    try:
        status, _, err = cli(*arguments, "--steps", 4, "--devices", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "step-00000004.ckpt" in err and "Free some space" in err
    assert list(good.parent.iterdir()) == [good] and same_weights(good, tmp_path / "run")
    assert cli(*arguments, "--steps", 4, "--devices", 1)[0] == 0
    assert [line["step"] for line in json_lines(tmp_path / "run" / "metrics.jsonl")] == [1, 2, 3, 4]
    assert load_policy(tmp_path / "run").card.training.step == 4


def meet(placement):
    with socket.socket() as other, pytest.raises(OSError, match="already in use"):
        other.bind(("127.0.0.1", placement.port))
    return torch.distributed.TCPStore("127.0.0.1", placement.port, 1, is_master=True).port > 0


def test_the_ranks_port_is_kept_for_them_until_they_listen():
    assert launch(meet, 1)


SRUN = {
    "SLURM_JOB_ID": "5", "SLURM_PROCID": "6", "SLURM_LOCALID": "0", "SLURM_NODEID": "3",
    "SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_NUM_NODES": "4",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9",
}  # fmt: skip


def test_counts_come_from_the_allocation_and_a_contradiction_is_refused():
    assert given_placement(None, 4, SRUN) == Placement(6, 7, 0, 1, "127.0.0.1", 9)
    assert given_placement(4, None, {"SLURM_JOB_NUM_NODES": "1"}) is None
    with pytest.raises(onav.OnavError, match="srun started 7 processes on 4 node.*--devices 2"):
        given_placement(2, None, SRUN)
    for nodes, variables in ((2, {}), (None, {"SLURM_JOB_NUM_NODES": "2"})):
        with pytest.raises(onav.OnavError, match="2 nodes needs a process on each"):
            given_placement(None, nodes, variables)
