"""Input modules for a backbone's grid of tokens."""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.inputs.goals import wanted_goal
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.policies.kernels.attention import merge_heads, split_heads
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt


def _token_shapes(spec: PolicySpec, module: InputModule) -> list[tuple[int, ...]]:
    for name in module.streams:
        kind = spec.stream(name).kind
        if kind != "tokens":
            raise OnavError(
                f"{type(module).__name__} reads tokens, and {name} is of the kind {kind}. Give its "
                "encoder `output: tokens`, and run `onav encode` or set backbone.mode."
            )
    return [spec.stream(name).shape for name in module.streams]


class ReadingLayer(nn.Module):
    """A pre-norm transformer layer that rewrites only its first tokens, though those read all."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, queries: int, is_real: Tensor | None = None) -> Tensor:
        """Rewrite the first `queries` of `tokens` [N, K, D]. Only those that are real are read."""
        mask = None if is_real is None else is_real[:, None, None]
        normed = self.norm(tokens)
        query = self.query(normed[:, :queries])
        key, value = self.key_value(normed).chunk(2, dim=-1)
        query, key, value = (split_heads(each, self._heads) for each in (query, key, value))
        read = merge_heads(F.scaled_dot_product_attention(query, key, value, mask))
        x = tokens[:, :queries] + self.output(read)
        return torch.cat([x + self.feedforward(x), tokens[:, queries:]], dim=1)


class PatchAttention(InputModule):
    """The goal attends over the tokens of one or more cameras, and reports what it finds.

    Args:
        spec: What the policy takes from its data.
        layers: The number of attention layers.
        heads: The number of heads in each layer.
        patches_attend: Whether the patches also read each other and the goal, as in SPOC. That
            costs several times as much.
        goal_width: The width of the goal's embedding. The policy sets it.
        **options: The options of `InputModule`. Its streams must be tokens.
    """

    def __init__(
        self,
        spec: PolicySpec,
        *,
        layers: PositiveInt = 1,
        heads: PositiveInt = 4,
        patches_attend: bool = False,
        goal_width: PositiveInt = 32,
        **options: Any,
    ) -> None:
        super().__init__(spec, **options)
        shapes = _token_shapes(spec, self)
        width = self.width
        self._patches_attend = patches_attend
        if width % heads:
            raise OnavError(
                f"PatchAttention's width {width} must be a multiple of its {heads} heads."
            )
        self.projections = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(size), nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width)
            )
            for *_, size in shapes
        )
        # Each patch of each camera has an embedding, so the goal learns where it saw something.
        count = sum(math.prod(grid) for *grid, _ in shapes)
        self.places = nn.Parameter(0.2 * torch.randn(count, width))
        self.goal = nn.Linear(goal_width, width)
        self.layers = nn.ModuleList(ReadingLayer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def read(self, steps: Steps, shared: Shared) -> Tensor:
        wanted = wanted_goal(steps, shared, self.goal.in_features)
        part: Tensor = self(wanted, *map(steps.packed, self.streams))
        return part

    def forward(self, goal: Tensor, *streams: Tensor) -> Tensor:
        """Return what the goal [N, goal_width] finds in each camera's tokens [N, ..., F]."""
        patches = [
            project(tokens.flatten(1, -2).to(self.places.dtype))
            for project, tokens in zip(self.projections, streams, strict=True)
        ]
        x = torch.cat([self.goal(goal)[:, None], torch.cat(patches, dim=1) + self.places], dim=1)
        for layer in self.layers:
            rewrites_patches = self._patches_attend and layer is not self.layers[-1]
            x = layer(x, queries=x.shape[1] if rewrites_patches else 1)
        found: Tensor = self.norm(x[:, 0])
        return found


class FeatureMap(InputModule):
    """A 3 by 3 convolution compresses a grid of tokens, and a linear layer reads it, as in PIRLNav.

    Args:
        spec: What the policy takes from its data.
        values: About how many values the grid is compressed to.
        **options: The options of `InputModule`. It reads one stream of tokens, [rows, columns, F].
    """

    def __init__(self, spec: PolicySpec, *, values: PositiveInt = 2048, **options: Any) -> None:
        super().__init__(spec, **options)
        shapes = _token_shapes(spec, self)
        if len(shapes) != 1 or len(shapes[0]) != 3:
            raise OnavError("A FeatureMap reads one stream, of tokens [rows, columns, F].")
        rows, columns, size = shapes[0]
        channels = max(1, round(values / (rows * columns)))
        self.layers = nn.Sequential(
            nn.Conv2d(size, channels, 3, padding=1, bias=False),
            nn.GroupNorm(1, channels),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(channels * rows * columns, self.width),
            nn.ReLU(),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        grid = rearrange(tokens, "n h w f -> n f h w").to(next(self.parameters()).dtype)
        part: Tensor = self.layers(grid)
        return part
