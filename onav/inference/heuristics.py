"""How logits become an action: sampling, and the mask on blocked actions."""

import math

import msgspec
import numpy as np

from onav.spec.actions import BODY_ACTIONS, Action
from onav.spec.sensors import EXACT_ODOMETRY
from onav.support.errors import OnavError, log

_OTHER_ACTIONS = [action for action in Action if action not in BODY_ACTIONS]


class Heuristics(msgspec.Struct, frozen=True):
    """What can be chosen about how a trained policy acts."""

    always_stored = ("sample", "mask_blocked", "odometry_tolerance", "temperature")

    sample: bool = False
    mask_blocked: bool = False
    odometry_tolerance: float = EXACT_ODOMETRY
    temperature: float = 1.0
    compress_frames: bool = True
    """Whether frames pass through the lossy codec of the training data, if it had one."""

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise OnavError("The temperature must be above 0. For greedy actions, do not sample.")
        if self.temperature != 1 and not self.sample:
            raise OnavError("A temperature applies to sampled actions only: add --sample.")
        if not self.odometry_tolerance >= 0:
            raise OnavError("The odometry tolerance cannot be negative.")


class OdometryCheck:
    """Tells a blocked robot from odometry that does not work, so that the mask never stops it."""

    def __init__(self) -> None:
        self._has_changed = self._is_frozen = False

    def confirms(self, seems_blocked: bool, action: int, logits: np.ndarray) -> bool:
        """Whether the last `action` counts as blocked. May mask more of `logits` [6] in place."""
        if not seems_blocked:
            self._has_changed, self._is_frozen = True, False
        elif np.isinf(logits[list(BODY_ACTIONS)]).all():
            self._is_frozen = True
            log.warning(
                "gps and compass stayed the same through a move and both turns, so blocked actions "
                "are not masked until they change. Without odometry, leave both out."
            )
        elif not self._has_changed or action != Action.MOVE_FORWARD:
            logits[_OTHER_ACTIONS] = -np.inf  # Force another motion, to see if the pose changes.
        return seems_blocked and not self._is_frozen
