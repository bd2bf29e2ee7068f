"""Telling a blocked robot from odometry that does not work."""

import numpy as np

from onav.spec.actions import BODY_ACTIONS, Action
from onav.support.errors import log

_OTHER_ACTIONS = [action for action in Action if action not in BODY_ACTIONS]


class OdometryCheck:
    """It notices a pose that never changes, so that the mask never forces a robot to stop."""

    def __init__(self) -> None:
        self._has_changed = False
        self._is_frozen = False

    def confirms(self, seems_blocked: bool, action: int, logits: np.ndarray) -> bool:
        """Return True if the last `action` counts as blocked. It may mask more of `logits` [6]."""
        if not seems_blocked:
            self._has_changed = True
            self._is_frozen = False
        elif np.isinf(logits[list(BODY_ACTIONS)]).all():
            self._is_frozen = True
            log.warning(
                "gps and compass stayed the same through a move and both turns, so blocked actions "
                "are not masked until they change. Without odometry, leave both out."
            )
        elif not self._has_changed or action != Action.MOVE_FORWARD:
            logits[_OTHER_ACTIONS] = -np.inf  # Force another motion, to see if the pose changes.
        return seems_blocked and not self._is_frozen
