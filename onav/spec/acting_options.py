"""What can be chosen about how a trained policy acts. Evaluations and recordings store it."""

import math
from typing import Any

import msgspec

from onav.spec.sensors import EXACT_ODOMETRY
from onav.support.errors import OnavError
from onav.support.sharing import shareable_options


class ActingOptions(msgspec.Struct, frozen=True):
    """What can be chosen about how a trained policy acts."""

    always_stored = ("sample", "mask_blocked", "odometry_tolerance", "temperature")

    sample: bool = False
    mask_blocked: bool = False
    odometry_tolerance: float = EXACT_ODOMETRY
    temperature: float = 1.0
    compress_frames: bool = True
    """If True, frames pass through the lossy codec of the training data, if it had one."""
    agent_options: dict[str, Any] = {}
    """These are the options of the policy's own `choose_actions`, with their defaults."""

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise OnavError("The temperature must be above 0. For greedy actions, do not sample.")
        if self.temperature != 1 and not self.sample:
            raise OnavError("A temperature applies to sampled actions only: add --sample.")
        if not self.odometry_tolerance >= 0:
            raise OnavError("The odometry tolerance cannot be negative.")

    def shared(self) -> "ActingOptions":
        """Return them as they are stored, with nothing private among the policy's own."""
        return msgspec.structs.replace(self, agent_options=shareable_options(self.agent_options))
