"""RIM's map loss: what has been seen so far, around the agent and turned to its heading."""

import math
from dataclasses import replace

import numba
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Batch, Steps
from onav.policies.losses.loss import Loss
from onav.policies.policy import Output, Policy
from onav.spec.projection import HEADROOM, Projector, obstacles_among
from onav.spec.protocol import Protocol
from onav.spec.sensors import State
from onav.spec.streams import Stream

MAP_SIZE = 48
MAP_CELL = 0.25
"""Metres."""
_MAP_CODE_PER_CELL = 64


class MapLoss(Loss):
    """Draw the obstacles and the explored area around the agent."""

    stream = Stream("uint8", (2, MAP_SIZE, MAP_SIZE // 8))  # Packed bits.
    needs, needs_pose = ("depth",), True

    def target(self, state: State) -> ArrayLike:
        assert state.path is not None
        if MapLoss not in state.memory:
            state.memory[MapLoss] = LocalMapper(self.spec.protocol, state.path)
        mapper: LocalMapper = state.memory[MapLoss]
        gps = state.path[state.step]
        return mapper.step(state.frames["depth"], gps, state.compass, state.pose.tilt)

    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(values, axis=-1)[..., ::-1], axis=-1)

    def build(self, policy: Policy) -> None:
        code = _MAP_CODE_PER_CELL if policy.cell_count else 4 * _MAP_CODE_PER_CELL
        self.draw = nn.Sequential(
            nn.Linear(policy.width, code),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(policy.dropout),
            nn.Linear(code * max(1, policy.cell_count), 2 * MAP_SIZE * MAP_SIZE),
            nn.Unflatten(1, (2, MAP_SIZE, MAP_SIZE)),
        )

    def _ask(self, steps: Steps, batch: Batch) -> Steps:
        return replace(steps, wants_cells=True)

    def logits(self, output: Output, steps: Steps) -> Tensor:
        cells = output.recall.cells
        return self.draw(steps.pack(output.recall.features if cells is None else cells))

    def _values(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        logits = self.logits(output, steps)  # [N, 2, 48, 48]
        shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=logits.device)
        bits = (steps.pack(chunk.targets[self.key])[..., None] >> shifts & 1).flatten(-2)
        errors = F.binary_cross_entropy_with_logits(logits, bits.to(logits.dtype), reduction="none")
        return errors.flatten(1).mean(1)


class LocalMapper:
    def __init__(self, protocol: Protocol, gps: np.ndarray) -> None:
        """`gps` [T, 2] is the whole path, which says how large the map must be."""
        self._projector = Projector(protocol.source_of("depth").camera)
        self._body_height = protocol.body.height
        self._corner = gps.min(axis=0) - MAP_SIZE * MAP_CELL
        rows, columns = np.ceil(np.ptp(gps, axis=0) / MAP_CELL).astype(int) + 2 * MAP_SIZE
        self._world = np.zeros((2, rows, columns), np.bool_)

    def step(self, depth: np.ndarray, gps: np.ndarray, compass: float, tilt: float) -> np.ndarray:
        """Add a frame, and return the local map as packed bits."""
        depth = self._projector.thin(depth)
        forward, right = (gps - self._corner).tolist()
        points = self._projector.points(depth, (forward, right), compass, tilt)
        solid = obstacles_among(points, depth, self._body_height)
        passed = (depth > 0) & (points[..., 2] < self._body_height + HEADROOM)
        _mark(self._world, points, solid, passed, (forward, right))
        return np.packbits(_crop(self._world, (forward, right), compass), axis=-1)


@numba.njit(cache=True, nogil=True)
def _mark(
    world: np.ndarray,
    points: np.ndarray,
    solid: np.ndarray,
    passed: np.ndarray,
    eye: tuple[float, float],
) -> None:
    """Mark `solid` points as obstacles, and the ground under the `passed` rays as explored."""
    for column in range(points.shape[1]):
        farthest, end = 0.0, points[0, column]
        for row in range(points.shape[0]):
            point = points[row, column]
            if not passed[row, column]:
                continue
            if solid[row, column]:
                _set(world[0], point[0], point[1])
                _set(world[1], point[0], point[1])
            reach = math.hypot(point[0] - eye[0], point[1] - eye[1])
            if reach > farthest:
                farthest, end = reach, point
        for metres in np.arange(0.0, farthest, MAP_CELL / 2):
            share = metres / farthest
            _set(world[1], eye[0] + share * (end[0] - eye[0]), eye[1] + share * (end[1] - eye[1]))


@numba.njit(cache=True, inline="always")
def _set(layer: np.ndarray, forward: float, right: float) -> None:
    row, column = math.floor(forward / MAP_CELL), math.floor(right / MAP_CELL)
    if 0 <= row < layer.shape[0] and 0 <= column < layer.shape[1]:
        layer[row, column] = True


@numba.njit(cache=True, nogil=True)
def _crop(world: np.ndarray, eye: tuple[float, float], compass: float) -> np.ndarray:
    local = np.empty((2, MAP_SIZE, MAP_SIZE), np.bool_)
    cos, sin = math.cos(compass), math.sin(compass)
    for row in range(MAP_SIZE):
        for column in range(MAP_SIZE):
            ahead, aside = MAP_SIZE / 2 - row - 0.5, column + 0.5 - MAP_SIZE / 2
            r = int(eye[0] / MAP_CELL + ahead * cos + aside * sin)
            c = int(eye[1] / MAP_CELL + aside * cos - ahead * sin)
            local[0, row, column], local[1, row, column] = world[0, r, c], world[1, r, c]
    return local
