"""How well a policy's guesses agree with the labels, in sums that add up over any partition."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onav.spec.actions import Action
from onav.support.errors import OnavError


class StepMetric:
    """Scores of a policy's guesses. A tally is `size` numbers, and tallies can be added."""

    size: int

    def tally(self, guesses: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def scores(self, tally: Sequence[float]) -> dict[str, Any]:
        raise NotImplementedError


class Accuracy(StepMetric):
    """The share of right guesses among the six actions, each action's recall, and the confusion."""

    size = len(Action) ** 2

    def tally(self, guesses: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Count each pair of a label and a guess among N steps."""
        if guesses.is_floating_point() or guesses.ndim > 1:
            raise OnavError("A loss's `guesses` must be the numbers of actions, as from argmax.")
        pairs = targets["labels"] * len(Action) + guesses
        counts = torch.zeros(self.size, device=pairs.device)
        # bincount would wait for the GPU.
        return counts.index_add_(0, pairs, torch.ones(len(pairs), device=pairs.device))

    def scores(self, tally: Sequence[float]) -> dict[str, Any]:
        """Return the scores of a sum of tallies. A policy that makes no guesses has none."""
        counts = np.reshape(tally, (len(Action), len(Action)))
        if not counts.any():
            return {}
        recall: dict[str, float | None] = dict.fromkeys(action.name for action in Action)
        for action in Action:
            if labelled := counts[action].sum():
                recall[action.name] = float(counts[action, action] / labelled)
        return {
            "accuracy": float(counts.trace() / counts.sum()),
            "recall": recall,
            "confusion": _confusion(counts),
        }


def _confusion(counts: np.ndarray) -> dict[str, dict[str, int]]:
    """Return the steps by label and then by guess, for the actions that occur as either."""
    present = [action for action in Action if counts[action].any() or counts[:, action].any()]
    return {
        label.name: {guess.name: round(counts[label, guess]) for guess in present}
        for label in present
    }
