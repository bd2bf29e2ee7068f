"""The GRU and LSTM baselines."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import StepEmbedding
from onav.policies.kernels.linear import SharedWeights
from onav.policies.kernels.recurrence import TimeMajor
from onav.policies.policy import Memory, Policy, Recall
from onav.support.settings import PositiveInt


class _Recurrent(Policy):
    _network: ClassVar[type[nn.GRU] | type[nn.LSTM]]
    _states: ClassVar[int]

    def __init__(
        self,
        spec: PolicySpec,
        *,
        layers: PositiveInt = 2,
        step_embedding: StepEmbedding = "none",
        **options: Any,
    ) -> None:
        super().__init__(spec, step_embedding=step_embedding, **options)
        self.rnn = self._network(self.width, self.width, layers, batch_first=True)
        for name, parameter in self.rnn.named_parameters():
            (nn.init.orthogonal_ if "weight" in name else nn.init.zeros_)(parameter)

    def initial_memory(self, rows: int) -> Memory:
        zeros = next(self.parameters()).new_zeros
        return tuple(zeros(rows, self.rnn.num_layers, self.width) for _ in range(self._states))

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        states = tuple(state.transpose(0, 1).contiguous() for state in memory)  # [layers, B, D]
        # oneDNN has no bf16 LSTM on many CPUs, and cuDNN would turn bf16 into float16.
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.to(states[0].dtype)
            features, after = self.rnn(tokens, states if self._states == 2 else states[0])
        after = after if self._states == 2 else (after,)
        return Recall(features, tuple(state.transpose(0, 1) for state in after))


class LSTM(_Recurrent):
    _network, _states = nn.LSTM, 2


class GRU(_Recurrent):
    _network, _states = nn.GRU, 1

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        if tokens.device.type != "cpu" or not torch.is_grad_enabled():
            return super().recall(tokens, steps, memory)
        # torch's CPU GRU works through padding, and takes a weight gradient at every step.
        order, shared = TimeMajor(steps.lengths, tokens.device), SharedWeights()
        x, last = order.pack(tokens), []
        for layer, state in enumerate(memory[0].unbind(1)):
            weight_in, weight_state, bias_in, bias_state = (
                self.rnn.get_parameter(f"{kind}_l{layer}")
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
        return Recall(order.unpack(x), (torch.stack(last, dim=1),))


def _gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    sizes = [2 * state.shape[1], state.shape[1]]
    (gates_in, new_in), (gates_state, new_state) = (
        from_input.split(sizes, 1),
        from_state.split(sizes, 1),
    )
    reset, keep = torch.sigmoid(gates_in + gates_state).chunk(2, dim=1)
    return torch.lerp(torch.tanh(torch.addcmul(new_in, reset, new_state)), state, keep)
