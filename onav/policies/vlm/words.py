"""Actions as words of the model's own vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.base import Losses, Proposal
from onav.policies.heads.head import Head
from onav.policies.inputs.module import PolicySpec
from onav.spec.actions import Action
from onav.support.errors import OnavError, did_you_mean

_USUAL_WORDS = ("stop", "forward", "left", "right", "up", "down")


def words_of(given: Mapping[str, str]) -> dict[Action, str]:
    """Return the word of every action, in their order. `given` has some of them by name."""
    for name in given.keys() - Action.__members__.keys():
        hint = did_you_mean(name.upper(), Action.__members__)
        raise OnavError(f"policy.action_words has {name}, which is no action. {hint}")
    return {action: given.get(action.name, _USUAL_WORDS[action]) for action in Action}


class ActionWords(Head):
    """Learns to answer with an action's word among all tokens, and acts only among the actions'."""

    tokens: Tensor

    def __init__(self, spec: PolicySpec, vocabulary: nn.Linear, tokens: Sequence[int]) -> None:
        super().__init__(spec, vocabulary.in_features)
        self.vocabulary = vocabulary.weight
        """It is a table like the embeddings, to which it may be tied, and not a hidden layer."""
        self.register_buffer("tokens", torch.tensor(tokens), persistent=False)

    def compute_loss(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> Losses:
        logits = F.linear(predictions, self.vocabulary)
        errors = F.cross_entropy(logits.float(), self.tokens[targets["labels"]], reduction="none")
        return Losses(errors, guesses=logits[:, self.tokens].argmax(1))

    def choose_actions(self, predictions: Tensor) -> Proposal:
        return Proposal(logits=F.linear(predictions, self.vocabulary[self.tokens]))
