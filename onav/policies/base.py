"""All that training, acting and export know of a policy."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from numpy.typing import ArrayLike
from torch import Tensor, nn

from onav.data.batch import Batch, Steps
from onav.policies.accuracy import Accuracy, StepMetric
from onav.policies.inputs.backbones import Backbones
from onav.policies.inputs.module import PolicySpec
from onav.spec.streams import POSE_STREAMS, Arrays
from onav.support.components import Component, options_of_method
from onav.support.errors import OnavError

Memory = tuple[Tensor, ...]
"""What a policy carries between steps. Each tensor has a row for each episode first."""


class Losses(NamedTuple):
    """What `compute_loss` returns. onav weights each step's values, and averages them.

    Args:
        values: The loss at each step, as [B, T] or as [N] for the real steps alone. For several
            losses, give a dictionary with the keys in `loss_names`. Their sum is minimised.
        memory: The memory after the last step. Only rows that are T steps long need to be right.
        guesses: The number of the action that would be chosen at each step, shaped like the
            values. With them, onav logs the accuracy.
        output: What a `Policy` hands to its auxiliary losses.
    """

    values: Tensor | Mapping[str, Tensor]
    memory: Memory = ()
    guesses: Tensor | None = None
    output: Any = None


class Proposal(NamedTuple):
    """What `choose_actions` returns: one of `logits`, `actions`, `waypoints` and `velocities`.

    A proposal for K steps is followed to its end, unless `mask_blocked` finds an action blocked or
    an expert takes over. The policy still sees each of those steps, unless it has `look_strides`.

    Args:
        logits: [B, 6], or [B, K, 6] for K steps. onav takes the likeliest action or samples one,
            and avoids those that are blocked or that the task lacks.
        actions: [B], or [B, K] for K steps. They are taken as they are. A class that gives
            anything but logits sets `proposes_actions`.
        memory: The memory after this step.
        waypoints: [B, K, 3], as the `path` of `onav.Waypoints`.
        velocities: [B, 3], as `linear`, `angular` and `seconds` of `onav.Velocity`.
        stop: bool [B], beside waypoints or velocities.
    """

    logits: Tensor | None = None
    actions: Tensor | None = None
    memory: Memory = ()
    waypoints: Tensor | None = None
    velocities: Tensor | None = None
    stop: Tensor | None = None


class BasePolicy(nn.Module):
    """A policy with its own loss and its own way to act.

    A subclass lists in `reads` the streams that it needs, and defines `compute_loss` and
    `choose_actions`. Its options are keyword-only arguments. It may also set these attributes:

    `learns_from` names the streams that its targets are made from. `loss_names` names its losses,
    of which the first is `action`. `recurrent` is false if a step reads earlier steps other than
    through the memory, so that a pass cannot be cut in time. `goal_weights` names the weights that
    have a row for each goal, so that further goals can be added. `proposes_actions` is true if its
    proposals hold no logits.

    With a `noise_shape`, each step gets standard normal numbers of that shape: as the target
    `noise`, and in acting as the stream `acting.noise`. They do not depend on ranks or lanes.
    Each demonstration draws one of the `look_strides`, and the policy is shown a step after about
    so many. If any is above 1, it is not shown the steps within its proposals when it acts.

    Args:
        spec: What the policy takes from its data.
    """

    reads: tuple[str, ...] = ()
    learns_from: tuple[str, ...] = ("labels",)
    loss_names: tuple[str, ...] = ("action",)
    recurrent: ClassVar[bool] = True
    goal_weights: tuple[str, ...] = ()
    proposes_actions = False
    noise_shape: tuple[int, ...] | None = None
    look_strides: tuple[int, ...] = (1,)

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        self.step_metric: StepMetric = Accuracy()

    def compute_loss(self, batch: Batch, memory: Memory) -> Losses:
        """Return the loss at each step. No step's may depend on the inputs of a later step.

        Args:
            batch: Its `steps` are the inputs, and its `targets` are [B, T, ...] each.
            memory: The memory before the first step. It is empty if the policy is not `recurrent`.
        """
        raise NotImplementedError

    def choose_actions(self, steps: Steps, memory: Memory) -> Proposal:
        """Return what each of B episodes should do next.

        Keyword-only arguments that a subclass adds are acting options. `agent_options` sets them.

        Args:
            steps: The newest step of each episode, so T is 1.
            memory: The memory before that step.
        """
        raise NotImplementedError

    def action_logits(self, steps: Steps, memory: Memory) -> Proposal:
        """Return the logits [N, 6] that `choose_actions` gives at each real step, and the memory.

        Only `onav reinforce` asks for them, to learn from advantages. They must have gradients.

        Args:
            steps: B episodes of up to T steps.
            memory: The memory before the first step. It is empty if the policy is not `recurrent`.
        """
        raise NotImplementedError

    def initial_memory(self, rows: int) -> Memory:
        """Return the memory at the start of an episode: tensors that each have their rows first.

        Their shapes never change. When acting, a policy may write into them in place.

        Args:
            rows: The number of episodes.
        """
        return ()

    def make_targets(self, arrays: Arrays) -> Mapping[str, ArrayLike]:
        """Return a demonstration's targets, [T, ...] each. By default they are `arrays` itself.

        Args:
            arrays: The streams in `learns_from`, after augmentation and before windows are cut.
                `labels` is what should be done at each step, and `actions` is what was done.
                `labels.pose` is x, y and heading as in `onav.Waypoints`, without any noise.
        """
        return arrays

    def measure_targets(self, demonstrations: Iterable[Arrays]) -> None:
        """Keep statistics of the data in buffers. A run calls this once, unless it has `--init`.

        Args:
            demonstrations: The targets of up to 256 demonstrations, which are read as it iterates.
        """

    def load_pretrained(self) -> None:
        """Fetch pretrained weights. A run calls this once, at its first start."""

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """Return the groups that `optimizer.learning_rates` can name.

        By default, each submodule is a group under its attribute's name.
        """
        return {name: module.parameters() for name, module in self.named_children()}

    def separable_layers(self) -> Sequence[nn.Module]:
        """Return the large submodules at which training may cut it. By default there are none.

        `--strategy fsdp` gathers the weights of one at a time, and a demonstration that is longer
        than `step_budget` has them computed again for the gradient. Each must be called equally
        often for any batch, and its weights must be used in every such call and nowhere else.
        """
        return ()

    def check_texts(self, texts: Collection[str]) -> None:
        """Raise an OnavError if it cannot read one of these, before training or evaluation begins.

        Args:
            texts: The texts of all goals that it will meet, if it reads a stream of text.
        """

    @property
    def reads_pose(self) -> bool:
        """Return True if it needs GPS and compass. If not, they may be missing, and are NaN."""
        return any(name in self.reads for name in (*POSE_STREAMS, "trail"))

    def compile_for_training(self) -> None:
        """Apply torch.compile to whatever gains from it."""
        raise OnavError(f"{type(self).__name__} has nothing to compile. Set compile to false.")

    @classmethod
    def streams_named(cls, options: Component) -> set[str] | None:
        """Return the streams that it will read, or None if only a built policy can tell.

        Args:
            options: Its options, with their defaults.
        """
        return set(cls.reads) or None

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        """Return its options as a run stores them, so that they mean the same for ever.

        Args:
            options: The recipe's options, with their defaults.
            earlier: The options of the policy that is being continued, or else {}.
        """
        return options

    def acting_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of `choose_actions`, checked and with their defaults.

        Args:
            given: The options that the user set.
        """
        return options_of_method(self, "choose_actions", given)

    @property
    def backbones(self) -> Backbones | None:
        """Return the encoders that `backbone.mode` runs inside it, before it sees its steps."""
        return next((each for each in self.modules() if isinstance(each, Backbones)), None)

    def attach_backbones(self, backbones: Backbones) -> None:
        """Make encoders a part of its weights. onav calls this once the policy is built.

        Args:
            backbones: The encoders.
        """
        self.add_module("encoders_inside", backbones)


def is_memory(memory: object) -> bool:
    return isinstance(memory, tuple | list) and all(isinstance(part, Tensor) for part in memory)


def fresh_memory(policy: BasePolicy, rows: int) -> Memory:
    """Return a policy's `initial_memory`, after checking its form."""
    memory = policy.initial_memory(rows)
    if not is_memory(memory) or any(part.shape[:1] != (rows,) for part in memory):
        raise OnavError(
            f"{type(policy).__name__}.initial_memory must return a tuple of tensors, each with a "
            "row for each episode first. The tuple may be empty."
        )
    return tuple(memory)
