"""The commands that lead to a waypoint: the protocol's discrete actions, or its velocities."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

import numpy as np

from onav.spec.actions import Action
from onav.spec.motions import Velocity, Waypoints, first_target, seen_from
from onav.spec.pose import tilt_change
from onav.spec.protocol import Protocol
from onav.spec.velocity_control import VelocityControl
from onav.support.errors import OnavError

Commands = Iterator[int | Velocity]
"""There is at least one. Each is worked out from the pose that the last one led to."""

_NEAR_METRES = 0.01
_NEAR_RADIANS = 0.025
"""A waypoint is reached within these, as by the 2023 challenge's own controller."""
_DECIMALS = 4
"""Velocities are rounded, since an evaluation stores each."""


def commands_for(
    wanted: int | Waypoints | Velocity, pose: np.ndarray, protocol: Protocol
) -> Commands:
    """Return the commands for one decision. The caller keeps `pose` up to date, in place."""
    control = protocol.velocity_control
    step = protocol.forward_step
    turn = math.radians(protocol.turn_degrees)
    if isinstance(wanted, Velocity):
        return _held(wanted, protocol.required_velocity_control())
    if isinstance(wanted, Waypoints):
        if wanted.stop:
            return commands_for(Action.STOP, pose, protocol)
        return _towards(first_target(wanted.path, step, turn), pose, protocol)

    if control is None:
        return iter([wanted])
    if wanted == Action.STOP:
        return iter([Velocity(0.0, 0.0, stop=True)])
    targets: dict[int, tuple[float, float, float]] = {
        Action.MOVE_FORWARD: (step, 0, 0),
        Action.TURN_LEFT: (0, 0, turn),
        Action.TURN_RIGHT: (0, 0, -turn),
    }
    if wanted in targets:
        return _towards(np.array(targets[wanted]), pose, protocol)
    return _tilting(tilt_change(wanted, protocol.tilt_degrees), control)


def _held(velocity: Velocity, control: VelocityControl) -> Commands:
    seconds = velocity.seconds or control.time_step
    steps = max(1, round(seconds / control.time_step))
    for _ in range(steps - 1):
        yield velocity._replace(stop=False, seconds=None)
    yield velocity._replace(seconds=None)


def _tilting(radians: float, control: VelocityControl) -> Commands:
    fastest = control.pitch_range[1] * control.time_step
    if not (radians and fastest):
        raise OnavError(
            "The agent looked up or down, or did what no velocity does. For looking, give the "
            "protocol's velocity_control a pitch_range."
        )
    steps = math.ceil(abs(radians) / fastest)
    return repeat(Velocity(0.0, 0.0, radians / steps / control.time_step), steps)


def _towards(target: np.ndarray, pose: np.ndarray, protocol: Protocol) -> Commands:
    """Steer until the target is reached, or until a move is cut to less than half."""
    control = protocol.velocity_control
    steer: Callable[[np.ndarray], int | Velocity | None] = partial(_action_towards, protocol)
    if control:
        steer = partial(_velocity_towards, protocol, control)
    origin = pose.copy()
    command = steer(target)
    if command is None:  # The protocol cannot make so small a move without stopping.
        command = Velocity(control.linear_range[1], 0.0) if control else Action.MOVE_FORWARD
    while command is not None:
        before = pose[:2].copy()
        yield command
        if math.dist(before, pose[:2]) < _metres_of(command, protocol) / 2:
            return
        command = steer(seen_from(seen_from(origin, pose), target))


def _metres_of(command: int | Velocity, protocol: Protocol) -> float:
    if isinstance(command, Velocity):
        assert protocol.velocity_control
        return command.linear * protocol.velocity_control.time_step
    return protocol.forward_step if command == Action.MOVE_FORWARD else 0.0


def _action_towards(protocol: Protocol, target: np.ndarray) -> int | None:
    """Face the target, go there, and then turn to its heading."""
    x, y, heading = target
    # Of two headings that are equally good, the one that it has must win in spite of rounding.
    half_turn = math.radians(protocol.turn_degrees) / 2 + 1e-6
    if math.hypot(x, y) >= protocol.forward_step / 2:
        bearing = math.atan2(y, x)
        if abs(bearing) > half_turn:
            return _turn_by(bearing)
        # A step that ends no nearer could only begin a circle around the target.
        return Action.MOVE_FORWARD if x > protocol.forward_step / 2 else None
    return _turn_by(heading) if abs(heading) > half_turn else None


def _turn_by(angle: float) -> Action:
    return Action.TURN_LEFT if angle > 0 else Action.TURN_RIGHT


def _velocity_towards(
    protocol: Protocol, control: VelocityControl, target: np.ndarray
) -> Velocity | None:
    """Face the target, drive there, and turn to its heading on the last half of a step."""
    x, y, angle = target
    metres = max(x, 0)
    if math.hypot(x, y) >= protocol.forward_step / 2:
        bearing = math.atan2(y, x)
        if abs(bearing) > math.radians(protocol.turn_degrees) / 2:
            metres = 0
            angle = bearing
        elif metres > control.linear_range[1] * control.time_step:
            angle = bearing
    if metres < _NEAR_METRES and abs(angle) < _NEAR_RADIANS:
        return None
    linear, angular, *_ = control.clipped(
        Velocity(metres / control.time_step, angle / control.time_step)
    )
    velocity = Velocity(round(linear, _DECIMALS), round(angular, _DECIMALS))
    return None if control.is_stop(velocity) else velocity
