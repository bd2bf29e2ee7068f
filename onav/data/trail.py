"""The trail: where the agent has been, looked and collided, as seen from where it stands.

It is computed from GPS, compass, height and actions. A small policy is slow to learn this much
geometry.

`Trail.forward` defines it in torch. That takes several times as long for one step as a compiled
loop does, so the loader and the agent use `trail`. Both call the same geometry.
"""

import math
from collections.abc import Mapping
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from onav.data.torch_transform import Memory, Tensors, TorchTransform
from onav.data.transforms import Stepper, Transform
from onav.spec.actions import Action
from onav.spec.data_spec import DataSpec
from onav.spec.streams import FLOOR_GAP, HEIGHT, Arrays, Stream

_DIRECTIONS = 12
_RANGES = (1.0, 2.0, 3.5, 5.5)
TRAIL_WIDTH = _DIRECTIONS * (len(_RANGES) + 2)
_REMEMBERED_STEPS = 500
_FULL_STRIDE = 0.9
"""A move that covers less than this share of a step has collided."""

# In the agent's frame, x is ahead and y is to the left. A probe is a point at one of the ranges.
_TURNS = np.arange(_DIRECTIONS, dtype=np.float32) * (math.tau / _DIRECTIONS)
_WAY_X = np.cos(_TURNS)
_WAY_Y = np.sin(_TURNS)
_REACH = np.repeat(np.array(_RANGES, np.float32), _DIRECTIONS)
_PROBE_X = _REACH * np.tile(_WAY_X, len(_RANGES))
_PROBE_Y = _REACH * np.tile(_WAY_Y, len(_RANGES))
_ONE = np.float32(1)  # With a plain 1, Numba would go on in float64.
_HALF = np.float32(0.5)


def short_moves(gps: Any, actions: Any, forward_step: float) -> Any:
    """Return bool [T - 1], which marks the moves that fell short, from arrays or from tensors."""
    strides = ((gps[1:] - gps[:-1]) ** 2).sum(1) ** 0.5
    is_move = actions[: len(strides)] == int(Action.MOVE_FORWARD)
    return is_move & (strides < _FULL_STRIDE * forward_step)


@register_jitable
def _turned(ahead: Any, left: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """Return a vector of the start's frame in the frame of an agent with this heading."""
    return ahead * cos + left * sin, left * cos - ahead * sin


@register_jitable
def _squared(x: Any, y: Any) -> Any:
    return x * x + y * y


@register_jitable
def _faced(cosine: Any, x: Any, y: Any) -> Any:
    """Return how much a step at (x, y) counts as having faced a way, from their angle's cosine."""
    closeness = _ONE / (_HALF * (_ONE + x * x + y * y))
    return (cosine - _HALF) * closeness


@register_jitable
def _blocked(cosine: Any, x: Any, y: Any) -> Any:
    """Return how much a collision at (x, y) counts against a way. It is narrower than `_faced`."""
    return (4 * cosine - 3) / (1 + 8 * _squared(x, y))


class Trail(TorchTransform):
    """Writes the stream `trail`, whose values run from 0 to 1.

    For each range and then each direction, leftward from straight ahead, it says how near the path
    so far comes to that point. Then it says for each direction how nearly it was faced from around
    here, and last how nearly a move that way collided.

    Args:
        spec: The streams so far, and the protocol.
        by_floor: Whether it shows only the steps that were taken on the agent's floor.
    """

    writes: Mapping[str, Stream] = {"trail": Stream("float32", (TRAIL_WIDTH,), "vector")}

    def __init__(self, spec: DataSpec, *, by_floor: bool) -> None:
        super().__init__(spec)
        self.reads = ("gps", "compass", "previous_action")
        self._exact_gps = "gps"
        if "exact_gps" in spec.streams:  # Pose noise would look like collisions.
            self._exact_gps = "exact_gps"
            self.reads += ("exact_gps",)
        if by_floor:
            self.reads += (HEIGHT,)

    def initial_memory(self) -> Memory:
        """Return the number of steps so far, and then the latest steps of each stream."""
        pasts = []
        for name in self.reads:
            stream = self.spec.streams.get(name, Stream("float32", ()))
            blank = np.zeros((_REMEMBERED_STEPS, *stream.shape), stream.dtype)
            pasts.append(torch.from_numpy(blank))
        return torch.zeros(1, dtype=torch.int64), *pasts

    def forward(self, streams: Tensors, memory: Memory) -> tuple[Tensors, Memory]:
        steps_before, *pasts = memory
        steps = len(streams["gps"])
        path = {}
        for name, past in zip(self.reads, pasts, strict=True):
            path[name] = torch.cat([past, streams[name]])

        now = _REMEMBERED_STEPS + torch.arange(steps)[:, None]  # [T, 1]
        then = torch.arange(_REMEMBERED_STEPS + steps - 1)  # [S]
        was_taken = (then >= _REMEMBERED_STEPS - steps_before) & (then < now)
        is_shown = was_taken & (now - then <= _REMEMBERED_STEPS)
        if HEIGHT in path:
            is_shown = is_shown & ((path[HEIGHT][then] - path[HEIGHT][now]).abs() <= FLOOR_GAP)

        seen = (is_shown[..., None] * self._pairs(path, steps)).amax(1).relu()
        latest = (path[name][steps:] for name in self.reads)
        return {"trail": seen}, (steps_before + steps, *latest)

    def _pairs(self, path: Tensors, steps: int) -> Tensor:
        """Return [T, S, width]: what each step of the path shows to each of its last T steps."""
        now = (slice(-steps, None), None, None)
        then = (slice(-1), None)
        forward, right = path["gps"].unbind(1)
        cos = path["compass"].cos()
        sin = path["compass"].sin()
        x, y = _turned(forward[then] - forward[now], right[now] - right[then], cos[now], sin[now])
        facing_x, facing_y = _turned(cos[then], sin[then], cos[now], sin[now])

        gaps = _squared(torch.from_numpy(_PROBE_X) - x, torch.from_numpy(_PROBE_Y) - y).sqrt()
        cosines = facing_x * torch.from_numpy(_WAY_X) + facing_y * torch.from_numpy(_WAY_Y)
        near = 1 - gaps / torch.from_numpy(_REACH)
        blocked = self._collisions(path)[:, None] * _blocked(cosines, x, y)
        return torch.cat([near, _faced(cosines, x, y), blocked], dim=2)

    def _collisions(self, path: Arrays | Tensors) -> Any:
        actions = path["previous_action"][1:] - 1
        return short_moves(path[self._exact_gps], actions, self.spec.protocol.forward_step)

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        return self._from_step(0, arrays)

    def latest(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        return self._from_step(len(arrays["gps"]) - 1, arrays)

    def stepper_for_episode(self, random: np.random.Generator) -> Stepper:
        return Transform.stepper_for_episode(self, random)

    def _from_step(self, first: int, arrays: Arrays) -> Arrays:
        collided = self._collisions(arrays)
        heights = arrays.get(HEIGHT)
        return {"trail": trail(arrays["gps"], arrays["compass"], collided, first, heights)}


def trail(
    gps: np.ndarray,
    compass: np.ndarray,
    collided: np.ndarray,
    first: int = 0,
    heights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the trail of each step from `first` on. Without `heights`, there is one floor."""
    forward, right = np.array(gps, np.float32).T.copy()
    compass = np.array(compass, np.float32)
    up = np.zeros_like(compass)
    if heights is not None:
        up[:] = heights
    steps = len(compass) - first
    gaps = np.tile(_REACH * _REACH, (steps, 1))
    faced = np.zeros((steps, _DIRECTIONS), np.float32)
    blocked = np.zeros((steps, _DIRECTIONS), np.float32)
    path = (forward, right, up, np.cos(compass), np.sin(compass))
    _look_back(path, collided, first, gaps, faced, blocked)
    return np.hstack([_ONE - np.sqrt(gaps) / _REACH, faced, blocked])


@numba.njit(cache=True, nogil=True, fastmath=True)
def _look_back(
    path: tuple[np.ndarray, ...],
    collided: np.ndarray,
    first: int,
    gaps: np.ndarray,
    faced: np.ndarray,
    blocked: np.ndarray,
) -> None:
    """Lower each step's squared `gaps`, and raise the other two, by every step before it."""
    forward, right, up, cos, sin = path
    for now in range(first, len(forward)):
        nearest = gaps[now - first]
        most_faced = faced[now - first]
        most_blocked = blocked[now - first]
        for then in range(max(0, now - _REMEMBERED_STEPS), now):
            if abs(up[then] - up[now]) > FLOOR_GAP:
                continue
            ahead = forward[then] - forward[now]
            left = right[now] - right[then]
            x, y = _turned(ahead, left, cos[now], sin[now])
            facing_x, facing_y = _turned(cos[then], sin[then], cos[now], sin[now])
            # Conditional expressions become vector instructions here, which min and max do not.
            for probe in range(len(_REACH)):
                gap = _squared(_PROBE_X[probe] - x, _PROBE_Y[probe] - y)
                nearest[probe] = gap if gap < nearest[probe] else nearest[probe]
            for way in range(_DIRECTIONS):
                value = _faced(facing_x * _WAY_X[way] + facing_y * _WAY_Y[way], x, y)
                most_faced[way] = value if value > most_faced[way] else most_faced[way]
            if collided[then]:
                for way in range(_DIRECTIONS):
                    value = _blocked(facing_x * _WAY_X[way] + facing_y * _WAY_Y[way], x, y)
                    most_blocked[way] = max(most_blocked[way], value)
