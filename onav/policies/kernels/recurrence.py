"""Recurrences that drop each episode from the batch once it has ended."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.kernels.linear import SharedWeights
from onav.policies.kernels.switch import use_fast_kernels

T = TypeVar("T")


class TimeMajor:
    """The real steps of a batch [B, T, ...], ordered by time.

    Attributes:
        live: The number of episodes that have not ended, at each time.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._shape = (len(lengths), lengths[0])
        if lengths[0] == 1:  # This is acting, where a CUDA graph could not copy from the host.
            self.live = [len(lengths)]
            self._places = torch.arange(len(lengths), device=device)
            return
        times, rows = np.nonzero(np.arange(lengths[0])[:, None] < np.array(lengths))
        self.live = np.bincount(times).tolist()
        self._places = torch.from_numpy(rows * lengths[0] + times).to(device, non_blocking=True)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        """Return, for each time, the rows [live, ...] of the episodes that have not ended."""
        return packed.split(self.live)

    def unpack(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self._shape[0] * self._shape[1], *packed.shape[1:])
        return zeros.index_copy_(0, self._places, packed).unflatten(0, self._shape)


class GRULayers(nn.GRU):
    """A GRU that skips padding. Given `lengths`, its last state may hold only the longest rows."""

    def forward(  # type: ignore[override]
        self, input: Tensor, hx: Tensor | None = None, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        is_training_on_cpu = input.is_cpu and torch.is_grad_enabled()
        if hx is None or lengths is None or not (is_training_on_cpu and use_fast_kernels()):
            return in_float32(super().forward, input, hx)
        # torch's CPU GRU works through padding, and takes a weight gradient at every step.
        order = TimeMajor(lengths, input.device)
        shared = SharedWeights()
        x = order.pack(input)
        last = []
        for layer, state in enumerate(hx.unbind(0)):
            weight_in, weight_state, bias_in, bias_state = (
                getattr(self, f"{kind}_l{layer}")
                for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            states = []
            for from_input in order.split(F.linear(x, weight_in, bias_in)):
                state = state[: len(from_input)]
                from_state = shared.linear(state, weight_state, bias_state)
                state = _gru_cell(from_input.to(state.dtype), from_state.to(state.dtype), state)
                states.append(state)
            x = torch.cat(states)
            last.append(state)
        return order.unpack(x), torch.stack(last)


def in_float32(network: Callable[..., T], tokens: Tensor, state: Any) -> T:
    """Run one of torch's recurrent networks without mixed precision.

    oneDNN has no bf16 LSTM on many CPUs, and cuDNN would turn bf16 into float16.
    """
    if tokens.dtype in (torch.bfloat16, torch.float16):
        tokens = tokens.float()
    if tokens.is_meta:  # That device has no autocast to switch off.
        return network(tokens, state)
    with torch.autocast(tokens.device.type, enabled=False):
        return network(tokens, state)


def _gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    sizes = [2 * state.shape[1], state.shape[1]]
    gates_in, new_in = from_input.split(sizes, 1)
    gates_state, new_state = from_state.split(sizes, 1)
    reset, keep = torch.sigmoid(gates_in + gates_state).chunk(2, dim=1)
    candidate = torch.tanh(torch.addcmul(new_in, reset, new_state))
    return torch.lerp(candidate, state, keep)
