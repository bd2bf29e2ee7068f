"""`onav.Reward`, which says how good a finished rollout was, and the one that weighs scores."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from onav.jobs.outputs import code_sources
from onav.sim.environment import Environment
from onav.spec.episode import Episode
from onav.spec.pose import Pose
from onav.spec.protocol import Protocol
from onav.support.components import Component, build, code_of, with_defaults
from onav.support.errors import OnavError, did_you_mean
from onav.support.settings import convert
from onav.tasks.task import path_length, task_of

_COSTS = ("distance_to_goal", "navigation_error", "path_length", "steps", "collisions")
"""Less of each of these is better."""


class Reward:
    """A reward says how good a finished rollout was. Only its differences within an episode count.

    A subclass defines `__call__`. Its options are keyword-only arguments.

    Args:
        protocol: The body, the cameras and the rules.
    """

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol

    def __call__(
        self,
        episode: Episode,
        poses: Sequence[Pose],
        actions: Sequence[int],
        scores: Mapping[str, float],
    ) -> float:
        """Return a finite number, which is higher for a better rollout.

        Args:
            episode: The episode, with its `goal` and `start`.
            poses: The start, and then the pose after each action.
            actions: The numbers of the actions that were taken.
            scores: `success`, `spl`, `soft_spl`, `distance_to_goal`, `path_length`, `steps`,
                `collisions`, `time_left` and the task's own.
        """
        raise NotImplementedError


class Judge:
    """Gives rollouts the reward that a recipe names. It is pickled to the workers."""

    def __init__(self, named: str | Component, protocol: Protocol) -> None:
        self._protocol = protocol
        self.identity = _spelt_out(named)
        self.sources: dict[str, str] = {}
        if "class_path" in self.identity:
            self.sources = code_sources(code_of([self.identity]))
            build(self.identity, Reward, protocol)  # Whatever is wrong fails here, and only once.
        self._reward: Reward | None = None

    def reward_of(self, played: Environment) -> float:
        if not math.isfinite(played.start_distance):
            return 0.0  # No way leads to its goal, so no rollout is better than another.
        scores = self._scores_of(played)
        if "class_path" not in self.identity:
            return sum(weight * _score(scores, name) for name, weight in self.identity.items())
        if self._reward is None:
            self._reward = build(self.identity, Reward, self._protocol)
        given = self._reward(played.episode, tuple(played.poses), tuple(played.actions), scores)
        try:
            reward = float(given)
        except (TypeError, ValueError):
            reward = math.nan
        if not math.isfinite(reward):
            raise OnavError(
                f"{type(self._reward).__name__} gave {given!r} in episode "
                f"{played.episode.episode_id} of {played.episode.scene}. Return a finite number."
            )
        return reward

    def _scores_of(self, played: Environment) -> dict[str, float]:
        usual = played.scores()
        walked = path_length(played.poses)
        if usual.distance_to_goal is None:  # It has left the ways that lead to the goal.
            usual = usual._replace(distance_to_goal=played.start_distance + walked)
        scores: dict[str, Any] = {
            **usual._asdict(),
            "path_length": walked,
            "steps": played.counted_steps,
            "collisions": sum(played.collisions),
            "time_left": usual.success * (1 - played.counted_steps / self._protocol.max_steps),
        }
        scores |= task_of(self._protocol).scores(played.episode, played.poses, usual)
        return {name: float(value) for name, value in scores.items()}


def _spelt_out(named: str | Component) -> Component:
    """Return a class with all its options, or else the weight of each score."""
    if isinstance(named, str):
        if named in _COSTS:
            raise OnavError(
                f"reinforce.reward is {named}, of which less is better. Give it a weight below 0, "
                f"as in {{success: 1, {named}: -0.01}}."
            )
        named = {"class_path": named} if "." in named else {named: 1}
    if "class_path" in named:
        return with_defaults(named, Reward)
    weights = convert(named, dict[str, float], "reinforce.reward")
    if not (any(weights.values()) and all(map(math.isfinite, weights.values()))):
        raise OnavError("reinforce.reward needs finite weights, of which one at least is not 0.")
    return weights


def _score(scores: Mapping[str, float], name: str) -> float:
    if name not in scores:
        hint = did_you_mean(name, scores)
        raise OnavError(f"reinforce.reward: these episodes have no score {name}. {hint}")
    return scores[name]
