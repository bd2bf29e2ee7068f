"""Stepping a policy through several episodes at once. Needs no simulator."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch

from onav.acting.odometry import OdometryCheck
from onav.acting.stepping import PolicyStep, ReplayedPolicyStep
from onav.data.batch import Steps, collate
from onav.data.pipeline import History, Pipeline, assemble
from onav.encoders.perception import Perception
from onav.policies.policy import Policy
from onav.spec.acting_options import ActingOptions
from onav.spec.actions import BODY_ACTIONS, Action, Decision
from onav.spec.sensors import Observation, Odometry, was_blocked
from onav.spec.streams import HEIGHT
from onav.support.errors import OnavError


@dataclass
class _Lane:
    goal: int
    random: np.random.Generator
    forbidden: list[Action]
    index: int = 0
    last_action: int = -1
    last_odometry: Odometry | None = None
    history: History = field(default_factory=dict)
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0))


class PolicyRunner:
    """Batches always have `lanes` rows, so an episode's rounding does not depend on the others."""

    def __init__(
        self,
        policy: Policy,
        perception: Perception,
        pipeline: Pipeline,
        heuristics: ActingOptions,
        lanes: int,
        odometry_check: OdometryCheck | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        """`odometry_check` is for poses that do not come from onav's own simulator."""
        self._odometry_check = odometry_check
        self._policy, self._perception, self._heuristics = policy, perception, heuristics
        self._width, self._lanes = lanes, dict[int, _Lane]()
        self._advance = (ReplayedPolicyStep if cuda_graphs else PolicyStep)(policy, lanes)
        self._idle = Observation(perception.blank_frames(), (0.0, 0.0), 0.0)
        self._pipeline, read = pipeline, {name: pipeline.streams[name] for name in pipeline.inputs}
        self._idle_row = {name: np.zeros((1, *s.shape), s.dtype) for name, s in read.items()}
        self._to_clear: set[int] = set()
        self._rows = {goal: row for row, goal in enumerate(policy.spec.goals)}

    def reset(
        self, lane: int, goal: str, seed: int, actions: Collection[Action] = tuple(Action)
    ) -> None:
        """`actions` are the task's. A policy that reads text needs no row for the goal."""
        forbidden = [action for action in Action if action not in actions]
        self._lanes[lane] = _Lane(self._rows.get(goal, 0), np.random.default_rng(seed), forbidden)
        self._to_clear.add(lane)

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision]:
        moving = {}
        for number, observation in observations.items():
            lane, odometry = self._lanes[number], (observation.gps, observation.compass)
            # The policy never saw a blocked step in training, so it is not shown one.
            if not (self._heuristics.mask_blocked and self._mask_if_blocked(lane, odometry)):
                moving[number] = observation
            lane.last_odometry = odometry
        if moving:
            self._step(moving)
        return {number: self._choose(self._lanes[number]) for number in observations}

    def logits(self, lane: int) -> np.ndarray:
        """[6], from which its last action was chosen."""
        return self._lanes[lane].logits

    def overrule(self, lane: int, action: int) -> None:
        """This action is taken in place of the one that `decide` gave."""
        self._lanes[lane].last_action = action

    def _mask_if_blocked(self, lane: _Lane, odometry: Odometry) -> bool:
        action, tolerance = lane.last_action, self._heuristics.odometry_tolerance
        if lane.last_odometry is None or action not in BODY_ACTIONS:
            return False
        blocked = was_blocked(action, lane.last_odometry, odometry, tolerance)
        if blocked:
            lane.logits[action] = -np.inf
        if self._odometry_check is None:
            return blocked
        return self._odometry_check.confirms(blocked, action, lane.logits)

    @torch.no_grad()
    def _step(self, moving: dict[int, Observation]) -> None:
        for number in self._to_clear:
            self._advance.clear(number)
        self._to_clear.clear()
        logits = self._advance(self._batch(moving), moving).cpu().numpy().astype(np.float64)
        if not np.isfinite(logits[list(moving)]).all():
            lacks_pose = any(np.isnan(seen.compass) for seen in moving.values())
            cure = "If it reads the pose, give it gps and compass." * lacks_pose
            raise OnavError(
                f"The policy's logits are not finite. {cure or 'Check its inputs and weights.'}"
            )
        for number in moving:
            logits[number, self._lanes[number].forbidden] = -np.inf
            self._lanes[number].logits = logits[number]
            self._lanes[number].index += 1

    def _batch(self, moving: dict[int, Observation]) -> Steps:
        limit = self._policy.spec.max_steps
        if not self._policy.recurrent and any(self._lanes[n].index >= limit for n in moving):
            raise OnavError(f"This policy remembers at most {limit} steps. Start a new episode.")
        seen = [moving.get(number, self._idle) for number in range(self._width)]
        frames = [observation.frames for observation in seen]
        encoded = self._perception.encode(frames, self._heuristics.compress_frames)
        rows = []
        for number, observation in enumerate(seen):
            lane, row = self._lanes.get(number), self._idle_row
            if lane and number in moving:
                streams = {name: array[number : number + 1] for name, array in encoded.items()}
                if self._pipeline.reads_height:
                    streams[HEIGHT] = np.array([observation.height], np.float32)
                pose = ([observation.gps], [observation.compass])
                step = assemble(streams, *pose, lane.goal, [lane.last_action])
                row = self._pipeline.step(step, lane.history)
            # An idle lane writes into a transformer's cache too, at the slot that comes next.
            index = (
                0 if lane is None else min(lane.index, math.inf if number in moving else limit - 1)
            )
            rows.append(row | {"index": np.array([index], np.int64)})
        return collate(rows, [""] * len(rows), self._pipeline.inputs).to(self._advance.device).steps

    def _choose(self, lane: _Lane) -> Decision:
        odds = np.exp((lane.logits - lane.logits.max()) / self._heuristics.temperature)
        probabilities = odds / odds.sum()
        if self._heuristics.sample:
            lane.last_action = int(lane.random.choice(len(odds), p=probabilities))
        else:
            lane.last_action = int(odds.argmax())
        return Decision(lane.last_action, probabilities=probabilities)
