"""The action space of a protocol whose agent sets its speeds."""

from onav.spec.action_space import Mover
from onav.spec.motions import Velocity
from onav.spec.pose import Pose
from onav.support import limits
from onav.support.settings import NonNegative, PositiveFloat, Settings

Range = tuple[float, float]


class VelocityControl(Settings, frozen=True):
    """habitat-lab's `velocity_control`, in the units of `Velocity`. A step moves, then turns."""

    time_step: PositiveFloat
    linear_range: Range
    angular_range: Range
    pitch_range: Range = (0.0, 0.0)
    tilt_range: Range = (0.0, 0.0)
    """The cameras' tilt stays within so many radians."""
    stop_below: tuple[NonNegative, NonNegative] = (0.0, 0.0)
    """A linear and an angular speed that are both below these are a STOP."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("linear_range", "angular_range", "pitch_range", "tilt_range"):
            low, high = getattr(self, name)
            if not low <= 0 <= high:
                raise ValueError(f"{name} must run from at most 0 to at least 0")
        linear = self.linear_range[1]
        right, left = self.angular_range
        limits.BODY_LENGTH.check(linear * self.time_step, "The longest move of a time_step")
        if not (linear > self.stop_below[0] and min(-right, left) > self.stop_below[1]):
            raise ValueError("the ranges must allow moving ahead and turning both ways")

    def clipped(self, action: Velocity) -> Velocity:
        return action._replace(
            linear=_within(self.linear_range, action.linear),
            angular=_within(self.angular_range, action.angular),
            pitch=_within(self.pitch_range, action.pitch),
        )

    def execute(self, action: Velocity, pose: Pose, mover: Mover) -> tuple[Pose, bool]:
        if self._is_too_slow(action):
            return pose, False
        action = self.clipped(action)
        tilt = _within(self.tilt_range, pose.tilt + action.pitch * self.time_step)
        return mover.drive(pose._replace(tilt=tilt), action.linear, action.angular, self.time_step)

    def is_stop(self, action: Velocity) -> bool:
        return action.stop or self._is_too_slow(action)

    def _is_too_slow(self, action: Velocity) -> bool:
        linear, angular = self.stop_below
        action = self.clipped(action)
        return abs(action.linear) < linear and abs(action.angular) < angular


def _within(bounds: Range, value: float) -> float:
    low, high = bounds
    return float(min(max(value, low), high))
