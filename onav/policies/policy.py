"""The policy interface. One module serves whole demonstrations and single steps."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from onav.data.batch import Steps
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import USUAL_INPUTS, Input, Join, Sight, StepEmbedding, Tokens
from onav.policies.kernels.dropout import Dropout
from onav.spec.actions import Action
from onav.support.errors import OnavError
from onav.support.settings import Fraction, PositiveInt

Channels = Annotated[tuple[PositiveInt, ...], msgspec.Meta(min_length=1)]
Memory = tuple[Tensor, ...]
"""What a policy carries between steps. Each tensor has a row for each episode first."""

WITHOUT_POSE = (
    "Take gps, compass and trail out of policy.inputs, and for RIM set policy.pose_in_attention "
    "to false."
)


class Recall(NamedTuple):
    features: Tensor  # [B, T, D]: what the action is chosen from
    memory: Memory
    """After the last step. Only the rows that are T steps long need to be there, or right."""
    cells: Tensor | None = None  # [B, T, K, D]: a spatial memory, for the map task
    answers: Tensor | None = None  # [B, T, D]: replies to steps.queries, for the view task


class Output(NamedTuple):
    logits: Tensor  # [B, T, 6]
    recall: Recall
    sight: Sight


class Policy(nn.Module):
    """Turns each step into a token, and features into actions. Subclasses do the remembering.

    Options are keyword-only arguments. A subclass hands those it does not know on as **options.
    """

    recurrent: ClassVar[bool] = True
    """Whether memory is all that passes between steps, so a long pass can be cut into chunks."""
    cell_count = 0
    answers_queries: ClassVar[bool] = False
    """What `recall` adds for the auxiliary tasks. Without them, those work from the features."""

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
        if zero_pose and "trail" in inputs:
            raise OnavError("The trail is made from the pose, so policy.zero_pose rules it out.")
        self.spec, self.width, self.dropout, self._zero_pose = spec, width, dropout, zero_pose
        visual_widths = {"rgb": rgb_width, "depth": depth_width}
        self.tokens = Tokens(
            spec, width, inputs, join, visual_widths, frame_channels, step_embedding, dropout
        )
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
        return any(name in self.tokens.parts for name in ("gps", "compass", "trail"))

    def initial_memory(self, rows: int) -> Memory:
        raise NotImplementedError

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        """Read `tokens` [B, T, D] in order. No step's features may depend on a later step."""
        raise NotImplementedError

    def compile_for_training(self) -> None:
        """Apply torch.compile to whatever gains from it."""
        raise OnavError(f"{type(self).__name__} has nothing to compile. Set compile to false.")

    def forward(self, steps: Steps, memory: Memory | None = None) -> Output:
        """Without `memory`, the steps begin their episodes. Logits at padding are 0."""
        if memory is None:
            memory = self.initial_memory(len(steps.lengths)) if self.recurrent else ()
        if self._zero_pose:
            steps = replace(
                steps, gps=torch.zeros_like(steps.gps), compass=torch.zeros_like(steps.compass)
            )
        tokens, sight = self.tokens(steps)
        recall = self.recall(steps.unpack(tokens), steps, memory)
        return Output(steps.unpack(self.head(steps.pack(recall.features))), recall, sight)
