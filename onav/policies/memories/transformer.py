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
        layers: Transformer blocks.
        heads: Of attention.
        feedforward: The hidden width of each block's MLP.
        recency: Whether attention favours recent steps, as in ALiBi.
        **options: Those of `Policy`.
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
        self._heads = heads
        self.blocks = nn.ModuleList(
            Block(self.width, heads, feedforward, self.dropout) for _ in range(layers)
        )
        # ALiBi (Press et al., ICLR 2022): scores fall with a step's age, each head's at its rate.
        slopes = torch.logspace(-6, 0, heads, base=2)[:, None, None] if recency else None
        self.register_buffer("slopes", slopes, persistent=False)

    def initial_memory(self, rows: int) -> Memory:
        shape = (rows, self._heads, self.spec.max_steps, self.width // self._heads)
        like = next(self.parameters())
        return tuple(like.new_zeros(shape) for _ in range(2 * len(self.blocks)))

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        x = steps.pack(tokens)  # [N, D]: only attention needs to know about padding.
        for layer, block in enumerate(self.blocks):
            cache = memory[2 * layer : 2 * layer + 2]
            x = block(x, partial(self._through_cache if cache else self._causal, steps, *cache))
        return Recall(steps.unpack(x), memory)

    def _causal(self, steps: Steps, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        bias, dropout = None, self.dropout * self.training
        if self.slopes is not None:
            times = torch.arange(steps.lengths[0], device=query.device)
            bias = self._bias(times[None, None, :, None] - times)
        return causal_attention(steps, query, key, value, self._heads, dropout, bias)

    def _through_cache(
        self, steps: Steps, keys: Tensor, values: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Writes in place at each step's index. Later slots, whatever they hold, are masked."""
        rows = torch.arange(len(keys), device=keys.device)[:, None].expand_as(steps.index)
        rows, slots = steps.pack(rows), steps.pack(steps.index)  # [N]: padding has no slot.
        keys[rows, :, slots] = key.unflatten(1, (self._heads, -1))
        values[rows, :, slots] = value.unflatten(1, (self._heads, -1))
        query = split_heads(steps.unpack(query), self._heads)
        index = steps.index[:, None, :, None]  # [B, 1, T, 1]
        bias = self._bias(index - torch.arange(keys.shape[2], device=keys.device)).to(query.dtype)
        return steps.pack(merge_heads(F.scaled_dot_product_attention(query, keys, values, bias)))

    def _bias(self, ages: Tensor) -> Tensor:
        """From how long before each query each key came [B, 1, T, S] to [B, 1 or heads, T, S]."""
        return torch.where(ages < 0, -math.inf, 0.0 if self.slopes is None else -ages * self.slopes)
