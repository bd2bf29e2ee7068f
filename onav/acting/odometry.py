"""Telling a blocked robot from odometry that does not work."""

import numpy as np

from onav.spec.actions import BODY_ACTIONS, Action
from onav.support.errors import log

_OTHER_ACTIONS = [action for action in Action if action not in BODY_ACTIONS]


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
