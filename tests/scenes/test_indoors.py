"""Episodes start and end on a floor indoors, and their goals can be told from what they show."""

from contextlib import closing

import numpy as np
import pytest

import onav
from onav.sim.jobs.runtime import open_simulator
from onav.sim.scene_files import SceneFiles
from onav.spec.pose import Pose, yaw_rotation
from onav.spec.protocol import load_protocol
from tests.helpers import HERE, read_gz
from tests.scenes import buildings as b

ONE = onav.Runtime(workers=0)
both = pytest.mark.parametrize("runtime", [HERE, pytest.param(ONE, marks=pytest.mark.habitat)])


def made_in(parts, folder, runtime, file="lab.glb", count=30, task="pointnav", **options):
    scenes = b.save(parts, folder / "scenes" / file).parent
    options |= {"task": task, "episodes_per_scene": count, "runtime": runtime}
    onav.make_episodes(scenes, folder / "made", **options)
    episodes = read_gz(*folder.glob("made/content/*"))["episodes"]
    assert len(episodes) == count
    return episodes


def ends_in(*arguments, **options):
    """x, y and z of every start and goal."""
    episodes = made_in(*arguments, **options)
    return np.transpose(
        [p for e in episodes for p in (e["start_position"], e["goals"][0]["position"])]
    )


def within(x, z, across, along):
    return (across[0] < x) & (x < across[1]) & (along[0] < z) & (z < along[1])


@both
@pytest.mark.parametrize("house", [b.room, b.open_room])
def test_no_episode_is_in_the_garden(house, runtime, tmp_path):
    lawn = b.slab((-12, 20), (-12, 18))
    x, y, z = ends_in(house() + lawn, tmp_path, runtime, count=10)
    assert within(x, z, (0, 8), (0, 6)).all() and y.max() < 0.25


@both
def test_no_episode_is_inside_a_closed_solid(runtime, tmp_path):
    solids = {((0, 3.5), (0, 3.5)): 2.6, ((5, 8.5), (4, 7.5)): 1.4}
    parts = b.room(10, 9) + [b.box(x, (0, top), z) for (x, z), top in solids.items()]
    x, y, z = ends_in(parts, tmp_path, runtime)
    assert y.max() < 0.25 and not any(within(x, z, *solid).any() for solid in solids)


def test_an_arena_with_low_walls_has_episodes(tmp_path):
    x, _, z = ends_in(b.open_room(height=0.5), tmp_path, HERE, count=10)
    assert np.ptp(x) > 4 and np.ptp(z) > 3


def test_a_mesh_with_only_a_roof_to_stand_on_is_refused(tmp_path):
    with pytest.raises(onav.OnavError, match="no floor indoors"):
        made_in([b.box((0, 8), (0, 3), (0, 6))], tmp_path, HERE)


PARAPET = b.walls(8, 6, (2.8, 3.9))
ON_THE_GROUND = {
    "flat roof": b.room,
    "parapet": lambda: b.room() + PARAPET,
    "table and beds": lambda: [
        *b.room(9, 7, 3),
        b.box((2.5, 7.5), (0.7, 0.78), (4, 6)),
        b.box((0, 2.6), (0, 0.55), (0, 2.6)),
        b.box((6.8, 9), (0, 0.3), (0, 2.2)),  # Low enough for the navmesh to lead onto it.
    ],
    "scan with holes": lambda: b.scanned(b.room() + b.furniture(), yaw_degrees=20, holes=0.25),
    "scan with no ceiling": lambda: b.scanned(b.open_room() + b.furniture(), holes=0.25),
}


@pytest.mark.habitat
@pytest.mark.parametrize("name", ON_THE_GROUND)
def test_no_episode_is_on_a_roof_or_on_furniture(name, tmp_path):
    x, y, z = ends_in(ON_THE_GROUND[name](), tmp_path, ONE, "lab.ply", 60, min_distance=0.5)
    # The navmesh slopes up towards the low bed, and is at 0.4 on it.
    assert y.max() < 0.38 and np.ptp(x) > 6 and np.ptp(z) > 4


SEVERAL_FLOORS = {
    "three storeys": (lambda: b.storeys(3, 4, 7), [0, 2.8, 5.6]),
    "no roof": (lambda: b.storeys(2, 6, 7, has_roof=False), [0, 2.8]),
    "mezzanine": (lambda: b.room(8, 8, 5.4) + b.slab((0, 3), (0, 8), 2.8), [0, 2.8]),
    "split level": (lambda: [*b.room(11, 6, 3.2), b.box((6, 11), (0, 0.6), (0, 6))], [0, 0.6]),
}


@pytest.mark.habitat
@pytest.mark.parametrize("name", SEVERAL_FLOORS)
def test_every_floor_has_episodes(name, tmp_path):
    parts, floors = SEVERAL_FLOORS[name]
    _, y, _ = ends_in(parts(), tmp_path, ONE, count=60)
    assert y.max() < floors[-1] + 0.3
    assert min(np.mean(abs(y - floor - 0.1) < 0.2) for floor in floors) > 0.1


@both
def test_a_goals_image_shows_a_thing(runtime, tmp_path):
    picture = b.box((7.98, 8), (0.8, 1.6), (3.5, 4.7), b.RED)
    parts = [*b.open_room(), *b.furniture(), picture]
    episodes = made_in(parts, tmp_path, runtime, count=12, task="imagenav")
    with closing(open_simulator(runtime, load_protocol("houses-imagenav"), ["rgb"], None)) as sim:
        sim.load(SceneFiles(tmp_path / "scenes" / "lab.glb", None))
        for episode in episodes:
            pose = Pose(episode["goals"][0]["position"], yaw_rotation(episode["info"]["goal_yaw"]))
            image = sim.observe(pose, ["rgb"])["rgb"]
            is_coloured = np.ptp(image, axis=2) > 0.4 * image.max(axis=2)  # Unlike wall and floor.
            assert is_coloured.mean() > 0.02 and (image.max(axis=2) == 0).mean() < 0.34


@pytest.mark.parametrize("kind", ["bare", "panelled", "dark"])
def test_a_scene_with_nothing_to_show_gives_no_image_goal(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("onav.scenes.episodes_job._TRIES_FOR_AN_IMAGE", 8)
    panels = b.joined(b.walls(7.98, 5.98, (0, 1))).apply_translation([0.01, 0, 0.01])
    panels.visual.vertex_colors = [*b.RED, 255]
    mesh = b.joined(b.room() + {"bare": [], "panelled": [panels], "dark": b.furniture()}[kind])
    if kind == "dark":
        mesh.visual.vertex_colors = mesh.visual.vertex_colors // [16, 16, 16, 1]
    with pytest.raises(onav.OnavError, match="only bare walls or darkness"):
        made_in([mesh], tmp_path, HERE, task="imagenav")


@both
def test_view_points_are_on_the_floor_of_a_room_and_see_their_object(runtime, tmp_path):
    wardrobe = b.box((3, 5.5), (0, 2.2), (0, 2.5))
    things = {
        "wall": [*b.room(), wardrobe],
        "bed": [b.box((0, 2.5), (0, 0.5), (0, 2.5))],
        "floor": b.slab((-2, 10), (-2, 8)),
    }
    b.save_annotated(things, tmp_path / "scenes" / "lab")
    options = {"task": "objectnav", "episodes_per_scene": 2, "runtime": runtime}
    onav.make_episodes(tmp_path / "scenes", tmp_path / "made", **options)
    (bed,) = read_gz(*tmp_path.glob("made/content/*"))["goals_by_category"]["lab.basis.glb_bed"]
    x, y, z = np.transpose([view["agent_state"]["position"] for view in bed["view_points"]])
    assert len(x) > 100 and y.max() < 0.25
    assert within(x, z, (0, 8), (0, 6)).all() and not within(x, z, (3, 5.5), (0, 2.5)).any()
