"""What an input module is, and what it and its policy are told about the data."""

import msgspec
from torch import Tensor, nn

from onav.data.batch import Steps
from onav.data.trail import Trail
from onav.spec.streams import LABEL_STREAMS, STEP_STREAMS, Stream, with_kinds
from onav.support.components import Component
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt

Shared = dict[str, Tensor]
"""What input modules offer to each other and to losses within one pass."""


class PolicySpec(msgspec.Struct, frozen=True):
    """What a policy takes from its data, as opposed to its recipe.

    Args:
        streams: The streams of the cameras, the sensors and the transforms.
        goals: The names of the goal categories.
        max_steps: The protocol's step limit.
        goal_vector_size: The length of the goals' vectors, if they have no learned embeddings.
        forward_step: The length of a step in metres.
        encoders: The options of the encoder that made each stream ahead of training.
    """

    streams: dict[str, Stream]
    goals: tuple[str, ...]
    max_steps: int
    goal_vector_size: int | None = None
    forward_step: float = 0.25
    encoders: dict[str, Component] = {}

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "streams", with_kinds(self.streams))

    def stream(self, name: str) -> Stream:
        """Return any stream that can be an input.

        Args:
            name: One of `streams`, or `gps`, `compass`, `goal`, `previous_action` or `trail`.
        """
        known = {**STEP_STREAMS, **Trail.writes, **self.streams}
        if name in LABEL_STREAMS:
            raise OnavError(f"An acting agent has no {name}, so a policy cannot read them.")
        if name not in known:
            raise OnavError(
                f"The dataset has no {name}. Take it out of policy.inputs, or pack with an encoder "
                f"or a sensor for it. It has {', '.join(known)}."
            )
        if name == "goal":
            return msgspec.structs.replace(known[name], classes=len(self.goals))
        return known[name]


class InputModule(nn.Module):
    """Turns some streams into one part of a step's token. Its weights are trained with the policy.

    A subclass defines `forward`, which takes each of its streams at the N real steps, [N, ...] in
    its stored type, and returns [N, width]. Its options are keyword-only arguments, and it hands
    those that it does not know on as **options.

    Args:
        spec: What the policy takes from its data.
        streams: The names of the streams that it reads.
        width: The width of its part. With `join: sum`, the policy's width takes its place.
    """

    def __init__(
        self, spec: PolicySpec, *, streams: tuple[str, ...], width: PositiveInt = 32
    ) -> None:
        super().__init__()
        self.streams = tuple(streams)
        self.width = width
        for name in streams:
            spec.stream(name)  # It refuses a stream that the data lacks.

    def offer(self, steps: Steps, shared: Shared) -> None:
        """Put tensors into `shared`, before any module is read. Most need not define this.

        Args:
            steps: The whole batch.
            shared: Tensors by name, for other modules and for losses to use in this pass.
        """

    def read(self, steps: Steps, shared: Shared) -> Tensor:
        """Return its part, [N, width]. By default it calls `forward` with its streams.

        Args:
            steps: The whole batch.
            shared: What the modules have offered.
        """
        part: Tensor = self(*map(steps.packed, self.streams))
        return part
