"""Input modules for goals that are points, images or text. Each also steers the visual modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.inputs.goals import add_to_wanted
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.policies.inputs.patches import ReadingLayer
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt

_IMAGE_SIZE = (24, 32)
_READERS = 4
_HEADS = 4


class GoalStream(InputModule):
    """Reads one stream of the goal. One that is stored once an episode is also computed once."""

    def __init__(self, spec: PolicySpec, *, goal_width: PositiveInt = 32, **options: Any) -> None:
        super().__init__(spec, **options)
        (name,) = self.streams
        self.stream = spec.stream(name)
        self._key = f"embedding of {name}"
        self.steering = nn.Linear(self.width, goal_width)

    def offer(self, steps: Steps, shared: Shared) -> None:
        (name,) = self.streams
        dtype = self.steering.weight.dtype
        if self.stream.per == "step":
            part = self(steps.packed(name).to(dtype))
        else:
            once = self(steps.streams[name][:, 0].to(dtype))  # [B, width]
            part = steps.pack(once[:, None].expand(-1, steps.lengths[0], -1))
        shared[self._key] = part
        add_to_wanted(shared, self.steering(part))

    def read(self, steps: Steps, shared: Shared) -> Tensor:
        return shared[self._key]


class PointGoalInput(GoalStream):
    """Reads distance and direction. It magnifies the last metre, where stopping is decided."""

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.layers = nn.Sequential(nn.Linear(7, 64), nn.ReLU(), nn.Linear(64, self.width))

    def forward(self, goal: Tensor) -> Tensor:
        distance, angle = goal.unbind(-1)
        near = 4 * distance.clamp(max=1)
        cos = angle.cos()
        sin = angle.sin()
        features = (
            distance.log1p(),
            near - 2,
            2 * cos,
            2 * sin,
            near * cos,
            near * sin,
            (8 * distance).clamp(max=4) - 2,
        )
        part: Tensor = self.layers(torch.stack(features, dim=-1))
        return part


class GoalImageInput(GoalStream):
    """Reads an image that has been through no backbone, with a small CNN."""

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 32, 2, stride=2),
            nn.ReLU(),
            nn.Conv2d(32, 48, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(48, 48, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(48 * math.prod(_IMAGE_SIZE) // 64, self.width),
            nn.LayerNorm(self.width),
        )

    def forward(self, image: Tensor) -> Tensor:
        small = F.adaptive_avg_pool2d(image.movedim(3, 1), _IMAGE_SIZE)
        part: Tensor = self.layers((small - 128) / 64)
        return part


class GoalVectorInput(GoalStream):
    """Reads the pooled features of a text or an image."""

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.projection = nn.Linear(math.prod(self.stream.shape), 64)
        # Directions that training never meets keep their first weights, and must add no noise.
        nn.init.zeros_(self.projection.weight)
        self.output = nn.Sequential(nn.GELU(), nn.Linear(64, self.width), nn.LayerNorm(self.width))

    def forward(self, vector: Tensor) -> Tensor:
        unit = F.normalize(vector.flatten(1), dim=1)
        part: Tensor = self.output(self.projection(unit * math.sqrt(unit.shape[1])))
        return part


class GoalTokensInput(GoalStream):
    """A few learned queries read the tokens, after those have read each other.

    Rows of zeros are padding.
    """

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        *grid, size = self.stream.shape
        inner = 64
        self.projection = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, inner))
        self.queries = nn.Parameter(torch.randn(_READERS, inner))
        self.places = nn.Parameter(0.2 * torch.randn(math.prod(grid), inner))
        self.layers = nn.ModuleList(ReadingLayer(inner, _HEADS) for _ in range(2))
        self.output = nn.Sequential(
            nn.LayerNorm(_READERS * inner), nn.Linear(_READERS * inner, self.width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.flatten(1, -2)  # [B, K, F]
        queries = self.queries.expand(len(tokens), -1, -1)
        x = torch.cat([queries, self.projection(tokens) + self.places], dim=1)
        is_real = F.pad(tokens.any(-1), (_READERS, 0), value=True)
        for layer in self.layers:
            rewritten = _READERS if layer is self.layers[-1] else x.shape[1]
            x = layer(x, rewritten, is_real)
        part: Tensor = self.output(x[:, :_READERS].flatten(1))
        return part


def module_for_goal(spec: PolicySpec, name: str) -> tuple[type[GoalStream], int]:
    """Return the module that reads one stream of the goal, and the width of its part."""
    stream = spec.stream(name)
    if stream.kind == "text":
        raise OnavError(
            f"The dataset holds {name} as text. Pack or encode it with an encoder, as the recipes "
            f"r2r and houses-vln do: encoders.{name} {{class_path: onav.encoders.Text, name: ...}}."
        )
    if stream.goal == "point":
        return PointGoalInput, 32
    if stream.is_image:
        return GoalImageInput, 64
    if stream.kind == "tokens":
        return GoalTokensInput, 128
    return GoalVectorInput, 32
