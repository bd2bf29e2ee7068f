"""The GRU and LSTM baselines."""

from typing import Any, ClassVar

from torch import Tensor, nn

from onav.data.batch import Steps
from onav.encoders.weights import weights_will_be_loaded
from onav.policies.base import Memory
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import StepEmbedding
from onav.policies.kernels.gru import GRULayers
from onav.policies.kernels.recurrence import in_float32
from onav.policies.policy import Policy, Recall
from onav.support import limits
from onav.support.settings import PositiveInt


class _Recurrent(Policy):
    """A policy whose memory is the states of one of torch's recurrent networks."""

    _network: ClassVar[type[nn.GRU] | type[nn.LSTM]]
    _state_count: ClassVar[int]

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
                if "weight" in name:
                    nn.init.orthogonal_(parameter)
                else:
                    nn.init.zeros_(parameter)

    def initial_memory(self, rows: int) -> Memory:
        like = next(self.parameters())
        shape = (rows, self.rnn.num_layers, self.width)
        return tuple(like.new_zeros(shape) for _ in range(self._state_count))


class LSTM(_Recurrent):
    """A baseline that remembers with an LSTM.

    Args:
        spec: What the policy takes from its data.
        layers: The number of LSTM layers.
        step_embedding: It is as in `Policy`, but none by default.
        **options: The options of `Policy`.
    """

    _network = nn.LSTM
    _state_count = 2

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        features, after = in_float32(self.rnn, tokens, tuple(map(_layers_first, memory)))
        return Recall(features, tuple(state.transpose(0, 1) for state in after))


class GRU(_Recurrent):
    """A baseline that remembers with a GRU.

    Args:
        spec: What the policy takes from its data.
        layers: The number of GRU layers.
        step_embedding: It is as in `Policy`, but none by default.
        **options: The options of `Policy`.
    """

    _network = GRULayers
    _state_count = 1

    def recall(self, tokens: Tensor, steps: Steps, memory: Memory) -> Recall:
        features, after = self.rnn(tokens, _layers_first(memory[0]), steps.lengths)
        return Recall(features, (after.transpose(0, 1),))


def _layers_first(state: Tensor) -> Tensor:
    return state.transpose(0, 1).contiguous()  # [layers, B, D]
