"""Recursive Implicit Maps (Chen et al., IROS 2023).

A few map tokens stand for a grid around the start. At each step a transformer reads them with the
step's token; its outputs are the next map and the features of the action.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from onav.data.batch import Queries, Steps
from onav.policies.base import Memory
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.standard import as_direction
from onav.policies.kernels.attention import attention
from onav.policies.kernels.linear import (
    ApplyLinear,
    applying_linear_layers,
    plain_linear,
    recurrent_linear,
)
from onav.policies.kernels.recurrence import TimeMajor
from onav.policies.memories.block import Block
from onav.policies.policy import Policy, Recall
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt


def _embed_point(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(2, width), nn.LayerNorm(width))


class RIM(Policy):
    """Recursive Implicit Maps: a grid of map tokens that a transformer rewrites at each step.

    Args:
        spec: What the policy takes from its data.
        grid: The number of map tokens on each side.
        cell_tokens: Whether the cells start from one token, or each from its own.
        cell_positions: Whether each cell's place is embedded.
        pose_in_attention: Whether places and the agent's pose are added to queries and keys.
        layers: The number of transformer blocks.
        heads: The number of attention heads.
        feedforward: The hidden width of each block's MLP.
        **options: The options of `Policy`.
    """

    answers_queries = True

    def __init__(
        self,
        spec: PolicySpec,
        *,
        grid: PositiveInt = 3,
        cell_tokens: Literal["shared", "learned"] = "shared",
        cell_positions: bool = True,
        pose_in_attention: bool = True,
        layers: PositiveInt = 4,
        heads: PositiveInt = 8,
        feedforward: PositiveInt = 2048,
        **options: Any,
    ) -> None:
        super().__init__(spec, **options)
        limits.LAYERS.check(layers, "policy.layers")
        limits.MAP_GRID.check(grid, "policy.grid")
        if pose_in_attention and not cell_positions:
            raise OnavError("policy.pose_in_attention needs policy.cell_positions.")
        width = self.width
        self.cell_count = grid * grid
        self._heads = heads
        self._compiled = False
        self.recalls_pose = pose_in_attention

        distinct_cells = 1 if cell_tokens == "shared" else self.cell_count
        self.cell_token = nn.Embedding(distinct_cells, width)
        self.cell_position = _embed_point(width) if cell_positions else None
        self.first_map = nn.Sequential(nn.LayerNorm(width), nn.Dropout(self.dropout))
        if pose_in_attention:
            self.gps_position = _embed_point(width)
            self.compass_position = _embed_point(width)
        self.blocks = nn.ModuleList(
            Block(width, heads, feedforward, self.dropout) for _ in range(layers)
        )

        line = torch.arange(grid) - (grid - 1) / 2
        self.register_buffer("cell_places", torch.cartesian_prod(line, line), persistent=False)
        # A query comes as the last token. Nothing else reads it, and it cannot read the step.
        bias = torch.zeros(self.cell_count + 2, self.cell_count + 2)
        bias[:-1, -1] = -math.inf
        bias[-1, -2] = -math.inf
        self.register_buffer("bias_with_query", bias, persistent=False)

    def _cell_positions(self) -> Tensor | None:
        """Return the embedding of each cell's place, [K, D]."""
        if self.cell_position is None:
            return None
        positions: Tensor = self.cell_position(self.get_buffer("cell_places"))
        return positions

    def initial_memory(self, rows: int) -> Memory:
        cells = self.cell_token.weight.expand(self.cell_count, -1)
        positions = self._cell_positions()
        if positions is not None:
            cells = cells + positions
        return (self.first_map(cells.expand(rows, -1, -1)),)  # [B, K, D]

    def read(
        self, x: Tensor, position: Tensor | None, linear: ApplyLinear = plain_linear
    ) -> Tensor:
        """Run the transformer for one time step.

        Args:
            x: [B, K + 1 or 2, D]: the map, the step's token, and any query.
            position: A tensor of the same shape, which is added to queries and keys.
            linear: The function that computes the product inside each linear layer.
        """
        has_query = x.shape[1] > self.cell_count + 1
        bias = self.get_buffer("bias_with_query") if has_query else None
        dropout = self.dropout if self.training else 0.0
        attend = partial(attention, heads=self._heads, dropout=dropout, bias=bias)
        with nullcontext() if linear is plain_linear else applying_linear_layers(linear):
            for block in self.blocks:
                x = block(x, attend, position)
        return x

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        order = TimeMajor(steps.lengths, tokens.device)
        # Beside the map, each time step has its own token and any query, each with a pose.
        asked = [Queries(tokens, steps.gps, steps.compass)]
        if steps.queries:
            asked.append(steps.queries)
        step_tokens = order.pack(torch.stack([each.tokens for each in asked], dim=2))
        gps = order.pack(torch.stack([each.gps for each in asked], dim=2))
        compass = order.pack(torch.stack([each.compass for each in asked], dim=2))

        placing = []
        if self.recalls_pose:
            poses = self.gps_position(gps) + self.compass_position(as_direction(compass))
            placing = [poses, self._cell_positions()]
        outputs = self.unroll(order.live, memory[0], step_tokens, *placing)

        sizes = [self.cell_count, len(asked)]
        maps, replies = zip(*(piece.split(sizes, dim=1) for piece in outputs), strict=True)
        features, *answers = order.unpack(torch.cat(replies)).unbind(2)
        every_map = order.unpack(torch.cat(maps)) if steps.wants_cells else None
        last_map = maps[-1][-order.live[-1] :].clone()  # A view would keep its whole piece alive.
        return Recall(features, (last_map,), every_map, *answers)

    def unroll(
        self,
        live: Sequence[int],
        cells: Tensor,
        tokens: Tensor,
        poses: Tensor | None = None,
        cell_positions: Tensor | None = None,
    ) -> list[Tensor]:
        """Run the transformer at each time. Return its outputs [N, K + 1 or 2, D], in pieces.

        Args:
            live: The number of episodes that have not ended, at each time.
            cells: [B, K, D], the map before the first step.
            tokens: [N, 1 or 2, D], each step's own token and any query, ordered by time.
            poses: Their embedded poses, in the same shape.
            cell_positions: [K, D], the cells' embedded places, which go with `poses`.
        """
        linear = plain_linear if self._compiled else recurrent_linear()
        poses_by_time = () if poses is None else poses.split(list(live))
        outputs = []
        for time, own_tokens in enumerate(tokens.split(list(live))):
            rows = len(own_tokens)
            position = None
            if cell_positions is not None:
                places = cell_positions.expand(rows, -1, -1)
                position = torch.cat([places, poses_by_time[time]], dim=1)
            output = self.read(torch.cat([cells[:rows], own_tokens], dim=1), position, linear)
            cells = output[:, : self.cell_count]
            outputs.append(output)
        return outputs

    def compile_for_training(self) -> None:
        """Compile the body that the loop repeats, since the loop is bound by kernel launches."""
        self._compiled = True
        self.read = torch.compile(self.read, dynamic=True)  # type: ignore[method-assign]
