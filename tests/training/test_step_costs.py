"""What a run says of its steps' time and memory, and its trace."""

import gzip
import json
import re
import time
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback

import onav
from onav.data.loader import Loader
from onav.training.step_costs import Costs, Phase
from tests.helpers import features, json_lines

PARTS = [phase.key for phase in Phase]


def train(data, out, devices=1, steps=3, callbacks=(), **settings):
    options = {"steps": steps, "devices": devices, "callbacks": callbacks}
    onav.train("tiny-gru", data, out, overrides=settings, **options)
    return json_lines(out / "metrics.jsonl")


def labels_in(path):
    trace = json.loads(gzip.decompress(path.read_bytes()))
    return [event.get("name") for event in trace["traceEvents"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_is_split_into_its_parts_and_each_rank_traces_its_own(ranks, tmp_path, capfd):
    data = features(tmp_path / "data", [9, 7, 5, 3])
    for line in train(data, tmp_path / "run", ranks, steps=6, profile_steps=2):
        assert sum(line[part] for part in PARTS) <= line["seconds"]
        assert line["forward_backward_seconds"] > 0 and line["optimizer_seconds"] > 0
        assert (line["exchange_seconds"] > 0) == (ranks == 2)
        assert line["peak_memory_gib"] > 0.1
    for rank in range(ranks):
        labels = labels_in(tmp_path / "run" / "traces" / f"rank-{rank}.json.gz")
        assert labels.count("forward and backward") == 2 and "aten::addmm" in labels


def test_the_command_says_what_a_step_costs(cli, tmp_path):
    data = features(tmp_path / "data", [9, 7])
    command = ("train", "--config=tiny-gru", "--data", data, "--out", tmp_path / "run")
    _, _, said = cli(*command, "--steps=2", "--profile_steps=5")
    assert re.search(r"A step takes .*% loading, .*% forward and backward, .*% optimizer", said)
    assert "Peak memory is" in said
    # A run that is shorter than its trace is traced whole.
    assert labels_in(tmp_path / "run/traces/rank-0.json.gz").count("forward and backward") == 2


class SlowAfterTheStart(Callback):
    """Makes each micro-batch that is cut from now on take a tenth of a second or more."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def on_train_batch_start(self, *_):
        cut = Loader._cut
        self._monkeypatch.setattr(Loader, "_cut", lambda *x: (time.sleep(0.1), cut(*x))[1])


def test_waiting_for_a_later_micro_batch_counts_as_loading(frames, tmp_path, monkeypatch):
    settings = {"batch_size": 1, "window": 8, "step_budget": 64, "loader_workers": 0}
    slowing = [SlowAfterTheStart(monkeypatch)]
    (line,) = train(frames, tmp_path / "run", steps=1, callbacks=slowing, **settings)
    later_windows = (line["demo_steps"] - 64) // 8
    assert later_windows > 0 and line["waiting_seconds"] > 0.1 * later_windows


def test_a_job_with_too_few_cores_for_its_loader_is_told(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    train(features(tmp_path / "data", [3]), tmp_path / "run", steps=1, loader_workers=4)
    assert "--cpus-per-task=6" in caplog.text


class CountThreads(Callback):
    def on_train_batch_start(self, *_):
        self.threads = torch.get_num_threads()


def test_a_lone_rank_keeps_to_the_cores_that_slurm_gave_it(tmp_path, monkeypatch, request):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.delenv("OMP_NUM_THREADS")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    counter = CountThreads()
    train(features(tmp_path / "data", [3]), tmp_path / "run", steps=1, callbacks=[counter])
    assert counter.threads == 1
    assert torch.get_num_threads() == 2


def test_the_summary_leaves_the_first_step_out_and_advises_on_loading():
    costs = Costs()
    idle = dict.fromkeys(PARTS, 0.0) | {"peak_memory_gib": 2.0, "peak_gpu_memory_gib": 5.0}
    costs.add(idle | {"seconds": 60.0, "optimizer_seconds": 60.0})
    for _ in range(50):
        costs.add(idle | {"seconds": 2.0, "waiting_seconds": 0.5, "forward_backward_seconds": 1.5})
    assert costs.describe() == (
        "A step takes 2 s: 25% loading, 75% forward and backward. Peak memory is 2.0 GiB, and "
        "5.0 GiB on the GPU. More loader_workers, with cores for them, would speed it up."
    )
