"""Stepping a policy through several episodes at once. Needs no simulator."""

from dataclasses import dataclass, field

import numpy as np
import torch

from onav.data.batch import Steps
from onav.data.trail import TRAIL_WIDTH, short_moves, trail
from onav.encoders.perception import Perception
from onav.inference.heuristics import Heuristics, OdometryCheck
from onav.policies.policy import Policy
from onav.spec.actions import BODY_ACTIONS, Decision
from onav.spec.sensors import Observation, Odometry, was_blocked
from onav.support.errors import OnavError


@dataclass
class _Lane:
    goal: int
    random: np.random.Generator
    index: int = 0
    last_action: int = -1
    last_odometry: Odometry | None = None
    path: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    """GPS, compass and the previous action at each step that the policy was shown."""
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0))


class PolicyRunner:
    """Batches always have `lanes` rows, so an episode's rounding does not depend on the others."""

    def __init__(
        self,
        policy: Policy,
        perception: Perception,
        heuristics: Heuristics,
        lanes: int,
        odometry_check: OdometryCheck | None = None,
    ) -> None:
        """`odometry_check` is for poses that do not come from onav's own simulator."""
        self._odometry_check = odometry_check
        self._policy, self._perception, self._heuristics = policy, perception, heuristics
        self._width, self._lanes = lanes, dict[int, _Lane]()
        self._device = next(policy.parameters()).device
        self._idle = Observation(perception.blank_frames(), (0.0, 0.0), 0.0)
        with torch.no_grad():
            self._fresh = policy.initial_memory(1)
            self._memory = tuple(part.repeat_interleave(lanes, dim=0) for part in self._fresh)
        self._to_clear: set[int] = set()

    def reset(self, lane: int, goal: str, seed: int) -> None:
        self._lanes[lane] = _Lane(self._policy.spec.goals.index(goal), np.random.default_rng(seed))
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
            for part, fresh in zip(self._memory, self._fresh, strict=True):
                part[number] = fresh[0]
        self._to_clear.clear()
        output = self._policy(self._batch(moving), self._memory)
        rows = torch.tensor(list(moving), device=self._device)
        for part, updated in zip(self._memory, output.recall.memory, strict=True):
            if updated is not part:  # A cache is written in place, at a slot not yet in use.
                part[rows] = updated[rows]
        logits = output.logits[:, 0].cpu().numpy().astype(np.float64)
        if not np.isfinite(logits[list(moving)]).all():
            lacks_pose = any(np.isnan(seen.compass) for seen in moving.values())
            cure = "If it reads the pose, give it gps and compass." * lacks_pose
            raise OnavError(
                f"The policy's logits are not finite. {cure or 'Check its inputs and weights.'}"
            )
        for number in moving:
            self._lanes[number].logits = logits[number]
            self._lanes[number].index += 1

    def _batch(self, moving: dict[int, Observation]) -> Steps:
        limit = self._policy.spec.max_steps
        if not self._policy.recurrent and any(self._lanes[n].index >= limit for n in moving):
            raise OnavError(f"This policy remembers at most {limit} steps. Start a new episode.")
        seen = [moving.get(number, self._idle) for number in range(self._width)]
        numbers = np.zeros((3, self._width), np.int64)
        for number, lane in self._lanes.items():
            index = lane.index if number in moving else min(lane.index, limit - 1)
            numbers[:, number] = (lane.goal, lane.last_action + 1, index)

        def column(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array[:, None]).to(self._device)  # [lanes, 1, ...]

        encoded = self._perception.encode([observation.frames for observation in seen])
        return Steps(
            streams={str(name): column(array) for name, array in encoded.items()},
            gps=column(np.array([observation.gps for observation in seen], np.float32)),
            compass=column(np.array([observation.compass for observation in seen], np.float32)),
            goal=column(numbers[0]),
            previous_action=column(numbers[1]),
            index=column(numbers[2]),
            lengths=(1,) * self._width,
            trail=column(self._extend_trails(moving)) if self._policy.tokens.uses_trail else None,
        )

    def _extend_trails(self, moving: dict[int, Observation]) -> np.ndarray:
        trails = np.zeros((self._width, TRAIL_WIDTH), np.float32)
        for number, observation in moving.items():
            lane = self._lanes[number]
            now = [(*observation.gps, observation.compass, lane.last_action)]
            path = lane.path = np.concatenate([lane.path, now])
            collided = short_moves(path[:, :2], path[1:, 3], self._policy.spec.forward_step)
            trails[number] = trail(path[:, :2], path[:, 2], collided, first=len(path) - 1)[0]
        return trails

    def _choose(self, lane: _Lane) -> Decision:
        odds = np.exp((lane.logits - lane.logits.max()) / self._heuristics.temperature)
        probabilities = odds / odds.sum()
        if self._heuristics.sample:
            lane.last_action = int(lane.random.choice(len(odds), p=probabilities))
        else:
            lane.last_action = int(odds.argmax())
        return Decision(lane.last_action, probabilities=probabilities)
