"""`onav inspect` on runs and policies."""

import shutil

import pytest

import onav
from onav.formats.run import LIVE_LOCK
from onav.policies.saved import load_policy
from onav.support.files import locked
from tests.helpers import DATA, json_lines


def test_a_run_shows_its_progress_its_data_and_its_best_validation(run, packed, cli):
    overview = onav.inspect(run)
    validations = [line for line in json_lines(run / "metrics.jsonl") if "validation" in line]
    best = min(validations, key=lambda line: line["validation"]["action_loss"])
    assert (overview["state"], overview["step"], overview["last_step"]) == ("finished", 50, 50)
    assert overview["data"] == [str(packed)]
    assert overview["demonstrations"] + overview["held_out"] == onav.inspect(packed)["episodes"]
    assert overview["best_validation"]["step"] == best["step"]
    assert onav.inspect(run / "best")["validation"] == overview["best_validation"]
    assert overview["weights"] == sum(each.numel() for each in load_policy(run).weights.values())
    assert "\n  rgb: uint8 [12, 16, 3], from onav.encoders.SmallFrames\n" in cli("inspect", run)[1]


def test_a_run_that_has_only_a_checkpoint(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("policy", "best"))
    with (copy / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 51, "lo')
    overview = onav.inspect(copy)
    assert (overview["state"], overview["step"]) == ("unfinished", 50)
    assert overview["weights"] == onav.inspect(run)["weights"]
    with locked(copy / LIVE_LOCK):
        assert onav.inspect(copy)["state"] == "training"


def test_a_shipped_policy_is_known_by_its_name():
    overview = onav.inspect("furnished-transformer")
    assert overview["weights_of_encoders"] > 1e6 and "bed" in overview["goals"]


@pytest.mark.parametrize("metrics", sorted(DATA.glob("release_*/**/metrics.jsonl")))
def test_the_runs_of_earlier_releases(metrics):
    overview = onav.inspect(metrics.parent)
    assert overview["step"] == json_lines(metrics)[-1]["step"] and overview["weights"] > 0


def test_damaged_weights_are_named(run, tmp_path):
    copy = shutil.copytree(run / "policy", tmp_path / "policy")
    (copy / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(onav.OnavError, match="model.safetensors is missing or damaged"):
        onav.inspect(copy)
