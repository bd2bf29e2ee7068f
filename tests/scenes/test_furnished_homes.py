"""Homes from the real libraries of Debian's sweethome3d-furniture."""

import csv
import json
from contextlib import closing

import numpy as np
import pytest
import shapely

import onav
from onav.contrib.furnished.homes.floor_plan import draw_plan
from onav.scenes.episodes import GOAL_TABLE
from onav.sim.builtin.mesh import read_mesh
from onav.sim.builtin.raster import block_spheres, face_normals, rasterise
from onav.sim.builtin.walkable import NotFlat, find_walkable
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.pose import Pose
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import HERE, read_gz
from tests.scenes.furniture import DEBIAN, boxes, needs_debian

pytestmark = pytest.mark.xdist_group("homes")

PROTOCOL = load_protocol("hm3d-small")
SENSORS = ("rgb", "depth", "semantic")


@pytest.fixture(scope="module")
def homes(once):
    counts = {"train": 3, "val": 2, "test": 3, "episodes_per_house": 12}
    return once("homes", lambda out: onav.make_houses(out, **counts, furniture=DEBIAN))


def scenes_with_episodes(homes, split):
    listed = read_split(homes / split).episodes
    for (scene_id, _), scene in find_scenes(listed, homes / "scenes").items():
        own = [each for each in listed if each.scene_id == scene_id]
        yield scene, [EpisodeFile(each.file).episode(each.position) for each in own]


def test_plans_have_corridors_corners_tiny_rooms_and_narrow_doors():
    random = np.random.default_rng(0)
    plans = {count: draw_plan(random, count) for count in range(4, 13)}
    for count, plan in plans.items():
        outlines = [room.outline for room in plan.rooms]
        assert sum(room.kind != "corridor" for room in plan.rooms) == count
        assert shapely.union_all(outlines).area == pytest.approx(sum(o.area for o in outlines))
        reached = {0}
        for _ in plan.rooms:
            reached |= {n for door in plan.doors if reached & {*door.rooms} for n in door.rooms}
        assert len(reached) == len(plan.rooms)
    rooms = [room for plan in plans.values() for room in plan.rooms]
    proper = [room.outline for room in rooms if room.kind != "corridor"]
    assert len(rooms) - len(proper) > 4 and min(outline.area for outline in proper) < 2.5
    assert sum(outline.area < 0.95 * outline.envelope.area for outline in proper) > 4
    assert min(d.width for plan in plans.values() for d in plan.doors) == pytest.approx(0.7)


def test_a_low_shelf_is_no_step_unless_there_is_room_to_stand_on_it():
    floor, low = ((-3, 3), (-0.1, 0), (-3, 3)), ((0, 1), (0, 0.12), (0, 0.6))
    shelves = boxes(floor, low, ((0, 1), (0.5, 0.53), (0, 0.6)))
    assert not find_walkable(shelves, PROTOCOL.body).area.contains(shapely.Point(0.5, 0.3))
    with pytest.raises(NotFlat):
        find_walkable(boxes(floor, low), PROTOCOL.body)


@needs_debian
def test_each_split_has_models_of_its_own_and_all_are_credited(homes):
    with (homes / "furniture" / "credits.csv").open(encoding="utf-8-sig") as stream:
        credits = {row["model"]: row for row in csv.DictReader(stream)}
    used = {
        split: {
            model
            for path in homes.glob(f"scenes/houses/{split}/*/*.models.json")
            for model in json.loads(path.read_text()).values()
        }
        for split in ("train", "val", "test")
    }
    assert len(used["test"]) > 40 and not used["test"] & (used["train"] | used["val"])
    for split, models in used.items():
        assert all(split in credits[model]["splits"].split() for model in models)
        assert all(credits[model]["creator"] and credits[model]["license"] for model in models)
    for split in used:
        offered = {row["category"] for row in credits.values() if split in row["splits"].split()}
        table = read_gz(homes / split / f"{split}.json.gz")["category_to_task_category_id"]
        assert len(offered & table.keys()) >= 20 and GOAL_TABLE.items() <= table.items()


@needs_debian
def test_every_home_has_hm3ds_six_goals_and_their_ids_are_right(homes):
    paths = list(homes.glob("*_hm3d/content/*"))
    assert len(paths) == 8
    for path in paths:
        content = read_gz(path)
        assert {episode["object_category"] for episode in content["episodes"]} == set(GOAL_TABLE)
        mesh = homes / "scenes" / content["episodes"][0]["scene_id"]
        rows = list(csv.reader(next(mesh.parent.glob("*.txt")).read_text().splitlines()[1:]))
        for goal in (goal for goals in content["goals_by_category"].values() for goal in goals):
            assert rows[goal["object_id"] - 1][2] == goal["object_category"]


@needs_debian
def test_skipping_hidden_triangles_changes_no_pixel(homes):
    scene, episodes = next(scenes_with_episodes(homes, "test"))
    mesh, random = read_mesh(scene), np.random.default_rng(0)
    spheres, normals = block_spheres(mesh.triangles), face_normals(mesh.triangles)
    for episode in episodes:
        x, y, z = episode.start.position
        view = ((x, y + 0.88, z), random.uniform(-3, 3), random.uniform(-0.6, 0.6), 39.0, 64, 48)
        everything = rasterise(*mesh, np.add(spheres, (0, 0, 0, 1000)), normals, *view)
        for culled, whole in zip(
            rasterise(*mesh, spheres, normals, *view), everything, strict=True
        ):
            np.testing.assert_array_equal(culled, whole)


@needs_debian
@pytest.mark.parametrize("sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)])
def test_the_demonstrator_finds_its_goals(sim, homes, tmp_path):
    where, runtime = (homes / "val", homes / "scenes"), onav.Runtime(sim=sim, workers=0)
    summary = onav.evaluate("frontier", *where, tmp_path, runtime=runtime)
    assert summary["success"] > 0.9 and not summary["unreachable"]


@needs_debian
@pytest.mark.habitat
def test_both_simulators_draw_a_home_alike(homes):
    scene, episodes = next(scenes_with_episodes(homes, "test"))
    seen = []
    for runtime in (HERE, onav.Runtime(sim="habitat")):
        with closing(open_simulator(runtime, PROTOCOL, SENSORS, gpu_of(0))) as simulator:
            simulator.load(scene)
            frames = [simulator.observe(Pose(*e.start[:2]), SENSORS) for e in episodes]
        seen.append([np.array([each[name] for each in frames], float) for name in SENSORS])
    rgb, depth, ids = (np.abs(ours - theirs) for ours, theirs in zip(*seen, strict=True))
    assert (rgb <= 2).mean() > 0.99 and (depth < 0.01).mean() > 0.99 and (ids == 0).mean() > 0.99
