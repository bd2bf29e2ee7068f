"""The shipped policies, as a new user meets them."""

import json
import shutil

import pytest
import torch

import onav
from onav.formats.policy_names import shipped_policies
from onav.formats.run import find_policy
from onav.policies.saved import load_policy
from onav.spec.protocol import load_protocol
from onav.support.settings import shipped_folder
from tests.helpers import HERE

FOLDER = shipped_folder("configs") / "policies"


@pytest.mark.parametrize("name", shipped_policies())
def test_each_finds_goals_in_houses_that_it_never_saw(name, houses, tmp_path):
    where = (houses / "val", houses / "scenes", tmp_path)
    assert onav.evaluate(name, *where, lanes=2, limit=12, runtime=HERE)["success"] > 0.7


@pytest.mark.parametrize("name", shipped_policies())
def test_each_is_small_and_has_the_challenges_body_and_rules(name):
    assert sum(file.stat().st_size for file in (FOLDER / name).rglob("*")) < 10_000_000
    inputs = json.loads((FOLDER / name / "config.json").read_text())["inputs"]
    challenge = load_protocol("hm3d-2022")
    assert inputs["protocol"]["body"]["radius"] == challenge.body.radius
    assert inputs["protocol"]["success_distance"] == challenge.success_distance
    assert onav.load_agent(name).observation_names == ("depth", "rgb", "gps", "compass")


def test_its_recipe_goes_on_from_the_transformer(houses, demos, tmp_path):
    name = "furnished-transformer"
    onav.pack(demos, houses / "scenes", tmp_path / "data", config=name, limit=2, runtime=HERE)
    gently = {"optimizer.learning_rate": 1e-4, "schedule": {"steps": 2, "warmup_steps": 0}}
    run = onav.train(name, tmp_path / "data", tmp_path / "run", init=name, overrides=gently)
    before = load_policy(name).weights
    after = load_policy(run).weights
    changes = torch.stack([(after[key] - before[key]).abs().max() for key in before])
    assert 0 < changes.max() < 0.01


def test_a_policy_of_the_users_by_that_name_comes_first(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = tmp_path.joinpath("furnished").relative_to(tmp_path)
    (own / "scenes").mkdir(parents=True)  # As `onav houses --out furnished` leaves it.
    assert find_policy(own) == FOLDER / "furnished"
    shutil.copytree(run / "policy", own / "policy")
    assert find_policy(own) == own
