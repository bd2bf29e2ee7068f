"""No label that onav knows to be wrong is taught, and nothing that is held out."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onav
from benchmarks.synthetic import random_samples, write_dataset
from onav.formats.dataset import Dataset
from onav.spec.recipe import load_recipe
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import DATA, FLAT_DEMOS, FLAT_EPISODES, HERE, SCENES, read_gz, write_gz

STOP, LEFT = 0, 2


class StopsAtOnce(onav.Expert):
    def act(self, state, previous_action):
        return "STOP" if state.step >= 2 else "TURN_LEFT"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def setup_of(*folders, **settings):
    return Setup(Request(load_recipe("tiny-gru", settings), folders, Path("unused")))


def taught(setup):
    """The labels of each demonstration in an epoch, as they reach the loss."""
    found = {}
    for batch in setup.loader(0).load(0).micro_batches:
        for name, length, labels in zip(
            batch.names, batch.steps.lengths, batch.targets["labels"], strict=True
        ):
            found[name.split()[0]] = labels[:length].tolist()
    return found


def pack(demos, out="shards", **rules):
    return onav.pack(demos, SCENES, out, overrides={"packing": rules}, runtime=HERE)


def with_demonstration(*steps):
    """A file with one demonstration that succeeds, and then this one."""
    content = read_gz(FLAT_DEMOS)
    sound = content["episodes"][1]
    replay = [{"action": "STOP"}, *steps]
    content["episodes"] = [sound, sound | {"episode_id": "mine", "reference_replay": replay}]
    return write_gz(Path("demos.json.gz"), content)


@pytest.mark.parametrize("config", ["tiny-gru", "frames"])
def test_a_stop_that_failed_is_learned_only_if_the_recipe_says_so(config):
    demos = with_demonstration(*({"action": a} for a in ("TURN_LEFT", "TURN_LEFT", "STOP")))
    onav.pack(demos, SCENES, "shards", config=config, runtime=HERE)
    labels = taught(setup_of(Path("shards")))
    assert labels.pop("flat/mine") == [LEFT, LEFT]
    assert [each[-1] for each in labels.values()] == [STOP]
    as_in_papers = taught(setup_of(Path("shards"), learn_failed_stops=True))
    assert as_in_papers["flat/mine"] == [LEFT, LEFT, STOP]


def test_a_run_cannot_change_its_mind_about_failed_stops():
    pack(with_demonstration({"action": "TURN_LEFT"}, {"action": "STOP"}))
    onav.train("tiny-gru", "shards", "run", overrides={"learn_failed_stops": True}, steps=1)
    with pytest.raises(onav.OnavError, match="'learned' in the checkpoint, 'dropped' now"):
        onav.train("tiny-gru", "shards", "run", steps=2)


def test_a_step_that_is_labelled_stop_away_from_the_goal_is_not_packed():
    turn = {"action": "TURN_LEFT"}
    account = pack(with_demonstration(turn, turn | {"label": "STOP"}, turn))
    assert account["steps_dropped"] == {"labelled STOP away from the goal": 1}
    assert taught(setup_of(Path("shards")))["flat/mine"] == [LEFT, LEFT]


def test_a_scripted_demonstration_that_failed_is_left_out_wherever_its_file_is():
    options = {"limit": 1, "noise": 0, "runtime": HERE}
    onav.record(FLAT_EPISODES, SCENES, "bad", demonstrator=f"{__name__}.StopsAtOnce", **options)
    onav.record(FLAT_EPISODES, SCENES, "good", demonstrator="shortest-path", **options)
    both, failed = (read_gz(next(Path(name).glob("content/*"))) for name in ("good", "bad"))
    both["episodes"] += failed["episodes"]
    write_gz(Path("both.json.gz"), both)
    account = pack("both.json.gz")
    assert (account["packed"], account["left_out"]) == (1, {"failed replay": 1})
    assert pack("both.json.gz", "kept", failed="keep")["failed_replays_kept"] == 1
    with pytest.raises(onav.OnavError, match="made with other settings"):
        pack("both.json.gz", "kept")


def test_failures_in_a_recording_of_release_2_are_left_out_too():
    release = DATA / "release_2"
    options = {"protocol": release / "recipes" / "protocol.yaml", "runtime": HERE}
    with pytest.raises(onav.OnavError, match="Every demonstration was left out"):
        onav.pack(release / "demos", release / "houses" / "scenes", "shards", **options)


def test_another_demonstration_of_a_held_out_episode_does_not_stay_in_training():
    first, second = (
        write_dataset(Path(f"seed {seed}"), random_samples([4 + seed] * 12, 6, seed=seed))
        for seed in (0, 1)
    )
    setup = setup_of(first, second, **{"validation.demonstrations": 5})
    held, trained = (
        {stored.entry.episode_id for stored in part} for part in (setup.validation, setup.training)
    )
    assert len(setup.validation) == 5
    assert not held & trained
    assert len(setup.training) == 2 * (12 - len(held))


def test_a_held_out_scene_is_held_out_under_the_name_that_another_dataset_gives_it():
    samples = list(random_samples([4] * 8, 6))
    plain = write_dataset(Path("plain"), iter(samples))
    renamed = (replace(each, scene=f"v2/{each.scene}", episode_id="other") for each in samples)
    setup = setup_of(plain, write_dataset(Path("v2"), renamed), **{"validation.scenes": ["scene1"]})
    assert len(setup.training) == 12
    assert not any(stored.entry.scene.endswith("scene1") for stored in setup.training)


def test_a_robots_recordings_obey_the_rule_for_overlong_demonstrations():
    Path("short.yaml").write_text("base: hm3d-small\nmax_steps: 3")
    recipe = (
        "base: tiny-gru\nprotocol: short.yaml\npolicy: {inputs: [rgb]}\nencoders: {depth: null}"
    )
    Path("robot.yaml").write_text(f"{recipe}\npacking: {{overlong: cut}}")
    with onav.DemonstrationWriter("robot", like="robot.yaml") as writer:
        writer.add(goal="bed", actions=[LEFT] * 5, rgb=np.full((5, 48, 64, 3), 9, np.uint8))
    assert [entry.steps for entry in Dataset(Path("robot")).entries] == [3]


def test_two_robots_recordings_are_no_twins_for_having_the_same_number():
    Path("robot.yaml").write_text(
        "base: tiny-gru\npolicy: {inputs: [rgb]}\nencoders: {depth: null}"
    )
    for day, shade in (("monday", 10), ("tuesday", 20), ("monday again", 10)):
        with onav.DemonstrationWriter(day, like="robot.yaml") as writer:
            for number in range(3 + (day == "monday again")):
                rgb = np.full((2, 48, 64, 3), shade + number, np.uint8)
                writer.add(goal="bed", actions=[LEFT, STOP], rgb=rgb)
    settings = {"policy.inputs": ["rgb"], "validation.demonstrations": 1}
    assert len(setup_of(Path("monday"), Path("tuesday"), **settings).training) == 5
    settings["validation.demonstrations"] = 3
    setup = setup_of(Path("monday"), Path("monday again"), **settings)
    held = {stored.entry.episode_id for stored in setup.validation}
    assert not held & {stored.entry.episode_id for stored in setup.training}


def test_a_failed_stop_in_the_middle_of_stored_data_has_no_weight():
    turn = {"action": "TURN_LEFT"}
    pack(with_demonstration(turn, turn | {"label": "STOP"}, turn), failed="keep")
    for batch in setup_of(Path("shards")).loader(0).load(0).micro_batches:
        rows = [row for row, name in enumerate(batch.names) if name.startswith("flat/mine")]
        if rows:
            assert batch.targets["weights"][rows[0], :2].tolist() == [1, 0]
            return
    pytest.fail("The demonstration was not loaded.")
