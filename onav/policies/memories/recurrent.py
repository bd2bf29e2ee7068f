"""The GRU and LSTM baselines."""

from typing import Any, ClassVar

from torch import Tensor, nn

from onav.data.batch import Steps
from onav.encoders.weights import weights_will_be_loaded
from onav.policies.base import Memory
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import StepEmbedding
from onav.policies.kernels.recurrence import GRULayers, in_float32
from onav.policies.policy import Policy, Recall
from onav.support import limits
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
        limits.LAYERS.check(layers, "policy.layers")
        self.rnn = self._network(self.width, self.width, layers, batch_first=True)
        if not weights_will_be_loaded():
            for name, parameter in self.rnn.named_parameters():
                (nn.init.orthogonal_ if "weight" in name else nn.init.zeros_)(parameter)

    def initial_memory(self, rows: int) -> Memory:
        zeros = next(self.parameters()).new_zeros
        return tuple(zeros(rows, self.rnn.num_layers, self.width) for _ in range(self._states))


class LSTM(_Recurrent):
    """A baseline that remembers with an LSTM.

    Args:
        spec: What the policy takes from its data.
        layers: Of the LSTM.
        step_embedding: As in `Policy`, but none by default.
        **options: Those of `Policy`.
    """

    _network, _states = nn.LSTM, 2

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        features, after = in_float32(self.rnn, tokens, tuple(map(_layers_first, memory)))
        return Recall(features, tuple(state.transpose(0, 1) for state in after))


class GRU(_Recurrent):
    """A baseline that remembers with a GRU.

    Args:
        spec: What the policy takes from its data.
        layers: Of the GRU.
        step_embedding: As in `Policy`, but none by default.
        **options: Those of `Policy`.
    """

    _network, _states = GRULayers, 1

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        features, after = self.rnn(tokens, _layers_first(memory[0]), steps.lengths)
        return Recall(features, (after.transpose(0, 1),))


def _layers_first(state: Tensor) -> Tensor:
    return state.transpose(0, 1).contiguous()  # [layers, B, D]
