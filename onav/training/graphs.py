"""RIM's recurrence as CUDA graphs, which torch captures and replays.

A graph has static shapes and one set of activations. So time is cut into spans of one length, a
span's rows are padded to one of a few counts, and each span is computed again in the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onav.policies.kernels.capture import graph_of
from onav.policies.memories.rim import RIM

SPAN = 16
"""A graph holds so many time steps."""
_ROW_COUNTS = 4


class Unrolling(nn.Module):
    """A form of `RIM.unroll` on full rows, as a function of its inputs and then its weights.

    It is given aliases of the weights, so that neither DDP nor the optimizer notices it.
    """

    def __init__(self, policy: RIM, unroll: Callable[..., list[Tensor]], bf16: bool) -> None:
        super().__init__()
        self.blocks = policy.blocks
        self._unroll = unroll
        self._bf16 = bf16

    def forward(self, cells: Tensor, tokens: Tensor, *placing: Tensor) -> Tensor:
        live = [len(cells)] * (len(tokens) // len(cells))
        with torch.autocast(cells.device.type, torch.bfloat16, self._bf16, cache_enabled=False):
            return torch.cat(self._unroll(live, cells, tokens, *placing))

    def with_weights(self, *arguments: Tensor) -> Tensor:
        names = [name for name, _ in self.named_parameters()]
        weights = dict(zip(names, arguments[-len(names) :], strict=True))
        output: Tensor = torch.func.functional_call(self, weights, arguments[: -len(names)])
        return output


class GraphedRecurrence:
    """Takes the place of `RIM.unroll`. The policy must be on its device, and in training mode."""

    def __init__(self, policy: RIM, tokens_a_step: int, most_rows: int, bf16: bool) -> None:
        self._policy = policy
        self._plain = policy.unroll
        self._tokens_a_step = tokens_a_step
        self.row_counts = sorted({math.ceil(most_rows / 2**n) for n in range(_ROW_COUNTS)})
        span = Unrolling(policy, self._plain, bf16).with_weights
        # Results leave a graph before the next one runs, so all can share the largest's memory.
        pool = torch.cuda.graph_pool_handle()
        self._graphs = {
            rows: graph_of(span, self.example(rows, SPAN), pool=pool)
            for rows in reversed(self.row_counts)
        }

    def example(self, rows: int, steps: int) -> tuple[Tensor, ...]:
        """Return arguments for an `Unrolling`: random inputs, and aliases of the weights."""
        policy = self._policy
        cells = (policy.cell_count, policy.width)
        tokens = (steps * rows, self._tokens_a_step, policy.width)
        shapes: list[tuple[int, ...]] = [(rows, *cells), tokens]
        if policy.recalls_pose:
            shapes += [tokens, cells]
        weights = [nn.Parameter(weight) for weight in policy.blocks.parameters()]
        device = weights[0].device
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        return (*inputs, *weights)

    def __call__(
        self,
        live: Sequence[int],
        cells: Tensor,
        tokens: Tensor,
        poses: Tensor | None = None,
        cell_positions: Tensor | None = None,
    ) -> list[Tensor]:
        is_training = self._policy.training and torch.is_grad_enabled()
        if not is_training or tokens.shape[1] != self._tokens_a_step:
            return self._plain(live, cells, tokens, poses, cell_positions)

        spans = [live[start : start + SPAN] for start in range(0, len(live), SPAN)]
        sizes = [sum(span) for span in spans]
        of_steps = [each.split(sizes) for each in (tokens, poses) if each is not None]
        constants = [] if cell_positions is None else [cell_positions]
        outputs: list[Tensor] = []
        for span, *inputs in zip(spans, *of_steps, strict=True):
            if span[0] > self.row_counts[-1]:
                outputs += self._plain(span, cells, *inputs, *constants)
            else:
                outputs.append(self._replayed(span, cells[: span[0]], inputs, constants))
            cells = outputs[-1][-span[-1] :, : self._policy.cell_count]
        return outputs

    def _replayed(
        self, live: Sequence[int], cells: Tensor, inputs: list[Tensor], constants: list[Tensor]
    ) -> Tensor:
        """Return one span's outputs. Rows never mix, so its padding changes nothing."""
        rows = next(count for count in self.row_counts if count >= live[0])
        is_real = np.arange(rows) < np.array(live)[:, None]  # [time, rows]
        places = torch.from_numpy(np.flatnonzero(is_real)).to(cells.device, non_blocking=True)
        arguments = [
            _spread(cells, places[: len(cells)], rows),
            *(_spread(each, places, SPAN * rows) for each in inputs),
            *constants,
            *self._policy.blocks.parameters(),
        ]
        # Only the reentrant form runs a span's backward pass straight after its second forward.
        replay = partial(_replay, self._graphs[rows], places)
        output: Tensor = checkpoint(replay, *arguments, use_reentrant=True)
        return output


def _spread(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """Return `count` rows of zeros, with the given rows at their places."""
    return rows.new_zeros(count, *rows.shape[1:]).index_copy(0, places, rows)


def _replay(graph: Callable[..., Tensor], places: Tensor, *arguments: Tensor) -> Tensor:
    """Run a graph. Its results and gradients are copied, since its next run overwrites them."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument.requires_grad:
                argument.register_hook(torch.clone)
    return graph(*arguments).index_select(0, places)
