"""Which token stands where in an episode's sequence, and at which position.

A sequence is a prompt, and then one block for each step. A block begins with the answer to the step
before, which the first block lacks, and its last token is where the next action is read.
"""

from collections.abc import Sequence
from textwrap import shorten
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from onav.encoders.vlm.families import Grid
from onav.policies.vlm.chat import Chat
from onav.support import limits
from onav.support.errors import OnavError

Style = Literal["turns", "compact"]
GOAL = "{goal}"


class Passage(NamedTuple):
    """A run of tokens. Those at `slots` stand for the tokens of images, which have no id."""

    ids: Tensor  # [L]
    slots: Tensor  # [K]
    positions: Tensor  # [axes, L], from 0
    span: int
    """The next passage begins so many positions later. Under three axes that is fewer than L."""


class _Writer:
    """Builds a passage from left to right."""

    def __init__(self, axes: int) -> None:
        self._axes = axes
        self._ids: list[int] = []
        self._slots: list[int] = []
        self._positions: list[tuple[int, int, int]] = []
        self._next = 0

    def __len__(self) -> int:
        return len(self._ids)

    def text(self, ids: Sequence[int]) -> None:
        self._ids += ids
        self._positions += [(self._next + offset,) * 3 for offset in range(len(ids))]
        self._next += len(ids)

    def slots(self, grid: Grid) -> None:
        """Add an image's tokens. Under three axes they share a time, and have rows and columns."""
        rows, columns = grid
        self._slots += range(len(self), len(self) + rows * columns)
        if self._axes == 1:
            self.text([0] * (rows * columns))
            return
        start = self._next
        for row in range(rows):
            self._positions += [(start, start + row, start + column) for column in range(columns)]
        self._ids += [0] * (rows * columns)
        self._next += max(grid)

    def image(self, grid: Grid, chat: Chat) -> None:
        self.text(chat.image_opening)
        self.slots(grid)
        self.text(chat.image_closing)

    def passage(self) -> Passage:
        positions = torch.tensor(self._positions).T[: self._axes]
        slots = torch.tensor(self._slots, dtype=torch.long)
        return Passage(torch.tensor(self._ids), slots, positions, self._next)


class Layout:
    """The passages of an episode.

    In the style `turns`, each step is a turn of the user's and an answer. In the style `compact`,
    the whole episode is one answer to the prompt, with no token around its frames and actions.

    Attributes:
        block: One step. If actions are shown, its first token is to be replaced by the last action.
        lead: The number of tokens at a block's start which close the step before.
        longest_prompt: The longest prompt that a cache has room for.
        max_prompt_tokens: The longest text that is allowed. It may be lowered.
    """

    def __init__(
        self,
        chat: Chat,
        axes: int,
        *,
        style: Style,
        prompt: str,
        max_prompt_tokens: int,
        goal_grids: Sequence[Grid],
        frame_grids: Sequence[Grid],
        shows_actions: bool,
    ) -> None:
        self._chat = chat
        self._axes = axes
        self._style = style
        self._prompt = prompt
        self.max_prompt_tokens = max_prompt_tokens
        self._goal_grids = goal_grids
        self._opening, self._before_prompt = chat.opening(len(goal_grids))
        self.longest_prompt = self._prompt_around([0] * max_prompt_tokens)

        block = _Writer(axes)
        if shows_actions:
            block.text([0])
        if style == "turns":
            block.text(chat.resuming)
        self.lead = len(block)
        for grid in frame_grids:
            if style == "turns":
                block.image(grid, chat)
            else:
                block.slots(grid)
        if style == "turns":
            block.text(chat.asking)
        self.block = block.passage()

    def prompt(self, goal: str) -> Passage:
        return self._prompt_around(self.prompt_tokens(goal))

    def prompt_tokens(self, goal: str) -> list[int]:
        """Return the tokens of the prompt's text, or refuse a goal that makes it too long."""
        limits.TEXT.check(len(goal), "A goal's text")
        ids = self._chat.plain_tokens(self._before_prompt + self._prompt.replace(GOAL, goal))
        if len(ids) > self.max_prompt_tokens:
            raise OnavError(
                f"The prompt with the goal {shorten(goal, 80, placeholder=' ...')!r} has "
                f"{len(ids):,} tokens, and policy.max_prompt_tokens is {self.max_prompt_tokens}. "
                "Shorten the text, or train with a higher limit."
            )
        return ids

    def _prompt_around(self, text: Sequence[int]) -> Passage:
        prompt = _Writer(self._axes)
        prompt.text(self._opening)
        for grid in self._goal_grids:
            prompt.image(grid, self._chat)
        prompt.text(text)
        if self._style == "compact":
            prompt.text(self._chat.asking)
        return prompt.passage()

    def block_positions(self, prompt_span: int, first: int, steps: int) -> Tensor:
        """Return the positions [axes, L] of consecutive blocks, with all their leads."""
        starts = prompt_span - self.lead + self.block.span * torch.arange(first, first + steps)
        return (self.block.positions[:, None] + starts[:, None]).flatten(1)

    def prompt_span(self, tokens: int) -> int:
        """Return the positions that a prompt takes if its text has so many tokens."""
        return self._prompt_around([0] * tokens).span

    def positions_for(self, tokens: int, steps: int) -> int:
        """Return the positions of an episode with so many tokens of text and so many steps."""
        return self.prompt_span(tokens) - self.lead + steps * self.block.span
