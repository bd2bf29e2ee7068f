"""The occupancy map that the demonstrators and `Routes` share."""

import numba
import numpy as np
import pytest

from onav.mapping import evidence
from onav.mapping.grid import cell_of, layer_of
from onav.mapping.occupancy import OccupancyMap
from onav.mapping.search import NO_STEP, UNREACHED, Gait, begin, expand, pop

START = (0.0, 0.0, 0.0)
GAIT = Gait(climb=None, margin=0.2)


def room_with_a_wall(half_length):
    """Return a flat map, 6 m wide, with a wall across it 1 m ahead of the start."""
    room = OccupancyMap.flat(60)
    right = np.linspace(-half_length, half_length, 100)
    points = np.stack([np.ones(100), right, np.full(100, 0.5)], axis=-1)[None]
    evidence.add_level_obstacles(room.grid, points, np.ones((1, 100), bool))
    return room


@numba.njit
def search_everywhere(search):
    begin(search)
    while True:
        number = pop(search.queue)
        if number == NO_STEP:
            return
        expand(search, number)


def cost_of_reaching(room, point):
    search = room.search(START, GAIT)
    search_everywhere(search)
    return search.queue.step_at[cell_of(room.grid, *point)]["cost"].item()


def test_a_path_costs_its_centimetres_goes_around_a_wall_and_never_through_one():
    room = room_with_a_wall(half_length=0.5)
    assert cost_of_reaching(room, (-1.95, 0.05)) == 200
    assert 250 < cost_of_reaching(room, (2.05, 0.05)) < 350
    assert not room.is_clear(START, (2.0, 0.0), GAIT)
    assert room.is_clear(START, (-2.0, 0.0), GAIT)
    assert cost_of_reaching(room_with_a_wall(half_length=2.2), (2.05, 0.05)) == UNREACHED


def test_a_flat_map_keeps_a_far_point_inside_its_border():
    assert cell_of(OccupancyMap.flat(60).grid, 1e6, -1e6) == (51, 8)


@pytest.mark.parametrize("far", [(30.0, 0.0, 3.0), (-30.0, -12.0, -3.0)])
def test_a_map_that_grows_keeps_what_it_holds_in_its_place(far):
    house = OccupancyMap.growing()
    house.make_room(START, START)
    house.around(START, 0)["seen"] = True
    house.make_room((*far[:2], far[2] - 1), far)  # The floor lies below the feet.
    house.around(far, 0)["top"] = 1

    grid = house.grid
    seen = np.argwhere(grid.voxels["seen"]).tolist()
    assert seen == [[*cell_of(grid, 0.0, 0.0), layer_of(grid, 0.0)]]
    rows, columns, _ = np.nonzero(grid.voxels["top"] == 1)
    assert (rows[0] - seen[0][0], columns[0] - seen[0][1]) == (10 * far[0], 10 * far[1])
