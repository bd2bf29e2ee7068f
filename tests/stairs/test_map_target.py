"""The map loss's target in a house with stairs."""

import gzip
import json

import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from onav.ingest.context import Context
from onav.mapping.ground import Navmesh
from onav.spec.streams import HEIGHT
from tests.helpers import HERE
from tests.stairs.conftest import SMALL
from tests.stairs.house import BED, CRATE, LOOK_AROUND, START, WALKS, ClimbingSimulator

WITH_MAP = {"auxiliary.map": 1, "encoders": {"rgb": SMALL, "depth": SMALL}}
EXACT_FRAMES = {"frames": {"rgb": SMALL, "depth": {"lossless": True}, "semantic": None}}


class Walk:
    """The targets of the walk up and down, with the place in the house of each of their cells."""

    def __init__(self, folder):
        dataset = Dataset(folder)
        (entry,) = (each for each in dataset.entries if each.episode_id == "up and down")
        self.arrays = dataset.read(entry)
        self.heights = self.arrays[HEIGHT]
        maps = np.unpackbits(self.arrays["target_map"], axis=-1).astype(bool)
        self.obstacles = maps[:, 0]
        self.explored = maps[:, 1]
        # As complex numbers, x + iz. The start faces -z.
        offsets = 0.25 * (np.arange(48) - 23.5)
        cells = offsets + 1j * offsets[:, None]
        agent = complex(START[0], START[2]) + self.arrays["gps"] @ [-1j, 1]
        turns = np.exp(-1j * self.arrays["compass"])
        self._places = agent[:, None, None] + turns[:, None, None] * cells

    def inside(self, x, z):
        """bool [T, 48, 48]: the cells whose centres lie in these ranges."""
        across = (x[0] < self._places.real) & (self._places.real < x[1])
        return across & (z[0] < self._places.imag) & (self._places.imag < z[1])

    def share(self, marks, step, box):
        return marks[step][self.inside(*np.transpose(box)[::2])[step]].mean()


@pytest.fixture(
    scope="module", params=["builtin", pytest.param("habitat", marks=pytest.mark.habitat)]
)
def walk(request, pack_walks):
    runtime = onav.Runtime(sim=request.param, workers=0)
    return Walk(pack_walks(f"maps in {request.param}", runtime, overrides=WITH_MAP))


def test_stairs_are_no_obstacle_from_below_on_them_or_from_above(walk):
    stairs = walk.inside((1.5, 7.5), (0.45, 1.05))
    assert not (walk.obstacles & stairs).any()
    on_stairs = (walk.heights > 0.3) & (walk.heights < 2.7)
    assert on_stairs.sum() > 25 and not walk.obstacles[on_stairs, 23:25, 23:25].any()
    assert walk.explored[on_stairs, 23:25, 23:25].all()


def test_the_wall_and_the_furniture_beside_stairs_are_obstacles(walk):
    beside = walk.obstacles & walk.inside((2, 7), (-0.3, 0.3))
    for step in np.flatnonzero((walk.heights > 0.7) & (walk.heights < 2.3)):
        assert beside[step, 20:28].any(axis=1).all()  # A metre ahead and behind.
    low_on_the_stairs = np.argmax(walk.heights > 0.7)
    assert walk.share(walk.obstacles, low_on_the_stairs, CRATE) > 0.6


def test_each_floor_has_its_own_map(walk):
    downstairs = len(LOOK_AROUND)
    upstairs = WALKS["up and down"].index("TURN_LEFT", downstairs)
    for step in (downstairs, -1):
        assert walk.share(walk.obstacles, step, CRATE) > 0.6
        assert walk.share(walk.obstacles, step, ((0.4, 0, 3.3), BED[1])) == 0
    assert walk.share(walk.obstacles, upstairs, CRATE) == 0
    assert walk.share(walk.obstacles, upstairs, BED) > 0.6
    at_the_top = np.argmax(walk.heights > 2.9)
    far_side = ((2, 0, 3.5), (5, 0, 5.5))
    assert walk.share(walk.explored, downstairs, far_side) > 0.9
    assert walk.share(walk.explored, at_the_top, far_side) == 0


def encoded(frames, out):
    onav.encode(frames, out, config="tiny-gru", overrides=WITH_MAP, runtime=HERE)
    return Walk(out)


def test_stored_frames_give_the_same_targets_and_heights(pack_walks, tmp_path):
    direct = Walk(pack_walks("maps in builtin", overrides=WITH_MAP))
    later = encoded(
        pack_walks("frames of stairs", config="frames", overrides=EXACT_FRAMES), tmp_path
    )
    for name in ("target_map", HEIGHT):
        np.testing.assert_array_equal(later.arrays[name], direct.arrays[name])


def test_frames_without_a_navmesh_take_the_path_for_ground(pack_walks, tmp_path, monkeypatch):
    """Release 2 stored no navmesh beside its frames."""

    def without_ground(steps, lasting):
        content = json.loads(gzip.decompress(lasting))
        del content["ground"]
        return Context(steps, gzip.compress(json.dumps(content).encode()))

    frames = pack_walks("frames of stairs", config="frames", overrides=EXACT_FRAMES)
    monkeypatch.setattr("onav.ingest.encode_job.Context", without_ground)
    walk = encoded(frames, tmp_path)
    test_stairs_are_no_obstacle_from_below_on_them_or_from_above(walk)
    test_each_floor_has_its_own_map(walk)


def test_ground_is_what_the_walk_could_reach_unless_that_is_level():
    triangles = ClimbingSimulator.navmesh_triangles(None)
    ground = Navmesh(triangles).ground_under(np.array([START]))
    np.testing.assert_array_equal(ground, triangles[:-2])  # All but the top of the bed.
    without_stairs = Navmesh(triangles[2:])
    assert without_stairs.ground_under(np.array([START])) is None
    climbed = without_stairs.ground_under(np.array([START, (4, 1.5, 1), (8, 3.1, 1)]))
    assert 1.5 in climbed[..., 1]
