"""Attention within episodes that lie end to end in one sequence, with no padding.

A token sees its episode's prompt, the `window` most recent blocks, and nothing that comes after it.
The language model's layers call these through transformers' registry of attention functions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Given a layer's number, its queries, keys and values [heads, L, D], and the scale."""

_IMPLEMENTATION = "onav_episodes"
_FEWEST_QUERIES = 256
"""With a window, at least so many tokens attend at once, since fewer would leave a device idle."""
_ALIGNMENT = 16
"""A GPU's kernel wants each row of a mask to begin at a multiple of so many values."""


def attend_within_episodes(language_model: Any) -> None:
    """Make a model's layers use the `attend` that it is called with, and build no mask."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    language_model.config._attn_implementation = _IMPLEMENTATION


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast, the rotation by positions leaves queries and keys in another type.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    attended = attend(layer.layer_idx, query[0], key[0], value[0], scaling)
    return attended.transpose(0, 1)[None], None


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(len(query) // len(shared), dim=0)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Keys are repeated, since only some of torch's fast kernels let heads share them."""
    key, value = (_for_each_head(x, query)[None] for x in (key, value))
    return F.scaled_dot_product_attention(query[None], key, value, is_causal=True, scale=scale)[0]


def _as_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Return a mask [Q, K] in the form that `_masked` needs, of which torch then makes no copy."""
    rows, columns = mask.shape
    groups = len(query) // len(key)
    bias = query.new_zeros(groups * rows, columns + -columns % _ALIGNMENT)[:, :columns]
    return bias.masked_fill_(~mask.to(query.device).repeat(groups, 1), -torch.inf)


def _masked(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Heads that share keys are laid end to end as one, so that the keys are not copied."""
    folded = query.reshape(1, len(key), -1, query.shape[-1])
    attended = F.scaled_dot_product_attention(folded, key[None], value[None], bias, scale=scale)
    return attended.reshape(query.shape)


class Shape(NamedTuple):
    """The sizes of an episode's blocks, and how many of them a token sees."""

    block: int
    lead: int
    """The first block lacks so many tokens at its start."""
    window: int


class WholeEpisodes:
    """Training's attention. With a window, its cost grows with an episode's length, not its square.

    Args:
        shape: The sizes of the blocks.
        prompts: The number of tokens in each episode's prompt.
        steps: The number of steps in each episode.
    """

    def __init__(self, shape: Shape, prompts: Sequence[int], steps: Sequence[int]) -> None:
        self._shape = shape
        self._prompts = prompts
        self._steps = steps
        self._biases: dict[tuple[int, ...], Tensor] = {}
        pairs = zip(prompts, steps, strict=True)
        self.lengths = [prompt + count * shape.block - shape.lead for prompt, count in pairs]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        if query.is_cuda:  # Its backward kernel gets busy only with many heads of keys.
            key, value = (_for_each_head(x, query) for x in (key, value))
        queries, keys, values = (x.split(self.lengths, dim=1) for x in (query, key, value))
        attended = []
        for row, (prompt, steps) in enumerate(zip(self._prompts, self._steps, strict=True)):
            episode = (queries[row], keys[row], values[row])
            if steps <= self._shape.window:
                attended.append(_causal(*episode, scale))
            else:
                attended += self._in_window(*episode, prompt, steps, scale)
        return torch.cat(attended, dim=1)

    def _in_window(
        self, query: Tensor, key: Tensor, value: Tensor, prompt: int, steps: int, scale: float
    ) -> list[Tensor]:
        """Attend in chunks of steps. Each needs only the prompt, the chunk before, and itself."""
        block, lead, window = self._shape
        at_once = max(window, _FEWEST_QUERIES // block)
        sizes = [block * min(at_once, steps - start) for start in range(0, steps, at_once)]
        sizes[0] -= lead
        queries, keys, values = (x.split([prompt, *sizes], dim=1) for x in (query, key, value))

        attended = [_causal(queries[0], keys[0], values[0], scale)]
        for number, own_queries in enumerate(queries[1:]):
            near = slice(max(0, number - 1), number + 1)
            seen_keys = torch.cat([keys[0], *keys[1:][near]], dim=1)
            seen_values = torch.cat([values[0], *values[1:][near]], dim=1)
            bias = self._bias(prompt, own_queries, seen_keys)
            attended.append(_masked(own_queries, seen_keys, seen_values, bias, scale))
        return attended

    def _bias(self, prompt: int, query: Tensor, key: Tensor) -> Tensor:
        """Return the mask of a chunk's queries. All layers, and most chunks, share one."""
        own = query.shape[1]
        near = key.shape[1] - prompt
        if (prompt, own, near) not in self._biases:
            # A chunk ends with a whole block, so steps are counted back from there.
            steps_back = torch.arange(near, device=query.device).flip(0) // self._shape.block
            is_recent = steps_back - steps_back[-own:, None] < self._shape.window
            mask = F.pad(is_recent.tril(near - own), (prompt, 0), value=True)
            self._biases[prompt, own, near] = _as_bias(mask, query, key)
        return self._biases[prompt, own, near]


class Cache:
    """The keys and values of several episodes, [rows, layers, heads, slots, D] each.

    An episode's prompt ends where a ring of `window` blocks begins. So what a step sees is one run
    of slots, whose length depends on no other episode.
    """

    def __init__(self, shape: Shape, keys: Tensor, values: Tensor) -> None:
        self._shape = shape
        self._keys = keys
        self._values = values
        self._ring = keys.shape[3] - shape.window * shape.block

    def reading_prompt(self, row: int) -> Attend:
        """Return the attention that stores one episode's prompt."""

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._store(row, layer, self._ring - key.shape[1], key, value)
            return _causal(query, key, value, scale)

        return attend

    def appending(self, prompts: Sequence[int], steps: Sequence[int]) -> Attend:
        """Return the attention that adds one block to each episode.

        Args:
            prompts: The number of tokens in each episode's prompt.
            steps: The number of each episode's new step.
        """
        block, _, window = self._shape
        masks = [self._mask(prompt, step) for prompt, step in zip(prompts, steps, strict=True)]
        biases: list[Tensor] = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if not biases:
                biases.extend(_as_bias(mask, query, key) for mask in masks)
            attended = []
            for row, bias in enumerate(biases):
                own = slice(row * block, (row + 1) * block)
                place = self._ring + steps[row] % window * block
                self._store(row, layer, place, key[:, own], value[:, own])
                start = self._ring - prompts[row]
                seen = (row, layer, slice(None), slice(start, start + bias.shape[1]))
                stored = (self._keys[seen].to(query.dtype), self._values[seen].to(query.dtype))
                attended.append(_masked(query[:, own], *stored, bias, scale))
            return torch.cat(attended, dim=1)

        return attend

    def _store(self, row: int, layer: int, start: int, key: Tensor, value: Tensor) -> None:
        slots = slice(start, start + key.shape[1])
        self._keys[row, layer, :, slots] = key
        self._values[row, layer, :, slots] = value

    def _mask(self, prompt: int, step: int) -> Tensor:
        """Return what each token of a step sees, among the prompt and the filled blocks."""
        block, lead, window = self._shape
        mask = torch.ones(block, prompt + min(step + 1, window) * block, dtype=torch.bool)
        own = prompt + step % window * block
        mask[:, own : own + block] = torch.ones(block, block, dtype=torch.bool).tril()
        if step < window:  # The first block is still there, and its lead is no part of the episode.
            mask[:, prompt : prompt + lead] = False
        return mask
