"""`furnished`, as a new user meets it."""

import json
import shutil

import onav
from onav.formats.run import find_policy
from onav.spec.protocol import load_protocol
from onav.support.settings import shipped_folder
from tests.helpers import HERE

FOLDER = shipped_folder("configs") / "policies" / "furnished"


def test_it_finds_goals_in_houses_that_it_never_saw(houses, tmp_path):
    where = (houses / "val", houses / "scenes", tmp_path)
    assert onav.evaluate("furnished", *where, lanes=2, limit=12, runtime=HERE)["success"] > 0.7


def test_it_is_small_and_has_the_challenges_body_and_rules():
    assert sum(file.stat().st_size for file in FOLDER.rglob("*")) < 10_000_000
    inputs = json.loads((FOLDER / "config.json").read_text())["inputs"]
    challenge = load_protocol("hm3d-2022")
    assert inputs["protocol"]["body"]["radius"] == challenge.body.radius
    assert inputs["protocol"]["success_distance"] == challenge.success_distance
    assert onav.load_agent("furnished").observation_names == ("depth", "rgb", "gps", "compass")


def test_a_policy_of_the_users_by_that_name_comes_first(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = tmp_path.joinpath("furnished").relative_to(tmp_path)
    (own / "scenes").mkdir(parents=True)  # As `onav houses --out furnished` leaves it.
    assert find_policy(own) == FOLDER
    shutil.copytree(run / "policy", own / "policy")
    assert find_policy(own) == own
