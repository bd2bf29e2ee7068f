"""The real wandb library, read back from the files that `wandb sync` would upload."""

import json
import re
import socket
import struct
from contextlib import nullcontext

import psutil
import pytest

import onav
from tests.forked import fork_command
from tests.helpers import HERE, has_ended, losses, wait_until


@pytest.fixture(autouse=True)
def only_loopback(tmp_path, monkeypatch):
    """wandb's server is a port of our own, on which nothing listens."""
    import wandb

    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        for name in ("CONFIG", "CACHE", "DATA"):
            monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
        yield
        wandb.teardown()


def records(folder):
    """Each file is a 7-byte header, then a LevelDB log in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, pieces = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if -at % 32768 in range(1, 7):
                at += -at % 32768
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                yield Record.FromString(pieces)
                pieces = b""


def history(folder):
    items = (record.history.item for record in records(folder) if record.HasField("history"))
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row}
        for row in items
    ]


def test_one_run_holds_training_across_a_resume_and_its_evaluation(packed, houses, tmp_path):
    run, overrides = tmp_path / "run", {"wandb.mode": "offline", "validation.scenes": 1}
    for steps in (2, 4):
        onav.train("tiny-transformer", packed, run, steps=steps, overrides=overrides, devices=1)
    options = {"limit": 1, "videos": 1, "wandb": True, "sample": True, "runtime": HERE}
    summary = onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / "val", **options)

    starts = [
        r.run for folder in (run, tmp_path / "val") for r in records(folder) if r.HasField("run")
    ]
    assert len(starts) >= 3 and {start.run_id for start in starts} == {
        (run / "wandb_id").read_text()
    }
    assert {item.key: item.value_json for item in starts[0].config.update}["batch_size"] == "8"
    rows = history(run)
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(losses(run), start=1))
    assert rows[-1]["steps_per_second"] > 0 and "validation/recall/STOP" in rows[-1]
    (scores,) = history(tmp_path / "val")
    assert (scores["step"], scores["eval/val/soft_spl"]) == (4, summary["soft_spl"])
    assert list(tmp_path.glob("val/wandb/*/files/media/videos/**/*.mp4"))


def test_an_unreachable_server_never_stops_training(packed, tmp_path, caplog):
    overrides = {"wandb": {"mode": "online", "timeout": 2}}
    onav.train(
        "tiny-transformer", packed, tmp_path / "run", steps=2, overrides=overrides, devices=1
    )
    assert "wandb could not start online" in caplog.text
    assert [row["step"] for row in history(tmp_path / "run")] == [1, 2]


def test_the_snapshots_scores_go_to_a_run_beside_that_of_training(packed, houses, tmp_path):
    run, overrides = (
        tmp_path / "run",
        {"wandb.mode": "offline", "checkpoints.snapshot_every_steps": 1},
    )
    onav.train("tiny-transformer", packed, run, steps=2, overrides=overrides, devices=1)
    where = (run, houses / "val", houses / "scenes", run / "scores")
    for wandb in (False, True, True):  # Each score is sent once, even if it was made before.
        lines = onav.evaluate_snapshots(*where, limit=1, wandb=wandb, sample=True, runtime=HERE)
    logged = [(row["step"], row["scores/soft_spl"]) for row in history(run / "scores")]
    assert logged == [(line["step"], line["soft_spl"]) for line in lines] and len(lines) == 2
    starts = [record.run for record in records(run / "scores") if record.HasField("run")]
    assert {(start.project, start.display_name) for start in starts} == {("onav", "run/scores")}
    assert (run / "wandb_id").read_text() not in {start.run_id for start in starts}


def test_a_scorer_that_outlives_training_still_logs(packed, houses, tmp_path):
    where = {"episodes": str(houses / "val"), "scenes": str(houses / "scenes")}
    scoring = where | {"sim": "builtin", "workers": 0, "limit": 1, "sample": True}
    training = fork_command(
        *("train", "--config", "tiny-gru", "--data", packed, "--out", tmp_path, "--steps", 1),
        *("--devices", 1, "--wandb.mode", "offline", "--scoring", json.dumps(scoring)),
    )
    scorer = psutil.Process(int(re.search(r"scorer, process (\d+)", training.communicate()[1])[1]))
    wait_until(lambda: has_ended(scorer))
    assert [row["step"] for row in history(tmp_path / "scores") if "scores/spl" in row] == [1]


@pytest.mark.parametrize(("rate", "status"), [(1e-3, 0), (1e30, 1)])
def test_only_a_run_that_crashes_is_marked_as_failed(rate, status, packed, tmp_path):
    overrides = {"wandb.mode": "offline", "optimizer.learning_rate": rate}
    with pytest.raises(onav.OnavError, match="not finite") if status else nullcontext():
        onav.train("tiny-gru", packed, tmp_path / "run", steps=4, overrides=overrides, devices=1)
    ends = [r.exit.exit_code for r in records(tmp_path / "run") if r.HasField("exit")]
    assert ends == [status]
