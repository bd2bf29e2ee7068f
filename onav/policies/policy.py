"""The policy that makes one token of each step, remembers the tokens, and acts through a head."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from onav.data.batch import Batch, Steps
from onav.policies.base import Losses, Memory, Proposal
from onav.policies.heads.head import Head, classifier
from onav.policies.inputs.backbones import Backbones
from onav.policies.inputs.frames import Channels
from onav.policies.inputs.goals import GoalInput
from onav.policies.inputs.module import PolicySpec, Shared
from onav.policies.inputs.tokens import (
    USUAL_INPUTS,
    Input,
    Join,
    StepEmbedding,
    Tokens,
    streams_among,
)
from onav.policies.with_head import PolicyWithHead
from onav.support import limits
from onav.support.components import Component, build, options_of_method
from onav.support.errors import OnavError
from onav.support.settings import Fraction, PositiveInt

WITHOUT_POSE = (
    "Take gps, compass and trail out of policy.inputs, and for RIM set policy.pose_in_attention "
    "to false."
)


class Recall(NamedTuple):
    """What `Policy.recall` returns.

    Args:
        features: [B, T, D], from which the action is chosen.
        memory: The memory after the last step. Only the rows that are T steps long need to be
            there, or right.
        cells: [B, T, K, D], a spatial memory for the map loss.
        answers: [B, T, D], replies to `steps.queries` for the view loss.
    """

    features: Tensor
    memory: Memory
    cells: Tensor | None = None
    answers: Tensor | None = None


class Output(NamedTuple):
    """What one pass of a `Policy` computed."""

    logits: Tensor
    """The head's predictions, [B, T, ...]. Those of the usual head are logits, [B, T, 6]."""
    recall: Recall
    parts: Shared
    """The parts of the tokens, and what their modules offer. Each is [N, ...]."""


class Policy(PolicyWithHead):
    """Turns each step into a token, and features into actions. Subclasses do the remembering.

    A subclass defines `initial_memory` and `recall`. Options are keyword-only arguments, and it
    hands those that it does not know on as **options.

    Args:
        spec: What the policy takes from its data.
        width: The width of a token, and of the features.
        inputs: Names of streams, each read by the module for its kind, or input modules as
            `{class_path, streams, ...options}`. In training, `goal` brings in the data's points,
            goal images and text too.
        join: How the parts become a token: `project`, `concat` or `sum`.
        rgb_width: The width of the part that a camera's rgb gives.
        depth_width: The width of the part that a camera's depth, or a sensor's image, gives.
        frame_channels: The channels of the CNN on stored frames.
        step_embedding: How the step's number is added: `sinusoidal`, `learned` or `none`.
        zero_pose: Whether GPS and compass are replaced by zeros.
        action_head: `linear`, `mlp`, or a `Head` as `{class_path, ...options}`.
        dropout: The dropout rate everywhere in the policy.
    """

    cell_count = 0
    """The number of `cells` that `recall` gives. Without any, the map loss reads the features."""
    answers_queries: ClassVar[bool] = False
    """This is True if `recall` gives `answers`. If not, the view loss reads the features."""
    recalls_pose = False
    """This is True if `recall` reads GPS and compass by itself, apart from the tokens."""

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
        action_head: Literal["linear", "mlp"] | Component = "linear",
        dropout: Fraction = 0.1,
    ) -> None:
        super().__init__(spec)
        limits.LAYER_WIDTH.check(width, "policy.width")
        limits.LAYER_WIDTH.check(rgb_width, "policy.rgb_width")
        limits.LAYER_WIDTH.check(depth_width, "policy.depth_width")
        limits.LAYER_WIDTH.check(max(frame_channels), "A layer of policy.frame_channels")
        self.width = width
        self.dropout = dropout
        self._zero_pose = zero_pose

        visual_widths = {"rgb": rgb_width, "depth": depth_width}
        self.tokens = Tokens(
            spec, width, inputs, join, visual_widths, frame_channels, step_embedding, dropout
        )
        self.reads = self.tokens.reads
        if zero_pose and "trail" in self.reads:
            raise OnavError("The trail is made from the pose, so policy.zero_pose rules it out.")
        self.goal_weights = tuple(
            f"tokens.parts.{name}.{part.table_name}"
            for name, part in self.tokens.inputs.items()
            if isinstance(part, GoalInput)
        )

        if isinstance(action_head, str):
            self._set_head(classifier(spec, width, dropout, has_hidden_layer=action_head == "mlp"))
        else:
            self._set_head(build(action_head, Head, spec, width))

    def initial_memory(self, rows: int) -> Memory:
        raise OnavError(f"{type(self).__name__} must define initial_memory. It may return ().")

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        """Read the tokens in order. No step's features may depend on a later step.

        Args:
            tokens: [B, T, D].
            steps: What the tokens were made from, with the rows' `lengths`.
            memory: The memory before the first token.
        """
        raise OnavError(f"{type(self).__name__} must define recall.")

    def forward(self, steps: Steps, memory: Memory | None = None) -> Output:
        """Return the head's `logits` [B, T, 6], which are 0 at padding, and what `recall` gave.

        Args:
            steps: B episodes of up to T steps.
            memory: The memory before them. Without it, the steps begin their episodes.
        """
        if memory is None and self.recurrent:
            memory = self.initial_memory(len(steps.lengths))
        if self.backbones:
            steps = self.backbones(steps)
        if self._zero_pose:
            gps = torch.zeros_like(steps.gps)
            steps = replace(steps, gps=gps, compass=torch.zeros_like(steps.compass))
        tokens, parts = self.tokens(steps)
        recall = self.recall(steps.unpack(tokens), steps, memory or ())
        if not isinstance(recall, Recall) or recall.features.ndim != 3:
            raise OnavError(
                f"{type(self).__name__}.recall must return Recall(features, memory), with features "
                "for every step: [B, T, D]."
            )
        predictions = self._predictions_of_head(steps.pack(recall.features))
        return Output(steps.unpack(predictions), recall, parts)

    def compute_loss(self, batch: Batch, memory: Memory) -> Losses:
        output = self(batch.steps, memory)
        losses = self._losses_of_head(batch.steps.pack(output.logits), batch)
        return losses._replace(memory=output.recall.memory, output=output)

    def choose_actions(self, steps: Steps, memory: Memory, **options: Any) -> Proposal:
        output = self(steps, memory)
        proposal = self._proposal_of_head(output.logits[:, -1], steps, options)
        return proposal._replace(memory=output.recall.memory)

    def action_logits(self, steps: Steps, memory: Memory) -> Proposal:
        output = self(steps, memory)
        options = self.acting_options({})
        proposal = self._proposal_of_head(steps.pack(output.logits), steps, options)
        return proposal._replace(memory=output.recall.memory)

    def acting_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if type(self).choose_actions is not Policy.choose_actions:
            return super().acting_options(given)
        return options_of_method(self.head, "choose_actions", given)

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """The groups are `inputs`, `memory` and `head`."""
        inputs = list(self.tokens.parameters())
        head = list(self.head.parameters())
        named = {*inputs, *head}
        memory = [weight for weight in self.parameters() if weight not in named]
        return {"inputs": inputs, "memory": memory, "head": head}

    @property
    def reads_pose(self) -> bool:
        return not self._zero_pose and (self.recalls_pose or super().reads_pose)

    @classmethod
    def streams_named(cls, options: Component) -> set[str]:
        return streams_among(options.get("inputs", USUAL_INPUTS))

    @property
    def backbones(self) -> Backbones | None:
        return self.tokens.backbones

    def attach_backbones(self, backbones: Backbones) -> None:
        self.tokens.backbones = backbones
