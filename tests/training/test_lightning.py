"""Lightning's own callbacks and loggers, on one rank and on two, and across a preemption."""

import csv
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import onav
from onav.policies.saved import load_policy
from tests.helpers import ROOT, features, json_lines, same_weights
from tests.training.callbacks import Diary, KeepsAnObject, Preempt

LENGTHS = [4, 9, 2, 6, 8, 5, 3, 7]
SETTINGS = {
    "batch_size": 2,  # Three steps an epoch.
    "validation": {"demonstrations": 2, "every_steps": 2},
    "schedule": {"steps": 20, "warmup_steps": 3, "decay": "linear"},
}
LOGGERS = [
    {"class_path": "lightning.pytorch.loggers.CSVLogger", "name": "csv"},
    {"class_path": "lightning.pytorch.loggers.TensorBoardLogger", "init_args": {"name": "board"}},
]
STOPS_AT = 8
"""No later validation counts as better than that of step 2, and patience lasts for three."""


@pytest.fixture
def data(tmp_path):
    return features(tmp_path / "data", LENGTHS)


def train(data, out, *callbacks, overrides=(), devices=1, **options):
    overrides = SETTINGS | dict(overrides)
    return onav.train(
        "tiny-gru", data, out, overrides=overrides, callbacks=callbacks, devices=devices, **options
    )


def watched(data, out, ranks, *more, **options):
    stock = (
        LearningRateMonitor("step"),
        EarlyStopping("val_loss", min_delta=99, patience=3),
        ModelCheckpoint(monitor="val_loss", save_top_k=2, filename="top-{step}"),
    )
    overrides = {"loggers": LOGGERS}
    return train(data, out, Diary(), *stock, *more, overrides=overrides, devices=ranks, **options)


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def runs(request, once):
    """A run that is never interrupted, and one that is after its fourth and fifth steps."""

    def make(root):
        data = features(root / "data", LENGTHS)
        watched(data, root / "whole", request.param)
        for step in (4, 5):
            with pytest.raises(SystemExit, match="143"):
                watched(data, root / "resumed", request.param, Preempt(step))
        watched(data, root / "resumed", request.param)

    return once(f"lightning-{request.param}", make), request.param


def from_csv(run, column):
    rows = []
    for path in sorted(run.glob("csv/version_*/metrics.csv")):
        with path.open() as stream:
            rows += csv.DictReader(stream)
    return [(int(row["step"]), float(row[column])) for row in rows if row.get(column)]


def from_tensorboard(run, tag):
    versions = [EventAccumulator(str(p)).Reload() for p in sorted(run.glob("board/version_*"))]
    having = [each for each in versions if tag in each.Tags()["scalars"]]
    return [(event.step, event.value) for each in having for event in each.Scalars(tag)]


def test_steps_epochs_and_states_are_true_on_every_rank_and_across_a_resume(runs):
    root, ranks = runs
    lines, diary = (json_lines(root / "whole" / n) for n in ("metrics.jsonl", "diary-0.jsonl"))
    assert [entry for entry in diary if "batch" in entry] == [
        {"step": n + 1, "epoch": n // 3, "batch": n % 3, "seen": n + 1, "loss": pytest.approx(loss)}
        for n, loss in enumerate(line["action_loss"] for line in lines)
    ]
    assert [entry["step"] for entry in diary if "val_loss" in entry] == [2, 4, 6, 8]
    diaries = list(root.glob("*/diary-*.jsonl"))
    assert len(diaries) == 2 * ranks and all(json_lines(path) == diary for path in diaries)


@pytest.mark.parametrize("read", [from_csv, from_tensorboard])
@pytest.mark.parametrize("run", ["whole", "resumed"])
def test_loggers_get_each_steps_numbers_once(read, run, runs):
    run = runs[0] / run
    lines = json_lines(run / "metrics.jsonl")
    validated = [line for line in lines if "validation" in line]
    # Lightning numbers what it logs from 0.
    for name, expected in {
        "train_loss": [(line["step"] - 1, line["action_loss"]) for line in lines],
        "lr-AdamW/decayed": [(line["step"] - 1, line["learning_rate"]) for line in lines],
        "val_loss": [(line["step"] - 1, line["validation"]["action_loss"]) for line in validated],
    }.items():
        assert read(run, name) == [(step, pytest.approx(value)) for step, value in expected], name


def test_early_stopping_keeps_its_patience_across_a_resume(runs):
    root, _ = runs
    assert load_policy(root / "resumed").card.training.step == STOPS_AT
    assert same_weights(root / "whole", root / "resumed")


def test_model_checkpoint_keeps_the_best_and_its_files_are_policies(runs):
    root, _ = runs
    lines = [line for line in json_lines(root / "whole" / "metrics.jsonl") if "validation" in line]
    best = [x["step"] for x in sorted(lines, key=lambda x: x["validation"]["action_loss"])[:2]]
    for run in (root / "whole", root / "resumed"):
        kept = {path.name for path in run.glob("checkpoints/top-*")}
        assert kept == {f"top-step={step}.ckpt" for step in best}
        assert same_weights(run / "checkpoints" / f"top-step={best[0]}.ckpt", run / "best")


def test_watching_changes_no_bit_and_a_file_of_model_checkpoint_resumes(data, tmp_path):
    train(data, tmp_path / "plain", steps=5)
    saving = ModelCheckpoint(every_n_train_steps=2, save_top_k=-1, filename="{step}")
    train(data, tmp_path / "watched", saving, steps=5, loggers=[CSVLogger(tmp_path / "elsewhere")])
    train(data, tmp_path / "on", steps=5, resume=tmp_path / "watched/checkpoints/step=2.ckpt")
    assert same_weights(tmp_path / "plain", tmp_path / "watched")
    assert same_weights(tmp_path / "plain", tmp_path / "on")
    assert list(tmp_path.glob("elsewhere/lightning_logs/version_0/metrics.csv"))


def test_a_stopped_run_stays_stopped_until_it_is_resumed_by_name(data, tmp_path):
    run = tmp_path / "run"
    for _ in range(2):
        train(data, run, EarlyStopping("val_loss", min_delta=99, patience=1))
        assert load_policy(run).card.training.step == 4
    train(data, run, steps=5, resume=run / "checkpoints" / "step-00000004.ckpt")
    assert load_policy(run).card.training.step == 5


def test_a_state_that_only_a_pickle_could_hold_is_left_out(data, tmp_path, caplog):
    train(data, tmp_path / "run", KeepsAnObject(), Diary(), steps=1)
    assert "The state of KeepsAnObject is left out" in caplog.text
    stored = torch.load(tmp_path / "run/checkpoints/step-00000001.ckpt", weights_only=True)
    assert stored["callbacks"] == {"Diary": {"seen": 1}}


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (EarlyStopping("val_loss"), {"overrides": {"validation": {}}}, "nothing is held out"),
        (EarlyStopping("val_success"), {}, "val_success.*val_loss"),
        (GradientAccumulationScheduler({0: 2}), {}, "manual optimization"),
        ("EarlyStopping", {}, "neither a Callback"),
        ({"class_path": "pathlib.Path"}, {}, "subclass of Callback"),
        ({"class_path": f"{EarlyStopping.__module__}.EarlyStopping"}, {}, "monitor"),
        (Preempt(lambda: 0), {"devices": 2}, "Preempt cannot be sent to the other ranks"),
    ],
)
def test_a_callback_that_cannot_work_is_named(callback, options, message, data, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        train(data, tmp_path / "run", callback, **options)


def test_one_file_touches_lightnings_private_names():
    private = re.compile(r"(trainer|strategy|loop)\._|fit_loop|from lightning\S* import _")
    touching = [path for path in ROOT.glob("onav/**/*.py") if private.search(path.read_text())]
    assert touching == [Path(ROOT, "onav/training/lightning_internals.py")]
