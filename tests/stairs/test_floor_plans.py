"""The page and the videos of episodes that change floor."""

import base64
import io
import json
import shutil

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation

import onav
from onav.evaluation.floors import FLOOR_GREY, WALL_GREY, floor_heights
from onav.evaluation.pictures import House
from onav.spec.episode import Goal, GoalObject
from tests.evaluation.test_report import in_chromium
from tests.helpers import HERE
from tests.stairs.house import ClimbingSimulator


@pytest.fixture(scope="module")
def replayed(once, house):
    def in_simulator(sim):
        inputs = ("replay", house / "demos.json.gz", house / "scenes")
        options = {"videos": 1, "runtime": onav.Runtime(sim=sim, workers=0)}
        return once(f"walks in {sim}", lambda out: onav.evaluate(*inputs, out, **options))

    return in_simulator


def colours_at(plan, points):
    """A plan's pixels at some points, and whether each is within two pixels of free ground."""
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(plan["png"]))).convert("RGB"))
    shares = (np.array(points) - plan["bounds"][:2]) / plan["bounds"][2:]
    columns, rows = (shares * picture.shape[1::-1]).astype(int).T
    is_free = binary_dilation(picture[..., 0] != WALL_GREY, iterations=2)
    return picture[rows, columns], is_free[rows, columns]


@pytest.mark.parametrize("sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)])
def test_each_part_of_a_path_is_on_the_plan_of_its_floor(sim, replayed):
    pictures = json.loads((replayed(sim) / "paths.json").read_text())
    up, up_and_down, downstairs = (trace["floors"] for trace in pictures["traces"])
    assert [(x["number"], x["has_start"], x["has_end"]) for x in up] == [
        (1, True, False),
        (2, False, True),
    ]
    assert [len(floor["path"]) for floor in up_and_down] == [2, 1]
    assert [len(floor["path"]) for floor in downstairs] == [1, 0]
    assert [floor["goals"] for floor in up] == [[], [[0.5, 4]]]
    assert up[0]["path"][0][-1] == up[1]["path"][0][0] == pytest.approx([4.3, 0.75], abs=0.3)
    for floor in up_and_down:
        plan = pictures["plans"][floor["plan"]]
        assert len(floor["shortest"]) == 1
        for stretch in floor["path"] + floor["shortest"]:
            assert colours_at(plan, stretch)[1].all()
        stairs, _ = colours_at(plan, [(x, 0.75) for x in np.arange(3, 6, 0.1)])
        assert len(np.unique(stairs, axis=0)) == 2 and (stairs[:, 0] > stairs[:, 2]).all()
    plans = [pictures["plans"][floor["plan"]] for floor in up]
    in_the_crate = [(3.2, 2.2)]
    assert [colours_at(plan, in_the_crate)[0][0, 0] == FLOOR_GREY for plan in plans] == [
        False,
        True,
    ]


def test_a_landing_and_a_raised_room_are_no_floors():
    ground = ClimbingSimulator.navmesh_triangles(None)[:-2]
    landing = np.array([[(0, 1.6, 0), (2, 1.6, 0), (0, 1.6, 2)]])
    raised = np.array([[(0, 0.7, 0), (4, 0.7, 0), (0, 0.7, 4)]])
    assert floor_heights(np.concatenate([ground, landing, raised])) == pytest.approx([0.1, 3.1])


def test_a_straight_shortest_path_changes_floor_on_the_stairs_and_not_at_its_middle():
    ground = ClimbingSimulator.navmesh_triangles(None)
    ground[ground[..., 0] == 8.8, 0] = 30  # A long corridor follows the stairs.
    house = House([0.1, 3.1], [], [], ground)
    up = [(1, 0.1, 0.75), (29, 3.1, 0.75)]
    for corners in (up, up[::-1]):
        (downstairs,) = house.stretches_on(0, house.with_stairs(corners))
        assert max(x for x, _, _ in downstairs) == pytest.approx(4.3, abs=0.2)


def test_a_goal_is_on_the_floor_from_which_it_is_seen():
    high_on_a_wall, upstairs, in_the_attic = (0, 2.2, 0), (0, 3.3, 1), (9, 6.3, 0)
    objects = [GoalObject(None, None, at) for at in (high_on_a_wall, upstairs, in_the_attic)]
    goal = Goal("tv", np.array([(1, 0.1, 0), (1, 3.1, 1), (9, 6.1, 1)]), tuple(objects))
    house = House([0.1, 3.1], [], [])
    assert [house.goals_on(floor, goal) for floor in (0, 1)] == [[high_on_a_wall], [upstairs]]


def test_the_page_has_a_map_for_each_floor(replayed, tmp_path):
    onav.report(replayed("builtin"), tmp_path / "page.html")
    script = """
    const parts = [".path", ".shortest", ".goal", ".start", ".end", ".stairs"];
    return [...all("figure")[1].querySelectorAll("svg")].map((map) => [
      map.querySelector(".floor").textContent,
      ...parts.map((part) => map.querySelectorAll(part).length),
    ]);
    """
    assert in_chromium(tmp_path / "page.html", script, tmp_path) == [
        ["floor 1", 2, 1, 0, 1, 1, 2],
        ["floor 2", 1, 1, 1, 0, 0, 2],
    ]


def test_videos_and_films_show_the_goal_only_on_its_floor(replayed, house, tmp_path):
    out = shutil.copytree(replayed("builtin"), tmp_path / "scores")
    options = {"limit": 1, "height": 240, "runtime": HERE}
    (film,) = onav.film(out, house / "demos.json.gz", house / "scenes", **options)
    for video in (out / "videos" / "00000.mp4", film):
        _, first, *_, last = imageio_ffmpeg.read_frames(video)
        pixels = np.frombuffer(first + last, np.uint8).reshape(2, -1, 3).astype(int)
        is_green = pixels[..., 1] > pixels[..., ::2].max(axis=-1) + 40
        assert is_green.any(axis=1).tolist() == [False, True]
