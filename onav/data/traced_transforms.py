"""One acting step of a transform in tensor operations, so that an exported graph holds it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from onav.data import trail
from onav.spec.actions import Action
from onav.spec.streams import FLOOR_GAP, HEIGHT

Tensors = dict[str, Tensor]


class TracedTransform(NamedTuple):
    step: Callable[..., tuple[Tensors, tuple[Tensor, ...]]]
    """From one step's streams and its memory, to what it writes and the next memory."""
    memory: tuple[Tensor, ...] = ()
    """At an episode's start."""


def traced_trail(forward_step: float, by_floor: bool) -> TracedTransform:
    def step(
        streams: Tensors, past: Tensor, is_shown: Tensor | None = None
    ) -> tuple[Tensors, tuple[Tensor, ...]]:
        """`past` [S, 6] is newest last: forward, right, cos, sin, is real, its move collided."""
        gps, cos, sin = streams["gps"], streams["compass"].cos(), streams["compass"].sin()
        is_short = (gps - past[-1, :2]).square().sum().sqrt() < trail.FULL_STRIDE * forward_step
        has_collided = is_short & (streams["previous_action"] == int(Action.MOVE_FORWARD) + 1)
        past = torch.cat([past.flatten()[:-1], has_collided.float()[None]]).view_as(past)
        forward, right, then_cos, then_sin, is_real, collided = past[:, :, None].unbind(1)
        if is_shown is not None:
            is_real = is_real * is_shown
        way_x, way_y, probe_x, probe_y, reach = map(
            torch.from_numpy, (trail.WAY_X, trail.WAY_Y, trail.PROBE_X, trail.PROBE_Y, trail.REACH)
        )
        ahead, left = forward - gps[0], gps[1] - right
        x, y = ahead * cos + left * sin, left * cos - ahead * sin  # [S, 1]
        gaps = ((probe_x - x).square() + (probe_y - y).square()).sqrt()  # [S, probes]
        facing_x, facing_y = then_cos * cos + then_sin * sin, then_sin * cos - then_cos * sin
        alike, squared = facing_x * way_x + facing_y * way_y, x * x + y * y  # [S, directions]
        near, faced = 1 - gaps / reach, (2 * alike - 1) / (1 + squared)
        blocked = collided * (4 * alike - 3) / (1 + 8 * squared)
        seen = (is_real * torch.cat([near, faced, blocked], dim=1)).amax(0).relu()
        now = torch.cat([gps, cos[None], sin[None], torch.tensor([1.0, 0.0])])
        return {"trail": seen}, (torch.cat([past[1:], now[None]]),)

    def step_by_floor(
        streams: Tensors, past: Tensor, heights: Tensor
    ) -> tuple[Tensors, tuple[Tensor, ...]]:
        """`heights` [S] are those of the steps in `past`."""
        is_on_floor = (heights - streams[HEIGHT]).abs() <= FLOOR_GAP
        written, memory = step(streams, past, is_on_floor[:, None])
        return written, (*memory, torch.cat([heights[1:], streams[HEIGHT][None]]))

    no_steps = torch.zeros(trail.REMEMBERED_STEPS, 6)
    if by_floor:
        return TracedTransform(step_by_floor, (no_steps, torch.zeros(trail.REMEMBERED_STEPS)))
    return TracedTransform(step, (no_steps,))
