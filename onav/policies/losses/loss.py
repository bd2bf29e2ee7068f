"""What an auxiliary loss is."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from onav.data.batch import Batch, Steps
from onav.policies.policy import Output, Policy
from onav.spec.data_spec import DataSpec
from onav.spec.sensors import State
from onav.spec.streams import Arrays, Stream


class Loss(nn.Module):
    """An auxiliary loss of a `Policy`: its target, which packing stores, its head, and its value.

    A subclass sets `stream`, lists in `needs` the frames that its target is made from, and defines
    `target`, `build` and `forward`. To allow mirroring, one whose target is no image also defines
    `mirrored(values)`, for [T, ...]. Its options are keyword-only arguments. Its head serves
    training only, and is not part of the policy.

    Args:
        spec: The dataset's streams, protocol and categories.
    """

    stream: Stream
    needs: tuple[str, ...] = ()
    needs_pose: ClassVar[bool] = False
    """This is True if a demonstration without poses is of no use to it."""
    key: str
    """The name of its target in a batch and in a dataset."""
    source: str | None = None
    """One of the dataset's streams that is its target, so that packing has none to store."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.spec = spec

    def target(self, state: State) -> ArrayLike:
        """Return one step of its target. Packing calls this.

        Args:
            state: What is known before this step.
        """
        raise NotImplementedError

    def build(self, policy: Policy) -> None:
        """Make its head. Training calls this.

        Args:
            policy: The policy, with its `width` and `dropout`. Do not keep it as an attribute.
        """

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        """Return its value at each of N steps, [N]. onav averages it within each demonstration.

        Args:
            features: [N, width], from which the policy chooses its action.
            target: [N, ...], in the stream's type.
        """
        raise NotImplementedError

    def targets_of(self, states: Sequence[State]) -> ArrayLike:
        """Return several steps of its target. Override this only for speed.

        Args:
            states: Consecutive steps of one demonstration.
        """
        return np.array([self.target(state) for state in states])

    def stored_target(self, stored: Arrays, categories: Sequence[str], goal: str) -> np.ndarray:
        """Return a demonstration's target, [T, ...]. By default it is as packing stored it.

        Args:
            stored: The demonstration's arrays.
            categories: The goal categories of its dataset.
            goal: The name of its goal.
        """
        return stored[self.source or self.key]

    def draw_for_window(self, window: Arrays, random: np.random.Generator) -> Arrays:
        """Return further targets that are drawn at random, [T, ...] each. By default it has none.

        Args:
            window: The inputs and targets of one window of a demonstration.
            random: It follows from the seed, the epoch and the window.
        """
        return {}

    @property
    def may_draw_from_frames(self) -> bool:
        """Return True if `draw_for_window` may read frames, which the host must then prepare."""
        return type(self).draw_for_window is not Loss.draw_for_window

    def prepare_steps(self, batch: Batch) -> Steps:
        """Return the steps with anything that the policy must be asked. By default that is nothing.

        Args:
            batch: The steps and their targets.
        """
        return batch.steps

    def forward_arguments(self, output: Output, batch: Batch, whole: Batch) -> tuple[Tensor, ...]:
        """Return what `forward` is called with. By default that is the features and the target.

        Args:
            output: What the policy computed: its `logits`, its `recall` and its tokens' `parts`.
            batch: The steps and their targets.
            whole: The windows of which `batch` is a span of time.
        """
        return batch.steps.pack(output.recall.features), batch.packed_targets[self.key]
