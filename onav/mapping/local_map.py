"""The map loss's target: obstacles and explored area, from depth frames and true poses.

A point is an obstacle if it is in the way of a body that stands on the ground beneath it. So stairs
are none, and the walls beside them are. Each mark is kept at the height of that ground, and the
target shows the marks of the agent's floor.
"""

import math

import numpy as np

from onav.mapping.grid import Grid, Place, cell_of, centre_of
from onav.mapping.levels import FLAT, SAME_LEVEL, level_under, levels_of, nearest_level
from onav.mapping.projection import HEADROOM, Projector, obstacles_among
from onav.spec.protocol import Protocol
from onav.spec.sensors import State
from onav.spec.streams import FLOOR_GAP
from onav.support.compiling import allocating, compiled, inlined

MAP_SIZE = 48
MAP_CELL = 0.25
"""The target's cells are so many metres wide."""
_MARKS = np.dtype([("is_obstacle", np.bool_), ("is_explored", np.bool_)])
_LAYER = 0.1
"""Marks are kept in layers of so many metres."""
_HALF_A_TREAD = 0.15


class LocalMapper:
    """One demonstration's map. Places are forward, right and up from its lowest corner."""

    def __init__(self, protocol: Protocol, first: State) -> None:
        """`first` is any state of the demonstration. Its path says how large the map must be."""
        assert first.path is not None
        camera = protocol.source_of("depth").camera
        self._projector = Projector(camera)
        self._elevation = camera.elevation
        self._body_height = protocol.body.height
        self._corner = first.path.min(axis=0) - MAP_SIZE * MAP_CELL
        rows, columns = np.ceil(np.ptp(first.path, axis=0) / MAP_CELL).astype(int) + 2 * MAP_SIZE
        self._lowest: float | None = None
        self._levels = FLAT
        layers = 1
        if first.ground is not None:
            self._lowest = float(first.ground[..., 1].min())
            ground = self._on_map(first.ground, first)
            size = (rows * MAP_CELL, columns * MAP_CELL)
            self._levels = levels_of(ground, size, protocol.body.radius)
            layers = _layer_of(ground[..., 2].max()) + 1
        self._grid = Grid(np.zeros((rows, columns, layers), _MARKS), cell=MAP_CELL)

    def _on_map(self, in_scene: np.ndarray, state: State) -> np.ndarray:
        """Return triangles [N, 3, 3] of the scene in the map's coordinates."""
        x, _, z = np.moveaxis(in_scene - state.pose.position, -1, 0)
        start_yaw = state.pose.yaw - state.compass
        forward = -x * math.sin(start_yaw) - z * math.cos(start_yaw)
        right = x * math.cos(start_yaw) - z * math.sin(start_yaw)
        from_above = np.stack([forward, right], axis=-1) + state.gps - self._corner
        return np.dstack([from_above, in_scene[..., 1] - self._lowest])

    def step(self, state: State) -> np.ndarray:
        """Add a state's depth frame, and return the local map as packed bits."""
        assert state.path is not None
        depth = self._projector.thin(state.frames["depth"])
        forward, right = (state.path[state.step] - self._corner).tolist()
        points = self._projector.points(depth, (forward, right), state.compass, state.pose.tilt)
        feet = (forward, right, 0.0)
        ground = np.zeros(depth.shape)
        if self._lowest is not None:
            feet = (forward, right, state.pose.position[1] - self._lowest)
            ground = _ground_under(self._levels.everywhere, points, feet[2])
        heights = points[..., 2]
        is_on_floor = abs(ground - feet[2]) <= FLOOR_GAP
        is_in_the_way = obstacles_among(heights + (feet[2] - ground), depth, self._body_height)
        is_obstacle = is_on_floor & is_in_the_way
        is_low = (depth > 0) & (heights < self._body_height + HEADROOM)
        _mark_obstacles(self._grid, points[is_obstacle], ground[is_obstacle])
        levels = self._levels
        passed = is_obstacle | is_low
        _mark_explored(self._grid, levels.everywhere, points, passed, feet, self._elevation)
        return np.packbits(_crop(self._grid, levels.walkable, feet, state.compass), axis=-1)


@allocating
def _ground_under(levels: np.ndarray, points: np.ndarray, feet: float) -> np.ndarray:
    """Return the height of the ground under each point, whose own height is from the feet.

    A navmesh is a slope that may cut through the steps of a stair. So the ground is taken where it
    is highest within half a tread.
    """
    ground = np.empty(points.shape[:2])
    for row, column in np.ndindex(ground.shape):
        forward, right, rise = points[row, column]
        beneath = level_under(levels, forward, right, feet + rise)
        ground[row, column] = beneath
        for ahead in (-_HALF_A_TREAD, _HALF_A_TREAD):
            for aside in (-_HALF_A_TREAD, _HALF_A_TREAD):
                nearby = level_under(levels, forward + ahead, right + aside, feet + rise)
                if ground[row, column] < nearby < beneath + SAME_LEVEL:
                    ground[row, column] = nearby
    return ground


@compiled
def _mark_obstacles(grid: Grid, points: np.ndarray, ground: np.ndarray) -> None:
    for number in range(len(points)):
        row, column = cell_of(grid, points[number, 0], points[number, 1])
        marks = grid.voxels[row, column, _layer_of(ground[number])]
        marks.is_obstacle = True
        marks.is_explored = True


@allocating
def _mark_explored(
    grid: Grid,
    levels: np.ndarray,
    points: np.ndarray,
    passed: np.ndarray,
    feet: Place,
    elevation: float,
) -> None:
    """Mark the floor's ground under the farthest of each column's rays that `passed`."""
    for column in range(points.shape[1]):
        farthest = 0.0
        end = points[0, column]
        for row in range(points.shape[0]):
            point = points[row, column]
            reach = math.hypot(point[0] - feet[0], point[1] - feet[1])
            if passed[row, column] and reach > farthest:
                farthest = reach
                end = point
        for metres in np.arange(0.0, farthest, MAP_CELL / 2):
            share = metres / farthest
            forward = feet[0] + share * (end[0] - feet[0])
            right = feet[1] + share * (end[1] - feet[1])
            rise = max(0.0, elevation + share * (end[2] - elevation))
            ground = level_under(levels, forward, right, feet[2] + rise)
            if abs(ground - feet[2]) <= FLOOR_GAP:
                cell = cell_of(grid, forward, right)
                grid.voxels[cell[0], cell[1], _layer_of(ground)].is_explored = True


@inlined
def _layer_of(height: float) -> int:
    return math.floor(height / _LAYER + 0.5)


@allocating
def _crop(grid: Grid, walkable: np.ndarray, feet: Place, compass: float) -> np.ndarray:
    """Return the obstacles and the explored area around the agent, which faces the first row.

    These are the marks near its feet's height. Ground that is nearer hides those under or over it.
    """
    local = np.zeros((2, MAP_SIZE, MAP_SIZE), np.bool_)
    cos = math.cos(compass)
    sin = math.sin(compass)
    lowest = max(0, _layer_of(feet[2] - FLOOR_GAP))
    highest = min(grid.voxels.shape[2] - 1, _layer_of(feet[2] + FLOOR_GAP))
    for i, j in np.ndindex(MAP_SIZE, MAP_SIZE):
        ahead = MAP_SIZE / 2 - i - 0.5
        aside = j + 0.5 - MAP_SIZE / 2
        row = int(feet[0] / MAP_CELL + ahead * cos + aside * sin)
        column = int(feet[1] / MAP_CELL + aside * cos - ahead * sin)
        forward, right = centre_of(grid, row, column)
        ground = nearest_level(walkable, forward, right, feet[2])
        for layer in range(lowest, highest + 1):
            height = layer * _LAYER
            is_farther = abs(height - feet[2]) > abs(ground - feet[2])
            if is_farther and abs(height - ground) > SAME_LEVEL:
                continue
            local[0, i, j] |= grid.voxels[row, column, layer].is_obstacle
            local[1, i, j] |= grid.voxels[row, column, layer].is_explored
    return local
