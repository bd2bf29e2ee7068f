"""Which of a scan's labels are goals."""

import pytest

import onav
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.labels import GoalLabels
from tests.helpers import HERE, REAL, needs_real_episodes, read_gz
from tests.scenes import buildings as b

HM3D = GoalLabels(GOAL_TABLE)


@pytest.mark.parametrize(
    ("goal", "labels"),
    [
        ("chair", ["armchair", "Office_Chair", "folding chair", "chair /w clutter"]),
        ("sofa", ["couch", "l-shaped sofa"]),
        ("tv_monitor", ["tv", "tv_monitor", "monitor", "led tv"]),
        ("plant", ["potted plant", "flowerpot", "flower  vase"]),
        (None, ["toilet paper", "tv stand", "bedside table", "stool", "whiteboard", "", "/"]),
    ],
)
def test_labels_have_hm3ds_goals(goal, labels):
    assert {HM3D.goal_of(label) for label in labels} == {goal}


def test_a_plate_is_no_near_miss_of_a_plant():
    assert HM3D.near_misses(["plate", "plnt"]) == {"plant": {"plnt": 1}}


def test_a_goal_of_the_labels_own_name_comes_first():
    labels = GoalLabels(["chair", "armchair", "couch", "lamp"])
    assert [labels.goal_of(each) for each in ("armchair", "desk chair")] == ["armchair", "chair"]
    misses = labels.near_misses(["sofa", "table lamp", "chiar", "stool", "stool", "stairs", "wall"])
    assert misses == {
        "chair": {"chiar": 1, "stool": 2},
        "couch": {"sofa": 1},
        "lamp": {"table lamp": 1},
    }


@needs_real_episodes
def test_every_goal_of_hm3ds_real_episodes_is_matched():
    files = [read_gz(path) for path in REAL.glob("hm3d_v1/*/content/*.json.gz")]
    goals = [g for file in files for each in file["goals_by_category"].values() for g in each]
    for path in REAL.glob("instance_imagenav_v3/*/content/*.json.gz"):
        goals += read_gz(path)["goals"].values()
    pairs = {(goal["object_name"].rpartition("_")[0], goal["object_category"]) for goal in goals}
    assert len(pairs) > 10 and all(HM3D.goal_of(label) == goal for label, goal in pairs)


def test_an_armchair_is_a_goal_and_a_stool_is_named(tmp_path, caplog):
    chair, armchair, stool = (b.box((x, x + 0.5), (0, 0.8), (0, 0.5)) for x in (0, 1.5, 3))
    things = {"wall": b.room(4, 4), "chair": [chair], "armchair": [armchair], "stool": [stool]}
    b.save_annotated(things, tmp_path / "scenes" / "lab")
    options = {"task": "objectnav", "episodes_per_scene": 1, "runtime": HERE}
    tally = onav.make_episodes(tmp_path / "scenes", tmp_path / "made", **options)
    (goals,) = read_gz(*tmp_path.glob("made/content/*"))["goals_by_category"].values()
    assert [goal["object_name"] for goal in goals] == ["chair_2", "armchair_3"]
    assert tally["near_misses"] == {"chair": {"stool": 1}} and "chair: stool" in caplog.text
