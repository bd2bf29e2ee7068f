"""The protocols under which papers score R2R and RxR."""

import csv
import itertools
import json

import pytest

import onav
from onav.spec.protocol import load_protocol
from onav.tasks.benchmarks import departure_from, name_among
from onav.tasks.split import read_split
from tests.helpers import HERE, REAL, json_lines, needs_real_episodes, write_gz

PAPERS = ("streamvln", "janusvln", "simplememvln", "internvla", "navila", "navid")


@pytest.fixture
def split(routes, tmp_path):
    episodes, truth = routes
    write_gz(tmp_path / "val" / "val_gt.json.gz", truth)
    return write_gz(tmp_path / "val" / "val.json.gz", {"episodes": episodes[:1]})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("r2r-streamvln", (640, 480, 79, 1.25, 10, 1.5, 15, 15, True, 500, "shipped", False)),
        ("r2r-internvla", (640, 480, 79, 1.25, 10, 1.5, 15, 15, True, 501, "shipped", False)),
        ("r2r-navila", (512, 512, 90, 1.25, 10, 1.5, 15, 15, True, 500, "shipped", True)),
        ("r2r-navid", (640, 480, 90, 1.25, 10, 1.5, 30, 15, True, 500, "shipped", True)),
        ("rxr", (640, 480, 79, 0.88, 5, 0.88, 30, 30, False, 500, "recomputed", True)),
    ],
)
def test_the_settings_are_those_of_the_papers_configs(name, expected):
    protocol = load_protocol(name)
    camera = protocol.camera
    assert protocol.success_distance == 3
    assert expected == (
        *(camera.width, camera.height, camera.hfov_degrees, camera.elevation, camera.max_depth),
        *(protocol.body.height, protocol.turn_degrees, protocol.tilt_degrees, protocol.sliding),
        *(protocol.max_steps, protocol.navmesh, protocol.fast_dtw),
    )


def test_each_papers_protocol_is_the_benchmarks():
    for name in ("r2r", *(f"r2r-{paper}" for paper in PAPERS)):
        assert departure_from(["r2r"], load_protocol(name)) is None
        assert name_among(["r2r"], load_protocol(name)) == name
    assert name_among(["rxr"], load_protocol("r2r-streamvln")) == "rxr-streamvln"
    assert name_among(["rxr"], load_protocol("rxr-en")) == "rxr-en"
    assert departure_from(["rxr"], load_protocol("r2r-navid")).settings == [
        "forced_stop.after_steps"
    ]


class Repeating:
    def __init__(self, *, actions: list[str]):
        self.actions = actions

    def reset(self, goal):
        self.upcoming = itertools.cycle(self.actions)

    def act(self, observations):
        return next(self.upcoming)


def played(actions, base, split, scenes, out, **settings):
    """The one episode's result, in which a STOP succeeds anywhere."""
    protocol = out.with_suffix(".yaml")
    small = {"camera": {"width": 8, "height": 8}, "success_distance": 100, "navmesh": "recomputed"}
    protocol.write_text(json.dumps({"base": base, **small, **settings}))
    options = {"protocol": protocol, "agent_options": {"actions": actions}, "runtime": HERE}
    onav.evaluate(f"{__name__}.Repeating", split, scenes, out, **options)
    return json_lines(out / "episodes.jsonl")[0]


@pytest.mark.parametrize(
    ("name", "actions", "steps", "success"),
    [
        ("r2r-streamvln", ["TURN_LEFT"], 500, 0),
        ("r2r-janusvln", ["TURN_LEFT"], 401, 1),
        ("r2r-simplememvln", ["TURN_LEFT"], 500, 1),
        ("r2r-navid", ["TURN_LEFT"], 27, 1),
        ("r2r-navid", ["TURN_LEFT", "MOVE_FORWARD"], 402, 1),
        ("rxr-navid", ["TURN_LEFT", "MOVE_FORWARD"], 500, 0),
        ("r2r-internvla", ["LOOK_DOWN", "LOOK_UP", "TURN_LEFT"], 3 * 501, 0),
        ("rxr", ["LOOK_DOWN", "LOOK_UP", "TURN_LEFT"], 500, 0),
    ],
)
def test_an_episode_ends_as_in_the_papers_loop(
    name, actions, steps, success, split, mp3d, tmp_path
):
    result = played(actions, name, split, mp3d, tmp_path / "out")
    assert (result["steps"], result["success"]) == (steps, success)


def test_free_looks_end_too(split, mp3d, tmp_path):
    result = played(["LOOK_UP"], "r2r-internvla", split, mp3d, tmp_path / "out", max_steps=3)
    assert result["steps"] == 30


def test_a_forced_stop_is_not_blamed_on_stopping(split, mp3d, tmp_path):
    result = played(
        ["TURN_LEFT"], "r2r-janusvln", split, mp3d, tmp_path / "a", success_distance=0.1
    )
    assert result["cause"] == "stuck"


def test_a_recording_is_never_made_to_stop(split, mp3d, tmp_path):
    protocol = tmp_path / "hasty.yaml"
    protocol.write_text("base: houses-vln\nforced_stop: {after_steps: 1}")
    onav.record(split, mp3d, tmp_path / "demos", protocol=protocol, runtime=HERE)
    assert json.loads((tmp_path / "demos" / "tally.json").read_text())["steps"] > 2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("base: r2r-janusvln\nmax_steps: 400", "less than max_steps"),
        ("base: r2r\nforced_stop: {}", "give after_steps or after_idle_steps"),
        ("base: hm3d-2023\nforced_stop: {after_steps: 9}", "for discrete actions"),
    ],
)
def test_rules_that_could_never_apply_are_refused(settings, complaint, tmp_path):
    (tmp_path / "own.yaml").write_text(settings)
    with pytest.raises(onav.OnavError, match=complaint):
        load_protocol(tmp_path / "own.yaml")


def test_tables_name_the_protocol_and_mark_a_comparison_across_two(split, mp3d, tmp_path):
    folders = [tmp_path / name for name in ("rxr", "houses-vln")]
    for folder in folders:
        onav.evaluate("replay", split, mp3d, folder, protocol=folder.name, runtime=HERE)
    text = onav.report(folders, tmp_path / "table.tex")
    assert "compared across protocols" in text
    assert "textbf" not in (tmp_path / "table.tex").read_text()

    onav.report(folders, tmp_path / "table.csv", columns=["ndtw"], baseline="rxr")
    first, second = csv.DictReader((tmp_path / "table.csv").open())
    assert (first["protocol"], second["protocol"]) == ("rxr", "houses-vln")
    assert "across protocols" in second["caution"] and "across protocols" not in first["caution"]
    assert float(first["ndtw"]) == pytest.approx(1, abs=0.01)
    assert f"{100 * float(first['ndtw']):.1f}" in onav.report(folders[0], columns=["ndtw"])


@needs_real_episodes
def test_r2rs_turns_are_not_taught_as_navids(caplog):
    def read(name):
        path = REAL / "r2r_v1-3" / "val_seen"
        return read_split(path, None, "reference_replay", [load_protocol(name)])

    assert len(read("r2r-streamvln").episodes) == 778
    assert len(read("r2r-navid").unusable) > 760
    assert "turn by 15 degrees, and the protocol's by 30" in caplog.text
