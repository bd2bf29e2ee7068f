"""Sharing out a rollout's advantage among its steps, by how its prospects changed after each.

Most of a search's reward is luck that no one step decides. So a step is credited with the change in
the expected reward over the steps that follow it, as in GAE (Schulman et al., ICLR 2016). That
expectation is no network: it is a least-squares fit to the round's own rollouts.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from onav.data.corpus import Stored
from onav.data.rollouts import rewards_of
from onav.formats.manifest import DISTANCES
from onav.spec.streams import Arrays

_MOST_FITTED = 2048
"""The fit reads about so many rollouts at most."""
_FOLDS = 4
_DEGREE = 3
_RIDGE = 1.0
_NEAR = 4.0
"""Within about so many metres, the distance to the goal says much about how a rollout ends."""


class _Known(NamedTuple):
    """A rollout's reward and the mean of its episode's others, both standardised over the round."""

    reward: float
    of_others: float
    fold: int


class StepCredit:
    """The advantage of each step in one round's rollouts. Their mean square is about 1.

    An episode's expected reward is fitted on other episodes, so it cannot know how this one ended.

    Args:
        groups: The rollouts of each episode.
        horizon: The number of steps over which a later change fades to about a third.
        max_steps: The protocol's step limit.
    """

    def __init__(self, groups: Sequence[Sequence[Stored]], horizon: int, max_steps: int) -> None:
        self._fading = 1 - 1 / horizon
        self._max_steps = max_steps
        self._known = _standardised(groups)
        rewards = [each.reward for each in self._known.values()]
        self._range = (min(rewards), max(rewards))

        every = math.ceil(len(self._known) / _MOST_FITTED)
        fitted = [stored for group in groups for stored in group][::every]
        knowns = [self._known[stored.entry.key] for stored in fitted]
        terms = [self._terms(stored, stored.dataset.read(stored.entry)) for stored in fitted]
        self._weights = [_fit(terms, knowns, without=fold) for fold in range(_FOLDS)]
        advantages = np.concatenate(list(map(self._advantages, terms, knowns)))
        self._scale = float(np.sqrt(np.mean(advantages**2))) or 1.0

    def of(self, stored: Stored, read: Arrays) -> np.ndarray:
        """Return the advantages [T] of a rollout whose arrays have been `read`."""
        known = self._known[stored.entry.key]
        return self._advantages(self._terms(stored, read), known) / self._scale

    def _terms(self, stored: Stored, read: Arrays) -> np.ndarray:
        """Return the polynomial's terms [T, K], from what is known before each step."""
        distance = read[DISTANCES].astype(float)
        strides = np.linalg.norm(np.diff(read["gps"], axis=0), axis=1)
        shortest_left = np.append(0, strides.cumsum()) + distance
        steps = len(distance)
        variables = [
            np.ones(steps),
            np.full(steps, self._known[stored.entry.key].of_others),
            np.minimum(1, (distance[0] + 1e-6) / (shortest_left + 1e-6)),  # The best SPL left.
            np.exp(-distance / _NEAR),
            np.arange(steps) / self._max_steps,
        ]
        products = combinations_with_replacement(variables, _DEGREE)
        return np.stack([np.prod(factors, axis=0) for factors in products], axis=1)

    def _advantages(self, terms: np.ndarray, known: _Known) -> np.ndarray:
        expected = (known.of_others + terms @ self._weights[known.fold]).clip(*self._range)
        changes = np.diff(expected, append=known.reward)
        return np.asarray(lfilter([1], [1, -self._fading], changes[::-1])[::-1])


def _standardised(groups: Sequence[Sequence[Stored]]) -> dict[str, _Known]:
    everything = np.concatenate(list(map(rewards_of, groups)))
    known = {}
    for number, group in enumerate(groups):
        rewards = (rewards_of(group) - everything.mean()) / (everything.std() or 1)
        of_others = (rewards.sum() - rewards) / max(1, len(group) - 1)
        for stored, reward, mean in zip(group, rewards, of_others, strict=True):
            known[stored.entry.key] = _Known(reward, mean, number % _FOLDS)
    return known


def _fit(terms: Sequence[np.ndarray], knowns: Sequence[_Known], without: int) -> np.ndarray:
    """Return the weights by which the terms best tell how far a rollout ends above the others."""
    count = terms[0].shape[1]
    squares = _RIDGE * np.eye(count)
    products = np.zeros(count)
    for rows, known in zip(terms, knowns, strict=True):
        if known.fold != without:
            squares += rows.T @ rows
            products += rows.sum(axis=0) * (known.reward - known.of_others)
    return np.linalg.solve(squares, products)
