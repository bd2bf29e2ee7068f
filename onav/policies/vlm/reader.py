"""Running a language model over episodes: whole ones in training, and step by step in acting."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from onav.encoders.vlm.families import Family
from onav.policies.base import Memory
from onav.policies.vlm.attention import Attend, Cache, Shape, WholeEpisodes
from onav.policies.vlm.layout import Layout, Passage


class Prompt(NamedTuple):
    """What an episode's prompt is made of."""

    goal: str
    image_tokens: Tensor | None  # [K, F]


class Blocks(NamedTuple):
    """What the blocks of N steps are made of."""

    frames: Tensor
    """[N, K, F], the tokens of each step's frames."""
    last_actions: Tensor | None
    """[N], the token of the action before each step, if actions are shown."""


class Reader:
    """Gives each step's features. Both ways build the same tokens at the same positions.

    Args:
        language_model: It must attend within episodes.
        family: The model's family.
        layout: The passages of an episode.
        window: The number of recent steps that a token sees.
    """

    def __init__(self, language_model: Any, family: Family, layout: Layout, window: int) -> None:
        self._language_model = language_model
        self._family = family
        self._layout = layout
        self._shape = Shape(len(layout.block.ids), layout.lead, window)

    def whole(self, prompts: Sequence[Prompt], blocks: Blocks, lengths: Sequence[int]) -> Tensor:
        """Return the features [N, D] of all steps of several episodes, in one pass."""
        layout = self._layout
        passages = [layout.prompt(prompt.goal) for prompt in prompts]
        embedded_blocks = self._embedded_blocks(blocks)
        features = embedded_blocks.shape[-1]
        embedded = []
        positions = []
        episodes = zip(prompts, passages, embedded_blocks.split(list(lengths)), strict=True)
        for prompt, passage, steps in episodes:
            embedded.append(self._embedded_prompt(prompt, passage, features))
            embedded.append(steps.flatten(0, 1)[layout.lead :])
            positions.append(passage.positions)
            positions.append(layout.block_positions(passage.span, 0, len(steps))[:, layout.lead :])

        attend = WholeEpisodes(self._shape, [len(passage.ids) for passage in passages], lengths)
        hidden = self._run(torch.cat(embedded), torch.cat(positions, dim=1), attend)
        ends_of_blocks = [
            end - 1 - self._shape.block * torch.arange(steps).flip(0)
            for end, steps in zip(accumulate(attend.lengths), lengths, strict=True)
        ]
        return hidden[torch.cat(ends_of_blocks).to(hidden.device)]

    def empty_memory(self, rows: int, dtype: torch.dtype) -> Memory:
        """Return a cache's keys and values, and each prompt's number of tokens and of positions."""
        config = self._language_model.config
        attention = self._language_model.layers[0].self_attn
        slots = len(self._layout.longest_prompt.ids) + self._shape.window * self._shape.block
        size = (config.num_hidden_layers, config.num_key_value_heads, slots, attention.head_dim)
        device = self._language_model.device
        keys = torch.zeros(rows, *size, dtype=dtype, device=device)
        return keys, torch.zeros_like(keys), torch.zeros(rows, 2, dtype=torch.long, device=device)

    def begin(self, row: int, prompt: Prompt, features: int, memory: Memory) -> None:
        """Read an episode's prompt into the memory. It runs alone, so no other episode waits."""
        keys, values, prompt_sizes = memory
        passage = self._layout.prompt(prompt.goal)
        attend = Cache(self._shape, keys, values).reading_prompt(row)
        self._run(self._embedded_prompt(prompt, passage, features), passage.positions, attend)
        prompt_sizes[row] = torch.tensor([len(passage.ids), passage.span])

    def append(self, blocks: Blocks, steps: Sequence[int], memory: Memory) -> Tensor:
        """Add one step to each episode in the memory, and return those steps' features [B, D]."""
        keys, values, prompt_sizes = memory
        lengths, spans = prompt_sizes.T.tolist()
        pairs = zip(spans, steps, strict=True)
        positions = [self._layout.block_positions(span, step, 1) for span, step in pairs]
        attend = Cache(self._shape, keys, values).appending(lengths, steps)
        embedded = self._embedded_blocks(blocks).flatten(0, 1)
        hidden = self._run(embedded, torch.cat(positions, dim=1), attend)
        return hidden.unflatten(0, (len(steps), -1))[:, -1]

    def _embedded_blocks(self, blocks: Blocks) -> Tensor:
        block = self._layout.block
        ids = block.ids.to(blocks.frames.device).repeat(len(blocks.frames), 1)
        if blocks.last_actions is not None:
            ids[:, 0] = blocks.last_actions
        embedded = self._embedded_text(ids, blocks.frames.shape[-1])
        return embedded.index_copy(1, block.slots.to(ids.device), blocks.frames.to(embedded))

    def _embedded_prompt(self, prompt: Prompt, passage: Passage, features: int) -> Tensor:
        device = self._language_model.device
        embedded = self._embedded_text(passage.ids.to(device), features)
        if prompt.image_tokens is None:
            return embedded
        return embedded.index_copy(0, passage.slots.to(device), prompt.image_tokens.to(embedded))

    def _embedded_text(self, ids: Tensor, features: int) -> Tensor:
        """Embed tokens, with zeros where an image's tokens have features for deeper layers."""
        embedded = self._language_model.get_input_embeddings()(ids)
        return F.pad(embedded, (0, features - embedded.shape[-1]))

    def _run(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return the last layer's states [L, D] of tokens [L, F] at positions [axes, L]."""
        inputs, *deeper = embedded.split(self._language_model.config.hidden_size, dim=-1)
        if self._family.position_axes > 1:
            positions = positions[:, None]
        output = self._language_model(
            inputs_embeds=inputs[None],
            position_ids=positions.to(inputs.device),
            use_cache=False,
            attend=attend,
            **self._family.language_options(deeper),
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
