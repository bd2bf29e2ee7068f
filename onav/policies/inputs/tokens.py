"""From one step's inputs to one token."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.data.trail import TRAIL_WIDTH
from onav.policies.inputs.frames import FrameEncoder
from onav.policies.inputs.module import PolicySpec
from onav.spec.actions import Action
from onav.support.errors import OnavError

Input = Literal["depth", "rgb", "gps", "compass", "goal", "previous_action", "trail"]
Join = Literal["concat", "project", "sum"]
StepEmbedding = Literal["sinusoidal", "learned", "none"]

USUAL_INPUTS: tuple[Input, ...] = ("depth", "rgb", "gps", "compass", "goal", "previous_action")
_SMALL_WIDTH, _TRAIL_PART_WIDTH = 32, 64


class Sight(NamedTuple):
    """What was made of the N real steps' frames or features, for the auxiliary tasks."""

    parts: list[Tensor]  # [N, ...] each: the visual parts of the tokens
    segments: Tensor | None  # [N, h, w, G]: logits that each goal is in each place of the frame


def as_direction(compass: Tensor) -> Tensor:
    return torch.stack([compass.cos(), compass.sin()], dim=-1)


def sinusoids(index: Tensor, width: int) -> Tensor:
    """[N] to [N, width], with sin and cos interleaved."""
    exponents = torch.arange(0, width, 2, device=index.device) * (-math.log(10_000) / width)
    angles = index[:, None] * exponents.exp()
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class GoalVectors(nn.Module):
    """Goals as fixed vectors, such as word embeddings, and a learned projection."""

    vectors: Tensor

    def __init__(self, goals: int, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(goals, size))
        self.projection = nn.Linear(size, width)

    def forward(self, goal: Tensor) -> Tensor:
        return self.projection(self.vectors[goal])


class Tokens(nn.Module):
    def __init__(
        self,
        spec: PolicySpec,
        width: int,
        inputs: Sequence[Input],
        join: Join,
        visual_widths: dict[str, int],
        frame_channels: Sequence[int],
        step_embedding: StepEmbedding,
        dropout: float,
    ) -> None:
        super().__init__()
        self._width, self._join, self._step_embedding = width, join, step_embedding
        visual = [name for name in ("depth", "rgb") if name in inputs]
        for name in set(visual) - set(spec.streams):
            raise OnavError(f"The dataset has no {name}. Take it out of policy.inputs.")
        streams = {str(name): stream for name, stream in spec.streams.items()}
        self.stream_names, self.uses_trail = tuple(visual), "trail" in inputs
        self._frame_names = [name for name in visual if streams[name].is_frames]

        # Parts are joined in the order in which they are added here.
        sizes: dict[str, int] = {}
        self.parts = nn.ModuleDict()

        def size_of(name: str, when_concatenated: int = _SMALL_WIDTH) -> int:
            sizes[name] = width if join == "sum" else when_concatenated
            return sizes[name]

        def linear(inputs: int, outputs: int, *activation: nn.Module) -> nn.Sequential:
            norm = [nn.LayerNorm(outputs)] if join == "sum" else []
            return nn.Sequential(nn.Linear(inputs, outputs), *activation, *norm)

        self._goal_count = len(spec.goals)
        self._goal_width = width if join == "sum" else _SMALL_WIDTH
        if self._frame_names:
            self.parts["frames"] = FrameEncoder(
                {name: streams[name] for name in self._frame_names},
                frame_channels,
                self._goal_width,
                size_of("frames", sum(visual_widths[name] for name in self._frame_names)),
            )
        for name in (name for name in visual if name not in self._frame_names):
            size = size_of(name, visual_widths[name])
            self.parts[name] = linear(math.prod(streams[name].shape), size, nn.ReLU())
        self.visual_width = sum(sizes.values())
        for name in (name for name in ("gps", "compass") if name in inputs):
            self.parts[name] = linear(2, size_of(name))
        if "goal" in inputs:
            goals, vector_size = len(spec.goals), spec.goal_vector_size
            self.parts["goal"] = (
                GoalVectors(goals, vector_size, size_of("goal"))
                if vector_size
                else nn.Embedding(goals, size_of("goal"))
            )
        if "previous_action" in inputs:
            self.parts["previous_action"] = nn.Embedding(
                len(Action) + 1, size_of("previous_action")
            )
        if self.uses_trail:
            size = size_of("trail", _TRAIL_PART_WIDTH)
            self.parts["trail"] = linear(TRAIL_WIDTH, size, nn.ReLU())

        total = sum(sizes.values())
        if not sizes or (join == "concat" and total != width):
            raise OnavError(
                f"The policy's inputs are {total} wide together {sizes}, but policy.width is "
                f"{width}. Make them equal, or set policy.join to project."
            )
        self.projection = nn.Linear(total, width) if join == "project" else nn.Identity()
        self.step_table = (
            nn.Embedding(spec.max_steps, width) if step_embedding == "learned" else None
        )
        after_sum = (nn.LayerNorm(width), nn.Dropout(dropout))
        self.after_sum = nn.Sequential(*(after_sum if join == "sum" else ()))

    def forward(self, steps: Steps) -> tuple[Tensor, Sight]:
        """Tokens [N, D] for the N real steps."""
        goal, visual, others, segments = steps.pack(steps.goal), [], [], None
        if "goal" in self.parts:
            embeddings = self.parts["goal"](torch.arange(self._goal_count, device=goal.device))
        else:
            embeddings = steps.gps.new_zeros(self._goal_count, self._goal_width)
        for name, part in self.parts.items():
            if name == "frames":
                frames = {each: steps.pack(steps.streams[each]) for each in self._frame_names}
                features, segments = part(frames, goal, embeddings)
                visual.append(features)
            elif name in self.stream_names:
                visual.append(part(steps.pack(steps.streams[name]).flatten(1).to(steps.gps.dtype)))
            elif name == "compass":
                others.append(part(as_direction(steps.pack(steps.compass))))
            elif name == "goal":
                others.append(F.embedding(goal, embeddings.to(steps.gps.dtype)))
            elif name == "trail":
                assert steps.trail is not None
                others.append(part(4 * steps.pack(steps.trail) - 1))
            else:
                others.append(part(steps.pack(getattr(steps, name))))
        parts = visual + others
        joined = torch.stack(parts).sum(0) if self._join == "sum" else torch.cat(parts, dim=-1)
        tokens, index = self.projection(joined), steps.pack(steps.index)
        if self.step_table is not None:
            tokens = tokens + self.step_table(index.clamp(max=self.step_table.num_embeddings - 1))
        elif self._step_embedding == "sinusoidal":
            tokens = tokens + sinusoids(index, self._width)
        return self.after_sum(tokens), Sight(visual, segments)
