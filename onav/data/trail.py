"""The trail: where the agent has been, looked and collided, as seen from where it stands.

It is computed from GPS, compass, height and actions. A small policy is slow to learn this much
geometry.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numba
import numpy as np

from onav.data.transforms import Transform
from onav.spec.actions import Action
from onav.spec.data_spec import DataSpec
from onav.spec.streams import FLOOR_GAP, HEIGHT, Arrays, Stream

if TYPE_CHECKING:
    from onav.data.traced_transforms import TracedTransform

DIRECTIONS = 12
_RANGES = (1.0, 2.0, 3.5, 5.5)
REMEMBERED_STEPS = 500
FULL_STRIDE = 0.9
TRAIL_WIDTH = DIRECTIONS * (len(_RANGES) + 2)

_TURNS = np.arange(DIRECTIONS, dtype=np.float32) * (math.tau / DIRECTIONS)
WAY_X, WAY_Y = np.cos(_TURNS), np.sin(_TURNS)
REACH = np.repeat(np.array(_RANGES, np.float32), DIRECTIONS)
PROBE_X, PROBE_Y = (REACH * np.tile(way, len(_RANGES)) for way in (WAY_X, WAY_Y))


class Trail(Transform):
    remembers = True
    writes: Mapping[str, Stream] = {"trail": Stream("float32", (TRAIL_WIDTH,), "vector")}

    def __init__(self, spec: DataSpec, *, by_floor: bool) -> None:
        """With `by_floor`, it shows only the steps that were taken on the agent's floor."""
        super().__init__(spec)
        # Pose noise would look like collisions.
        self._exact = "exact_gps" if "exact_gps" in spec.streams else "gps"
        self.reads = ("gps", "compass", "previous_action", self._exact)
        if by_floor:
            self.reads += (HEIGHT,)

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        return self._from_step(0, arrays)

    def latest(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        return self._from_step(len(arrays["gps"]) - 1, arrays)

    def _traced(self) -> "TracedTransform":
        from onav.data.traced_transforms import traced_trail  # The loader's plan needs no torch.

        return traced_trail(self.spec.protocol.forward_step, HEIGHT in self.reads)

    def _from_step(self, first: int, arrays: Arrays) -> Arrays:
        actions = arrays["previous_action"][1:] - 1
        collided = short_moves(arrays[self._exact], actions, self.spec.protocol.forward_step)
        heights = arrays.get(HEIGHT)
        return {"trail": trail(arrays["gps"], arrays["compass"], collided, first, heights)}


def short_moves(gps: np.ndarray, actions: np.ndarray, forward_step: float) -> np.ndarray:
    """bool [T - 1]: the moves that fell short. The last step's action is not needed."""
    strides = np.hypot(*np.diff(np.asarray(gps, np.float32), axis=0).T)
    is_move = actions[: len(strides)] == Action.MOVE_FORWARD
    return np.asarray(is_move & (strides < FULL_STRIDE * forward_step))


def trail(
    gps: np.ndarray,
    compass: np.ndarray,
    collided: np.ndarray,
    first: int = 0,
    heights: np.ndarray | None = None,
) -> np.ndarray:
    """float32 [T - first, TRAIL_WIDTH] from 0 to 1, for each step from `first` on.

    For each range and then each direction, leftward from straight ahead: how near the path so far
    comes to that point. Then for each direction, how nearly it was faced from around here, and last
    how nearly a move that way `collided`. Without `heights`, all steps are on one floor.
    """
    forward, right = np.array(gps, np.float32).T.copy()
    compass = np.array(compass, np.float32)
    up = np.zeros_like(compass)
    if heights is not None:
        up[:] = heights
    return _trail(forward, right, up, np.cos(compass), np.sin(compass), collided, first)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _trail(
    forward: np.ndarray,
    right: np.ndarray,
    up: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    collided: np.ndarray,
    first: int,
) -> np.ndarray:
    out = np.empty((len(forward) - first, TRAIL_WIDTH), np.float32)
    one, half = np.float32(1), np.float32(0.5)
    for now in range(first, len(forward)):
        nearest, headings = REACH * REACH, np.zeros((2, DIRECTIONS), np.float32)
        faced, blocked = headings[0], headings[1]
        for then in range(max(0, now - REMEMBERED_STEPS), now):
            if abs(up[then] - up[now]) > FLOOR_GAP:
                continue
            # That step's place and heading in this step's frame: x ahead, y to the left.
            ahead, left = forward[then] - forward[now], right[now] - right[then]
            x, y = ahead * cos[now] + left * sin[now], left * cos[now] - ahead * sin[now]
            facing_x = cos[then] * cos[now] + sin[then] * sin[now]
            facing_y = sin[then] * cos[now] - cos[then] * sin[now]
            for probe in range(len(nearest)):
                gap_x, gap_y = PROBE_X[probe] - x, PROBE_Y[probe] - y
                squared = gap_x * gap_x + gap_y * gap_y
                nearest[probe] = squared if squared < nearest[probe] else nearest[probe]
            closeness = one / (half * (one + x * x + y * y))
            for way in range(DIRECTIONS):
                alike = (facing_x * WAY_X[way] + facing_y * WAY_Y[way] - half) * closeness
                faced[way] = alike if alike > faced[way] else faced[way]
            if collided[then]:
                for way in range(DIRECTIONS):
                    alike = 4 * (facing_x * WAY_X[way] + facing_y * WAY_Y[way]) - 3
                    blocked[way] = max(blocked[way], alike / (1 + 8 * (x * x + y * y)))
        out[now - first, : len(nearest)] = one - np.sqrt(nearest) / REACH
        out[now - first, len(nearest) :] = headings.ravel()
    return out
