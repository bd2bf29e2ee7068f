"""Stepping a policy through several episodes at once. It needs no simulator."""

import copy
import math
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from onav.acting.cuda_graph import ReplayedPolicyStep
from onav.acting.odometry import OdometryCheck
from onav.acting.proposals import PolicyStep, blank_step
from onav.data.batch import Steps
from onav.data.collator import collate
from onav.data.pipeline import History, Pipeline, assemble
from onav.encoders.devices import generator_of, is_gpu
from onav.encoders.perception import Perception
from onav.policies.base import BasePolicy
from onav.spec.acting_options import ActingOptions
from onav.spec.actions import BODY_ACTIONS, Action, Decision
from onav.spec.motions import as_previous_action, motion_in
from onav.spec.sensors import Frames, Observation, Odometry, was_blocked
from onav.spec.streams import HEIGHT, NOISE, Arrays
from onav.support.errors import OnavError


class Received(NamedTuple):
    """One step on its way to a policy."""

    frames: Frames
    """What the cameras and the sensors gave."""
    streams: Arrays
    """What a dataset would store of that, [1, ...] each."""
    inputs: Arrays
    """What the transforms made of those, which is what the policy read."""


@dataclass
class _Lane:
    """One episode in progress."""

    goal: int
    random: np.random.Generator
    torch_seed: int
    forbidden: list[Action]
    index: int = 0
    has_looked: bool = True
    """It is False if the last action was taken at a step that the policy skipped."""
    last_action: int = -1
    last_odometry: Odometry | None = None
    history: History = field(default_factory=dict)
    proposed: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The policy's proposal for this step: logits [6], an action, or a motion [K, 4]."""
    ahead: deque[np.ndarray] = field(default_factory=deque)
    """These are its proposals for the steps that follow."""
    received: Received | None = None


class PolicyRunner:
    """A runner turns observations into a policy's actions, for an actor or for an `Agent`.

    Its batches always have `lanes` rows, so no episode's rounding depends on the others. An
    `odometry_check` is for poses that do not come from onav's own simulator.
    """

    def __init__(
        self,
        policy: BasePolicy,
        perception: Perception,
        pipeline: Pipeline,
        options: ActingOptions,
        lanes: int,
        odometry_check: OdometryCheck | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self._policy = policy
        self._perception = perception
        self._pipeline = pipeline
        self._options = options
        self._odometry_check = odometry_check
        self._skips_steps = max(policy.look_strides) > 1
        is_on_gpu = is_gpu(next(policy.parameters()).device)
        stepper = ReplayedPolicyStep if cuda_graphs and is_on_gpu else PolicyStep
        self._advance = stepper(policy, lanes, options.agent_options)

        self._lane_count = lanes
        self._lanes: dict[int, _Lane] = {}
        self._to_clear: set[int] = set()
        self._idle_observation = Observation(perception.blank_frames(), (0.0, 0.0), 0.0)
        self._idle_inputs = blank_step(pipeline, policy)
        self._goal_rows = {goal: row for row, goal in enumerate(policy.spec.goals)}

    def reset(
        self,
        lane: int,
        goal: str,
        seed: int | np.random.Generator,
        actions: Collection[Action] = tuple(Action),
    ) -> None:
        """Begin an episode in which the policy may take these `actions`."""
        goal_row = self._goal_rows.get(goal, 0)  # A policy that reads text needs no row for it.
        forbidden = [action for action in Action if action not in actions]
        random = np.random.default_rng(seed)
        torch_seed = int(copy.deepcopy(random).integers(2**31))  # It draws nothing from `random`.
        self._lanes[lane] = _Lane(goal_row, random, torch_seed, forbidden)
        self._to_clear.add(lane)

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision]:
        """Return the next actions of some of the lanes that have an observation.

        That is all of them, unless some are within a chunk whose steps the policy skips. The
        others then wait, so that the policy is asked for all at once.
        """
        in_chunks = [n for n, seen in observations.items() if self._stays_in_chunk(n, seen)]
        deciding = in_chunks or list(observations)
        moving = {}
        blocked_unseen = []
        for number in deciding:
            lane = self._lanes[number]
            observation = observations[number]
            odometry = (observation.gps, observation.compass)
            is_masked = self._options.mask_blocked
            if in_chunks:
                lane.proposed = lane.ahead.popleft()
            # The policy never saw a blocked step in training, so it is not shown one.
            elif not (is_masked and lane.has_looked and self._mask_if_blocked(lane, odometry)):
                moving[number] = observation
                if is_masked and not lane.has_looked and self._was_blocked(lane, odometry):
                    blocked_unseen.append(lane)
            lane.has_looked = not in_chunks
            lane.last_odometry = odometry
        if moving:
            self._step(moving)
        for lane in blocked_unseen:
            lane.proposed[lane.last_action] = -np.inf
            lane.ahead.clear()
        return {number: self._choose(self._lanes[number]) for number in deciding}

    def _stays_in_chunk(self, number: int, seen: Observation) -> bool:
        """Return True if the policy is spared this step. It looks when blocked, and before STOP."""
        lane = self._lanes[number]
        if not (self._skips_steps and lane.ahead):
            return False
        if self._advance.kind == "logits":
            would_stop = lane.ahead[0].argmax() == Action.STOP
            lane.ahead[0][Action.STOP] = -np.inf
        else:
            would_stop = lane.ahead[0] == Action.STOP
        if would_stop or self._was_blocked(lane, (seen.gps, seen.compass)):
            lane.ahead.clear()
        return bool(lane.ahead)

    def is_full(self, lane: int) -> bool:
        """Return True if the policy can remember no further step of this episode."""
        return not self._policy.recurrent and self._lanes[lane].index >= self._policy.spec.max_steps

    def proposed(self, lane: int) -> np.ndarray:
        """Return the logits [6] that a lane's last action was chosen from, or else that action."""
        return self._lanes[lane].proposed

    def received(self, lane: int) -> Received | None:
        """Return the last step of a lane that the policy was shown."""
        return self._lanes[lane].received

    def overrule(self, lane: int, action: int) -> None:
        """Note that `action` is taken in place of the one that `decide` gave."""
        overruled = self._lanes[lane]
        if action != overruled.last_action:
            overruled.ahead.clear()
        overruled.last_action = action

    def _was_blocked(self, lane: _Lane, odometry: Odometry) -> bool:
        before = lane.last_odometry
        tolerance = self._options.odometry_tolerance
        return before is not None and was_blocked(lane.last_action, before, odometry, tolerance)

    def _mask_if_blocked(self, lane: _Lane, odometry: Odometry) -> bool:
        """Return True if the last action was blocked, after ruling it out for the next try."""
        action = lane.last_action
        if action not in BODY_ACTIONS:
            return False
        is_blocked = self._was_blocked(lane, odometry)
        if is_blocked:
            lane.proposed[action] = -np.inf
            lane.ahead.clear()
        if self._odometry_check is None:
            return is_blocked
        return self._odometry_check.confirms(is_blocked, action, lane.proposed)

    @torch.inference_mode()
    def _step(self, moving: dict[int, Observation]) -> None:
        """Show the policy one step of the lanes that have moved, and note what it proposes."""
        for number in self._to_clear:
            self._advance.clear(number)
        self._to_clear.clear()
        steps = self._batch(moving)
        waiting = self._lanes.keys() - moving.keys()
        with self._seeded(moving):
            proposals = self._advance(steps, waiting).cpu()
        if proposals.is_floating_point():
            proposals = proposals.double()
        for number, observation in moving.items():
            lane = self._lanes[number]
            if not lane.ahead:
                lane.ahead.extend(self._for_each_step(proposals[number].numpy(), lane, observation))
            lane.proposed = lane.ahead.popleft()
            lane.index += 1

    def _for_each_step(self, proposal: np.ndarray, lane: _Lane, seen: Observation) -> np.ndarray:
        """Return logits [K, 6] without forbidden actions, allowed actions [K], or one motion."""
        kind = self._advance.kind
        if kind == "actions":
            allowed = [int(action) for action in Action if action not in lane.forbidden]
            if not np.isin(proposal, allowed).all():
                raise OnavError(f"The policy proposed {proposal.tolist()}. The task has {allowed}.")
            return proposal
        if not np.isfinite(proposal).all():
            cure = "Check its inputs and weights."
            if np.isnan(seen.compass):
                cure = "If it reads the pose, give it gps and compass."
            raise OnavError(f"The policy's {kind} are not finite. {cure}")
        if kind != "logits":
            return proposal[None]
        logits = proposal.copy()
        logits[:, lane.forbidden] = -np.inf
        return logits

    @contextmanager
    def _seeded(self, moving: Collection[int]) -> Iterator[None]:
        """Let whatever the policy draws from torch follow from its episodes' seeds and steps."""
        lanes = [self._lanes[number] for number in moving]
        seed = sum(lane.torch_seed + lane.index for lane in lanes)
        generator = generator_of(self._advance.device)
        callers_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(callers_state)

    def _batch(self, moving: dict[int, Observation]) -> Steps:
        limit = self._policy.spec.max_steps
        if any(map(self.is_full, moving)):
            raise OnavError(f"This policy remembers at most {limit} steps. Start a new episode.")

        seen = [moving.get(number, self._idle_observation) for number in range(self._lane_count)]
        frames = [observation.frames for observation in seen]
        encoded = self._perception.encode(frames, self._options.compress_frames)
        rows = []
        for number, observation in enumerate(seen):
            lane = self._lanes.get(number)
            if lane is not None and number in moving:
                streams = {name: array[number : number + 1] for name, array in encoded.items()}
                rows.append(self._inputs(lane, observation, streams))
            else:
                # A waiting lane is stepped too, at the index that comes next for it. One that has
                # had no episode is not shown a first step, at which a policy may do much more.
                slot = min(lane.index if lane else 1, limit - 1)
                rows.append(self._idle_inputs | {"index": np.array([slot], np.int64)})
        return collate(rows, [""] * len(rows)).to(self._advance.device).steps

    def _inputs(self, lane: _Lane, observation: Observation, streams: Arrays) -> Arrays:
        """Return what the policy reads of one step, from the streams that were perceived."""
        if self._pipeline.reads_height:
            streams[HEIGHT] = np.array([observation.height], np.float32)
        step = assemble(
            streams, [observation.gps], [observation.compass], lane.goal, [lane.last_action]
        )
        inputs = self._pipeline.step(step, lane.history)
        lane.received = Received(observation.frames, streams, inputs)
        if self._policy.noise_shape:
            inputs[NOISE] = lane.random.standard_normal((1, *self._policy.noise_shape), np.float32)
        return inputs | {"index": np.array([lane.index], np.int64)}

    def _choose(self, lane: _Lane) -> Decision:
        kind = self._advance.kind
        if kind in ("waypoints", "velocities"):
            motion = motion_in(kind, lane.proposed)
            protocol = self._pipeline.protocol
            turn = math.radians(protocol.turn_degrees)
            lane.last_action = as_previous_action(motion, protocol.forward_step, turn)
            return Decision(motion)
        if kind == "actions":
            lane.last_action = int(lane.proposed)
            return Decision(lane.last_action)
        odds = np.exp((lane.proposed - lane.proposed.max()) / self._options.temperature)
        probabilities = odds / odds.sum()
        if self._options.sample:
            lane.last_action = int(lane.random.choice(len(odds), p=probabilities))
        else:
            lane.last_action = int(odds.argmax())
        return Decision(lane.last_action, probabilities=probabilities)
