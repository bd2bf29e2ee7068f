"""`onav.load_agent`: a trained policy as an agent that takes habitat-lab's observations."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onav.encoders.devices import tf32
from onav.encoders.perception import Perception
from onav.inference.folder import SavedPolicy, load_policy
from onav.inference.heuristics import Heuristics, OdometryCheck
from onav.inference.runner import PolicyRunner
from onav.spec.sensors import EXACT_ODOMETRY, Frames, Observation, Odometry
from onav.support.errors import OnavError, did_you_mean
from onav.support.fingerprints import stable_seed
from onav.tasks.split import read_split


class Agent:
    """Made by `load_agent`."""

    def __init__(
        self,
        saved: SavedPolicy,
        heuristics: Heuristics,
        goal_table: Mapping[str, int] | None,
        device: torch.device,
        seed: int,
    ) -> None:
        self.goals = saved.card.goals
        """The names of what it was trained to find."""
        self._inputs, self._goal_table, self._seed = saved.card.inputs, goal_table, seed
        policy = saved.build().to(device)
        streams = policy.tokens.stream_names
        self.observation_names = (*streams, *(("gps", "compass") if policy.reads_pose else ()))
        """What `act` must be given."""
        perception = Perception.stored(self._inputs, saved.folder, only=streams).to(device)
        self._runner = PolicyRunner(policy, perception, heuristics, 1, OdometryCheck())
        self._episodes, self._has_goal = 0, False

    def reset(self, goal: str | int | None = None) -> None:
        """Begin an episode. Without a goal, the first observation's `objectgoal` gives it."""
        self._episodes += 1
        self._has_goal = False
        if goal is not None:
            self._runner.reset(0, self._goal_name(goal), stable_seed(self._seed, self._episodes))
            self._has_goal = True

    def act(self, observations: Mapping[str, Any]) -> int:
        """The action, 0 to 5, for `rgb`, `depth`, `gps` and `compass` as habitat-lab gives them.

        Only those in `observation_names` are needed. Without a pose, no action is masked.
        """
        if not self._has_goal:
            if "objectgoal" not in observations:
                raise OnavError("The agent has no goal. Call reset(goal=NAME) before act.")
            self.reset(int(_array(observations, "objectgoal", (1,))[0]))
        observation = Observation(self._frames(observations), *self._odometry(observations))
        with tf32(False):
            return self._runner.decide({0: observation})[0].action

    def _goal_name(self, goal: str | int) -> str:
        if not isinstance(goal, str):
            if self._goal_table is None:
                raise OnavError(
                    f"Goal {goal} means different things in different datasets. Give its name, or "
                    "give load_agent a goal_table: the episode file, or its table of names to ids."
                )
            names = [name for name, number in self._goal_table.items() if number == goal]
            if len(names) != 1:
                raise OnavError(f"The goal table has {len(names)} names for the id {goal}.")
            goal = names[0]
        if goal not in self.goals:
            raise OnavError(
                f"The policy was not trained to find {goal}. {did_you_mean(goal, self.goals)}"
            )
        return goal

    def _odometry(self, observations: Mapping[str, Any]) -> Odometry:
        is_given = all(observations.get(name) is not None for name in ("gps", "compass"))
        if not (is_given or "gps" in self.observation_names):
            return (math.nan, math.nan), math.nan
        forward, right = _array(observations, "gps", (2,)).tolist()
        return (forward, right), float(_array(observations, "compass", (1,))[0])

    def _frames(self, observations: Mapping[str, Any]) -> Frames:
        camera, frames = self._inputs.protocol.camera, Frames()
        if "rgb" in self.observation_names:
            frames["rgb"] = _array(observations, "rgb", (camera.height, camera.width, 3))
            if frames["rgb"].dtype != np.uint8:
                raise OnavError(f"rgb must be uint8, not {frames['rgb'].dtype}.")
        if "depth" in self.observation_names:
            depth = _array(observations, "depth", (camera.height, camera.width, 1))[..., 0]
            if depth.min() < 0 or depth.max() > 1:
                raise OnavError(
                    f"depth must be clipped to {camera.min_depth} to {camera.max_depth} m and "
                    f"scaled to 0 to 1, but it runs from {depth.min():g} to {depth.max():g}."
                )
            frames["depth"] = depth.astype(np.float32)
        return frames


def _array(observations: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if observations.get(name) is None:
        given = ", ".join(key for key, value in observations.items() if value is not None)
        raise OnavError(f"The policy reads {name}, and the observations have only {given}.")
    array = np.asarray(observations[name])
    array = array[..., None] if (*array.shape, 1) == shape else array
    if array.shape != shape:
        raise OnavError(f"The policy was trained on {name} of shape {shape}, not {array.shape}.")
    if not np.isfinite(array).all():
        raise OnavError(f"{name} holds values that are not finite.")
    return array


def load_agent(
    path: str | Path,
    *,
    goal_table: Mapping[str, int] | str | Path | None = None,
    device: str = "cpu",
    sample: bool = False,
    temperature: float = 1.0,
    seed: int = 0,
    mask_blocked: bool | None = None,
    odometry_tolerance: float = EXACT_ODOMETRY,
) -> Agent:
    """Load a policy folder, run folder or checkpoint for acting.

    `goal_table`, or the episode file that holds it, is needed only for goals given as integers.
    `mask_blocked` defaults to whether blocked steps were removed from the training data.
    """
    saved = load_policy(Path(path))
    if isinstance(goal_table, str | Path):
        goal_table = read_split(Path(goal_table), limit=1).goal_table
    masked = saved.card.inputs.blocked_steps_removed if mask_blocked is None else mask_blocked
    heuristics = Heuristics(sample, masked, odometry_tolerance, temperature)
    return Agent(saved, heuristics, goal_table, torch.device(device), seed)
