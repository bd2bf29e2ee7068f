"""The policy interface. One module serves whole demonstrations and single steps."""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from onav.data.batch import Steps
from onav.policies.inputs.frames import Channels
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.policies.inputs.tokens import USUAL_INPUTS, Input, Join, StepEmbedding, Tokens
from onav.policies.kernels.dropout import Dropout
from onav.spec.actions import Action
from onav.spec.streams import GOAL_STREAMS, GOAL_TEXT
from onav.support import limits
from onav.support.components import Component, with_defaults
from onav.support.errors import OnavError
from onav.support.settings import Fraction, PositiveInt

Memory = tuple[Tensor, ...]
"""What a policy carries between steps. Each tensor has a row for each episode first."""

WITHOUT_POSE = (
    "Take gps, compass and trail out of policy.inputs, and for RIM set policy.pose_in_attention "
    "to false."
)


class Recall(NamedTuple):
    """What `Policy.recall` returns.

    Args:
        features: [B, T, D], from which the action is chosen.
        memory: After the last step. Only the rows that are T steps long need to be there, or right.
        cells: [B, T, K, D], a spatial memory for the map loss.
        answers: [B, T, D], replies to `steps.queries` for the view loss.
    """

    features: Tensor
    memory: Memory
    cells: Tensor | None = None
    answers: Tensor | None = None


class Output(NamedTuple):
    logits: Tensor  # [B, T, 6]
    recall: Recall
    parts: Shared  # [N, ...] each: the parts of the tokens, and what their modules offer


class Policy(nn.Module):
    """Turns each step into a token, and features into actions. Subclasses do the remembering.

    Options are keyword-only arguments. A subclass hands those it does not know on as **options.

    Args:
        spec: What the policy takes from its data.
        width: Of a token, and of the features.
        inputs: Names of streams, each read by the module for its kind, or input modules as
            `{class_path, streams, ...options}`. In training, `goal` brings in the data's points,
            goal images and text too.
        join: How the parts become a token: `project`, `concat` or `sum`.
        rgb_width: Of the part that a camera's rgb gives.
        depth_width: Of the part that a camera's depth, or a sensor's image, gives.
        frame_channels: Of the CNN on stored frames.
        step_embedding: How the step's number is added: `sinusoidal`, `learned` or `none`.
        zero_pose: Whether GPS and compass are replaced by zeros.
        action_head: `linear` or `mlp`.
        dropout: Everywhere in the policy.
    """

    recurrent: ClassVar[bool] = True
    """Whether memory is all that passes between steps, so a long pass can be cut into chunks."""
    cell_count = 0
    answers_queries: ClassVar[bool] = False
    """What `recall` adds for the auxiliary losses. Without them, those work from the features."""

    def __init__(
        self,
        spec: PolicySpec,
        *,
        width: PositiveInt = 512,
        inputs: tuple[Input, ...] = USUAL_INPUTS,
        join: Join = "project",
        rgb_width: PositiveInt = 256,
        depth_width: PositiveInt = 128,
        frame_channels: Channels = (32, 64),
        step_embedding: StepEmbedding = "sinusoidal",
        zero_pose: bool = False,
        action_head: Literal["linear", "mlp"] = "linear",
        dropout: Fraction = 0.1,
    ) -> None:
        super().__init__()
        self.spec, self.width, self.dropout, self._zero_pose = spec, width, dropout, zero_pose
        limits.LAYER_WIDTH.check(width, "policy.width")
        limits.LAYER_WIDTH.check(rgb_width, "policy.rgb_width")
        limits.LAYER_WIDTH.check(depth_width, "policy.depth_width")
        limits.LAYER_WIDTH.check(max(frame_channels), "A layer of policy.frame_channels")
        visual_widths = {"rgb": rgb_width, "depth": depth_width}
        self.tokens = Tokens(
            spec, width, inputs, join, visual_widths, frame_channels, step_embedding, dropout
        )
        if zero_pose and "trail" in self.tokens.reads:
            raise OnavError("The trail is made from the pose, so policy.zero_pose rules it out.")
        hidden = (nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width, eps=1e-12))
        self.head = nn.Sequential(
            *(hidden if action_head == "mlp" else ()),
            Dropout(dropout),
            nn.Linear(width, len(Action)),
        )

    @property
    def reads_pose(self) -> bool:
        """Whether it needs GPS and compass. If not, they may be missing, and are then NaN."""
        return not self._zero_pose and self._reads_pose()

    def _reads_pose(self) -> bool:
        return any(name in self.tokens.reads for name in ("gps", "compass", "trail"))

    def initial_memory(self, rows: int) -> Memory:
        """The memory at the start of an episode: a tuple of tensors, each with its rows first.

        Args:
            rows: How many episodes.
        """
        raise NotImplementedError

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        """Read the tokens in order. No step's features may depend on a later step.

        Args:
            tokens: [B, T, D].
            steps: What they were made from, with the rows' `lengths`.
            memory: From before the first of them.
        """
        raise NotImplementedError

    def compile_for_training(self) -> None:
        """Apply torch.compile to whatever gains from it."""
        raise OnavError(f"{type(self).__name__} has nothing to compile. Set compile to false.")

    def forward(self, steps: Steps, memory: Memory | None = None) -> Output:
        """The `logits` [B, T, 6], which are 0 at padding, and what `recall` returned.

        Args:
            steps: B episodes of up to T steps.
            memory: Without it, the steps begin their episodes.
        """
        if memory is None:
            memory = self.initial_memory(len(steps.lengths)) if self.recurrent else ()
        steps = self.tokens.with_features(steps)  # So that `recall` sees them too.
        if self._zero_pose:
            steps = replace(
                steps, gps=torch.zeros_like(steps.gps), compass=torch.zeros_like(steps.compass)
            )
        tokens, parts = self.tokens(steps)
        recall = self.recall(steps.unpack(tokens), steps, memory)
        return Output(steps.unpack(self.head(steps.pack(recall.features))), recall, parts)


def reads_text_alone(policy: Policy) -> bool:
    """Whether it knows goals by their text and not by a list of names, so that any will do."""
    return GOAL_TEXT in policy.tokens.reads and "goal" not in policy.tokens.reads


def input_modules(policy: Component) -> list[Component]:
    """Those that a policy's options name by class path."""
    return [each for each in policy.get("inputs", ()) if not isinstance(each, str)]


def streams_named(policy: Component) -> set[str]:
    """Those that a policy's options, spelt out, name as inputs."""
    inputs = policy.get("inputs", USUAL_INPUTS)
    return {
        n for each in inputs for n in ([each] if isinstance(each, str) else each.get("streams", ()))
    }


def with_goal_streams(policy: Component, streams: Collection[str]) -> Component:
    """The input `goal` stands for all that the data has of goals. Text takes the name's place."""
    inputs = list(with_defaults(policy, Policy).get("inputs", ()))
    named = streams_named({"inputs": inputs})
    missing = [name for name in GOAL_STREAMS if name in streams and name not in named]
    if "goal" not in inputs or not missing:
        return policy
    if GOAL_TEXT in missing:
        inputs.remove("goal")
    return policy | {"inputs": inputs + missing}


def spelt_out(policy: Component) -> Component:
    """With every default, also of its input modules, so that no later default can alter it."""
    options = with_defaults(policy, Policy)
    if input_modules(options):
        options["inputs"] = [
            each if isinstance(each, str) else with_defaults(each, InputModule, beside=["name"])
            for each in options["inputs"]
        ]
    return options
