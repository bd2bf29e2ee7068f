"""The commands that lead to a waypoint: the protocol's discrete actions, or its velocities."""

import math
from collections.abc import Iterator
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


class Steering:
    """Steers one episode's body by its GPS and compass, and by nothing else of the scene."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._control = protocol.velocity_control
        self._step = protocol.forward_step
        self._turn = math.radians(protocol.turn_degrees)
        self._pose = np.zeros(3)
        self._is_blocked = False

    def locate(self, gps: tuple[float, float], compass: float) -> None:
        """Note the pose, with the axes of waypoints. Its heading never wraps."""
        heading = self._pose[2] + math.remainder(compass - self._pose[2], math.tau)
        self._pose = np.array([gps[0], -gps[1], heading])

    def commands_for(self, wanted: int | Waypoints | Velocity) -> Commands:
        """Return the commands that carry one decision out."""
        if isinstance(wanted, Velocity):
            return _held(wanted, self._protocol.required_velocity_control())
        if isinstance(wanted, Waypoints):
            if wanted.stop:
                return self.commands_for(Action.STOP)
            return self._towards(self._target_on(wanted.path))

        if self._control is None:
            return iter([wanted])
        if wanted == Action.STOP:
            return iter([Velocity(0.0, 0.0, stop=True)])
        targets: dict[int, tuple[float, float, float]] = {
            Action.MOVE_FORWARD: (self._step, 0, 0),
            Action.TURN_LEFT: (0, 0, self._turn),
            Action.TURN_RIGHT: (0, 0, -self._turn),
        }
        if wanted in targets:
            return self._towards(np.array(targets[wanted]))
        return _tilting(tilt_change(wanted, self._protocol.tilt_degrees), self._control)

    def _target_on(self, path: np.ndarray) -> np.ndarray:
        """After a collision, a path that begins on the spot is not rounded up to another move."""
        x, y, heading = path[0]
        if self._is_blocked and math.hypot(x, y) < self._step / 2 and abs(heading) < self._turn / 2:
            return np.array([0, 0, math.copysign(self._turn, path[-1, 2])])
        return first_target(path, self._step, self._turn)

    def _towards(self, target: np.ndarray) -> Commands:
        """Steer until the target is reached, or until a move is cut to less than half."""
        origin = self._pose
        command = self._steer(target)
        if command is None:  # The protocol cannot make so small a move without stopping.
            command = Action.MOVE_FORWARD
            if self._control:
                command = Velocity(self._control.linear_range[1], 0.0)
        while command is not None:
            before = self._pose
            yield command
            moved = math.dist(before[:2], self._pose[:2])
            self._is_blocked = moved < self._metres_of(command) / 2
            if self._is_blocked:
                return
            command = self._steer(seen_from(seen_from(origin, self._pose), target))

    def _steer(self, target: np.ndarray) -> int | Velocity | None:
        if self._control:
            return _velocity_towards(self._protocol, self._control, target)
        return _action_towards(self._protocol, target)

    def _metres_of(self, command: int | Velocity) -> float:
        if self._control and isinstance(command, Velocity):
            return command.linear * self._control.time_step
        return self._step if command == Action.MOVE_FORWARD else 0.0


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
