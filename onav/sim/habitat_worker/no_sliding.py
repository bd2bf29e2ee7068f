"""habitat-sim 0.3.4 pins an agent to any wall that it touches while sliding is off.

That release still calls itself 0.3.3, so the fault has to be found by trying it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import magnum as mn

Step = Callable[[Any, Any], Any]

PROBE_FLOOR_OBJ = "v -2 0 -2\nv -2 0 2\nv 2 0 2\nv 2 0 -2\nv 0 2 9\nf 1 2 3\nf 1 3 4\nf 1 5 5\n"
"""This is an empty square whose edges act as walls. Its stray vertex gives headroom."""


def pins_agent_to_walls(step: Step, centre: Any) -> bool:
    """Walk from the centre of the probe floor into its edge, and try to walk back."""
    for degrees in range(5, 360, 10):
        heading = mn.Vector3(math.cos(math.radians(degrees)), 0, math.sin(math.radians(degrees)))
        position = mn.Vector3(centre)
        for _ in range(16):
            position = mn.Vector3(step(position, position + heading * 0.25))
        if (mn.Vector3(step(position, position - heading * 0.25)) - position).length() < 0.01:
            return True
    return False


def longest_straight_step(sliding_step: Step, start: Any, end: Any) -> Any:
    """Step without sliding, by the longest part of the step that sliding leaves unchanged."""

    def reached(share: float) -> Any:
        target = start + (end - start) * share
        result = mn.Vector3(sliding_step(start, target))
        gap = math.hypot(result.x - target.x, result.z - target.z)
        return result if gap < 1e-6 else None

    best = reached(1.0)
    if best is not None:
        return best
    best = start
    free = 0.0
    blocked = 1.0
    for _ in range(16):
        middle = (free + blocked) / 2
        result = reached(middle)
        if result is None:
            blocked = middle
        else:
            best = result
            free = middle
    return best
