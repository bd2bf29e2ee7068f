import numpy as np
import pytest

import onav
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.house import furnish
from onav.scenes.layout import draw_layout
from tests.helpers import HERE, json_lines, read_gz
from tests.scenes.furniture import one_chair


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


def test_a_house_follows_from_its_seed_and_number_alone(houses, tmp_path):
    onav.make_houses(tmp_path / "again", train=1, val=1, episodes_per_house=6)
    again, everything = contents(tmp_path / "again"), contents(houses)
    differing = {str(name) for name in again if again[name] != everything[name]}
    assert differing == {"job.json", ".work/whole.json"}
    onav.make_houses(tmp_path / "other", train=1, val=0, seed=1)
    assert not {p.name for p in tmp_path.glob("other/**/*.glb")} & {p.name for p in everything}
    with pytest.raises(onav.OnavError, match="seed: 1 there, 2 now"):
        onav.make_houses(tmp_path / "other", train=1, val=0, seed=2)


def test_worker_processes_write_the_same_houses(houses, tmp_path, monkeypatch):
    monkeypatch.setattr("onav.scenes.generate._HOUSES_PER_WORKER", 1)
    monkeypatch.setattr("onav.scenes.generate.usable_cores", lambda: 2)
    onav.make_houses(tmp_path, train=6, val=3, episodes_per_house=6)
    assert contents(tmp_path) == contents(houses)


def test_only_homes_need_the_name_furniture(tmp_path):
    models = one_chair(tmp_path / "out" / "furniture")
    with pytest.raises(onav.OnavError, match="would overwrite or add to"):
        onav.make_houses(tmp_path / "out", train=1, val=0, furniture=one_chair(tmp_path / "f"))
    before = contents(models)
    onav.make_houses(tmp_path / "out", train=1, val=0, episodes_per_house=1)
    assert contents(models) == before and (tmp_path / "out/train/train.json.gz").exists()


def test_each_house_has_four_rooms_all_six_goals_and_one_split(houses):
    names = [path.name for path in houses.glob("*/content/*")]
    assert len(set(names)) == len(names) == 9
    for path in houses.glob("*/content/*"):
        content = read_gz(path)
        assert {episode["object_category"] for episode in content["episodes"]} == set(GOAL_TABLE)
        mesh = houses / "scenes" / content["episodes"][0]["scene_id"]
        rows = [
            row.split(",") for row in next(mesh.parent.glob("*.txt")).read_text().splitlines()[1:]
        ]
        assert len({row[3] for row in rows}) >= 4
        for goal in (goal for goals in content["goals_by_category"].values() for goal in goals):
            assert rows[goal["object_id"] - 1][2] == f'"{goal["object_category"]}"'


def test_objects_stand_where_they_belong_in_varying_colours():
    random, rooms, colours = np.random.default_rng(0), {}, set()
    for layout in filter(None, (draw_layout(random, 6) for _ in range(12))):
        for thing in furnish(random, layout):
            rooms.setdefault(thing.category, set()).add(layout.rooms[thing.room][0])
            colours |= {thing.solids[0].colour} if thing.category == "sofa" else set()
    assert (rooms["bed"], rooms["toilet"], rooms["sofa"]) == (
        {"bedroom"},
        {"bathroom"},
        {"living room"},
    )
    assert len(colours) > 5 and len(rooms) > 15


def test_the_task_needs_searching(houses, tmp_path):
    where = (houses / "train", houses / "scenes")
    onav.evaluate(
        "benchmarks.searching.Spinner",
        *where,
        tmp_path / "spin",
        protocol="hm3d-small",
        runtime=HERE,
    )
    assert np.mean([r["saw_goal"] for r in json_lines(tmp_path / "spin" / "episodes.jsonl")]) < 0.5
    assert onav.evaluate("random", *where, tmp_path / "random", runtime=HERE)["success"] < 0.05


def test_large_houses(tmp_path):
    onav.make_houses(tmp_path, train=0, val=1, min_rooms=9, max_rooms=9, episodes_per_house=3)
    assert next(tmp_path.rglob("*.semantic.txt")).read_text().count('"floor"') == 9
    assert (
        onav.evaluate(
            "shortest-path", tmp_path / "val", tmp_path / "scenes", tmp_path / "e", runtime=HERE
        )["spl"]
        > 0.85
    )


@pytest.mark.parametrize("task", ["objectnav", "pointnav", "instance-imagenav"])
def test_a_house_of_two_floors_has_stairs_and_episodes_on_both(task, tmp_path):
    onav.make_houses(tmp_path, train=1, val=0, floors=2, task=task, episodes_per_house=12)
    assert next(tmp_path.rglob("*.semantic.txt")).read_text().count('"stairs"') == 1
    episodes = read_gz(next(tmp_path.glob("train/content/*")))["episodes"]
    assert {episode["start_position"][1] for episode in episodes} == {0.1, 2.9}
    where = (tmp_path / "train", tmp_path / "scenes", tmp_path / "demos")
    with pytest.raises(onav.OnavError, match="several floors.*--sim habitat"):
        onav.record(*where, runtime=HERE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"floors": 0}, "1 to 3 floors"),
        ({"floors": 2, "task": "vln"}, "instructions keep to one floor"),
        ({"floors": 2, "furniture": "models"}, "--furniture have one floor"),
    ],
)
def test_floors_that_cannot_be_made_are_refused(options, message, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        onav.make_houses(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
