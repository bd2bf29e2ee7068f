"""A head turns a policy's features into a loss and into actions."""

from collections.abc import Iterable, Mapping, Sequence

from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.accuracy import StepMetric
from onav.policies.base import Losses, Proposal
from onav.policies.inputs.module import PolicySpec
from onav.policies.kernels.dropout import Dropout
from onav.spec.actions import Action
from onav.spec.streams import Arrays


class Head(nn.Module):
    """The last part of a `Policy`, which decides what it predicts and how that becomes actions.

    A subclass defines `forward`, `compute_loss` and `choose_actions`. It may set `learns_from`,
    `loss_names`, `proposes_actions`, `noise_shape` and `look_strides`, as a `BasePolicy` does. With
    a `noise_shape`, `choose_actions` gets the noise as its second argument. Its options are
    keyword-only arguments.

    Args:
        spec: What the policy takes from its data.
        width: The width of the features.
    """

    learns_from: tuple[str, ...] = ("labels",)
    loss_names: tuple[str, ...] = ("action",)
    proposes_actions = False
    noise_shape: tuple[int, ...] | None = None
    look_strides: tuple[int, ...] = (1,)
    step_metric: StepMetric | None = None

    def __init__(self, spec: PolicySpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.width = width

    def forward(self, features: Tensor) -> Tensor:
        """Return its predictions as one tensor [N, ...]. By default that is the features.

        Args:
            features: [N, width], for N steps.
        """
        return features

    def load_pretrained(self) -> None:
        """Fetch pretrained weights. A run calls this once, at its first start."""

    def make_targets(self, arrays: Arrays) -> Mapping[str, ArrayLike]:
        """Return a demonstration's targets, [T, ...] each. By default they are `arrays` itself.

        Args:
            arrays: The streams in `learns_from`, as for `BasePolicy.make_targets`.
        """
        return arrays

    def measure_targets(self, demonstrations: Iterable[Arrays]) -> None:
        """Keep statistics of the data in buffers. A run calls this once, unless it has `--init`.

        Args:
            demonstrations: The targets of up to 256 demonstrations, which are read as it iterates.
        """

    def compute_loss(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> Losses:
        """Return the loss at each of N steps. The policy adds its memory.

        Args:
            predictions: What `forward` gave, [N, ...].
            targets: What `make_targets` gave, and `labels`. Each is [N, ...].
        """
        raise NotImplementedError

    def choose_actions(self, predictions: Tensor) -> Proposal:
        """Return what each of B episodes should do next. The policy adds its memory.

        Keyword-only arguments that a subclass adds are acting options. `agent_options` sets them.

        Args:
            predictions: What `forward` gave for the newest step of each episode, [B, ...].
        """
        raise NotImplementedError


class NextAction(Head, nn.Sequential):
    """A sequence of layers that gives the logits of the next action, trained by cross-entropy."""

    def __init__(self, spec: PolicySpec, width: int, layers: Sequence[nn.Module]) -> None:
        super().__init__(spec, width)
        self.extend(nn.Sequential(*layers))

    def forward(self, features: Tensor) -> Tensor:
        for layer in self:
            features = layer(features)
        return features

    def compute_loss(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> Losses:
        errors = F.cross_entropy(predictions, targets["labels"], reduction="none")
        return Losses(errors, guesses=predictions.argmax(1))

    def choose_actions(self, predictions: Tensor) -> Proposal:
        return Proposal(logits=predictions)


def classifier(spec: PolicySpec, width: int, dropout: float, has_hidden_layer: bool) -> NextAction:
    """Return the head that `action_head: linear` or `action_head: mlp` stands for."""
    # The hidden layer is drawn even if it is not used, so a seed starts the last layer alike.
    hidden = [nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width, eps=1e-12)]
    layers = [Dropout(dropout), nn.Linear(width, len(Action))]
    if has_hidden_layer:
        layers = hidden + layers
    return NextAction(spec, width, layers)
