"""What a policy takes from its data, as opposed to its recipe."""

import msgspec

from onav.spec.sensors import Sensor
from onav.spec.streams import Stream


class PolicySpec(msgspec.Struct, frozen=True):
    streams: dict[Sensor, Stream]
    goals: tuple[str, ...]
    max_steps: int
    goal_vector_size: int | None = None
    """Set when goals are given vectors and not learned embeddings."""
    forward_step: float = 0.25
