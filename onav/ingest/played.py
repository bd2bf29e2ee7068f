"""An episode that has been played, as a recording's files and its dataset get it."""

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from onav.formats.codecs import CompressedFrames
from onav.formats.manifest import DISTANCES, PROBABILITIES
from onav.sim.environment import Environment
from onav.spec.actions import Action, Decision
from onav.spec.episode import Demonstration, Episode, Outcome


@dataclass
class Played:
    """One play of the episode at a `position` in its file. It is filled in as it goes."""

    position: int
    frames: dict[str, CompressedFrames]
    decisions: list[Decision] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)
    """A rollout has the distance to its goal after each step, and at its end a `reward`."""
    reward: float | None = None
    environment: Environment = field(init=False)
    """It is set when the episode has ended."""

    @property
    def corrected_steps(self) -> int:
        return sum(decision.label is not None for decision in self.decisions)

    def as_written(self) -> dict[str, Any]:
        """Return what it adds to its episode in the file, in Habitat-Web's format.

        The steps begin with a dummy STOP.
        """
        steps = []
        actions = [Action.STOP, *self.environment.actions]
        labels = [None, *(decision.label for decision in self.decisions)]
        for action, label, pose in zip(actions, labels, self.environment.poses, strict=True):
            state = {"position": pose.position, "rotation": pose.rotation}
            step = {"action": Action(action).name, "agent_state": state}
            if label is not None:
                step["label"] = Action(label).name
            steps.append(step)
        return {"reference_replay": msgspec.Raw(msgspec.json.encode(steps))}

    def as_episode(self, is_relabelled: bool) -> Episode:
        """Return the episode with its demonstration, as that would be read from the file."""
        environment = self.environment
        actions = np.array(environment.actions, np.int8)
        labels = actions.copy()
        for step, decision in enumerate(self.decisions):
            if decision.label is not None:
                labels[step] = decision.label
        poses = np.array([(*pose.position, *pose.rotation) for pose in environment.poses[1:]])
        shown = Demonstration(actions, labels, poses, is_relabelled=is_relabelled)
        if self.reward is not None:
            outcome = Outcome(group=self.position, reward=self.reward)
            shown = replace(shown, outcome=outcome, of_play=self._arrays_of_rollout())
        return replace(environment.episode, demonstration=shown)

    def _arrays_of_rollout(self) -> dict[str, np.ndarray]:
        distances = np.array([self.environment.start_distance, *self.distances[:-1]], np.float32)
        is_known = np.isfinite(distances)  # Where no way leads to the goal, it is far.
        distances[~is_known] = distances[is_known].max(initial=0)
        arrays = {DISTANCES: distances}
        rows = [decision.probabilities for decision in self.decisions]
        if all(row is not None for row in rows):
            arrays[PROBABILITIES] = np.array(rows, np.float32)
        return arrays
