"""A causal transformer over an episode's steps."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.base import Memory
from onav.policies.inputs.module import PolicySpec
from onav.policies.kernels.attention import causal_attention, merge_heads, split_heads
from onav.policies.memories.block import Block
from onav.policies.policy import Policy, Recall
from onav.support import limits
from onav.support.settings import PositiveInt


class Transformer(Policy):
    """A causal transformer. In acting, it keeps a key-value cache as long as the step limit.

    Args:
        spec: What the policy takes from its data.
        layers: The number of transformer blocks.
        heads: The number of attention heads.
        feedforward: The hidden width of each block's MLP.
        recency: Whether attention favours recent steps, as in ALiBi.
        **options: The options of `Policy`.
    """

    recurrent = False
    slopes: Tensor | None

    def __init__(
        self,
        spec: PolicySpec,
        *,
        layers: PositiveInt = 4,
        heads: PositiveInt = 8,
        feedforward: PositiveInt = 2048,
        recency: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(spec, **options)
        limits.LAYERS.check(layers, "policy.layers")
        self.head_count = heads
        self.blocks = nn.ModuleList(
            Block(self.width, heads, feedforward, self.dropout) for _ in range(layers)
        )
        # ALiBi (Press et al., ICLR 2022): scores fall with a step's age, each head's at its rate.
        slopes = None
        if recency:
            slopes = torch.logspace(-6, 0, heads, base=2)[:, None, None]
        self.register_buffer("slopes", slopes, persistent=False)

    def initial_memory(self, rows: int) -> Memory:
        shape = (rows, self.head_count, self.spec.max_steps, self.width // self.head_count)
        like = next(self.parameters())
        return tuple(like.new_zeros(shape) for _ in range(2 * len(self.blocks)))

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        x = steps.pack(tokens)  # [N, D]: only attention needs to know about padding.
        for layer, block in enumerate(self.blocks):
            if memory:
                keys, values = memory[2 * layer : 2 * layer + 2]
                attend = partial(self._attend_through_cache, steps, keys, values)
            else:
                attend = partial(self._attend_causally, steps)
            x = block(x, attend)
        return Recall(steps.unpack(x), memory)

    def _attend_causally(self, steps: Steps, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        bias = None
        if self.slopes is not None:
            times = torch.arange(steps.lengths[0], device=query.device)
            bias = self._bias(times[None, None, :, None] - times)
        dropout = self.dropout if self.training else 0.0
        return causal_attention(steps, query, key, value, self.head_count, dropout, bias)

    def _attend_through_cache(
        self, steps: Steps, keys: Tensor, values: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Write each step into the cache at its index, and read the slots up to that one."""
        rows = torch.arange(len(keys), device=keys.device)[:, None].expand_as(steps.index)
        rows = steps.pack(rows)  # [N]: padding has no slot.
        slots = steps.pack(steps.index)
        keys[rows, :, slots] = key.unflatten(1, (self.head_count, -1))
        values[rows, :, slots] = value.unflatten(1, (self.head_count, -1))

        query = split_heads(steps.unpack(query), self.head_count)
        ages = steps.index[:, None, :, None] - torch.arange(keys.shape[2], device=keys.device)
        bias = self._bias(ages).to(query.dtype)
        read = F.scaled_dot_product_attention(query, keys, values, bias)
        return steps.pack(merge_heads(read))

    def _bias(self, ages: Tensor) -> Tensor:
        """Return [B, 1 or heads, T, S] from how long before each query each key came."""
        penalty = 0.0 if self.slopes is None else -ages * self.slopes
        return torch.where(ages < 0, -math.inf, penalty)
