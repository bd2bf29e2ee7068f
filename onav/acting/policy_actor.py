"""The actor for a trained policy, and the checks that the policy suits what it is to play."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.acting.known_goals import KnownGoals, with_rows
from onav.acting.options import acting_options
from onav.acting.proposals import first_proposal
from onav.acting.runner import PolicyRunner, Received
from onav.data.pipeline import Pipeline
from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.jobs.outputs import code_sources
from onav.policies.base import BasePolicy
from onav.policies.building import code_of_policy, pipeline_of
from onav.policies.saved import SavedPolicy, load_policy
from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Devices
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.spec.streams import as_stream, as_text, goal_streams
from onav.support.components import code_of
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.tasks.split import Split
from onav.tasks.task import in_words, sensors_of, task_of


class PolicyActor(Actor):
    """An actor that steps a trained policy through all its lanes in one batch.

    Args:
        path: The policy's path, from which each worker loads it.
        saved: The policy that is there now.
        split: The episodes that it is to play.
        lanes: The number of episodes that it plays at once.
        asked: The user's arguments for `acting_options`.
        insist: Go on with a camera, body or goal that the policy was not trained for. It is None
            for a command that has no such option.
        goal_vectors: A file with the vectors of further goals.
        learns_goals: Accept any goal, since the episodes are played to teach it.
    """

    is_trained = True

    def __init__(
        self,
        path: Path,
        saved: SavedPolicy,
        split: Split,
        lanes: int,
        asked: Mapping[str, Any],
        *,
        insist: bool | None = False,
        goal_vectors: str | Path | None = None,
        learns_goals: bool = False,
    ) -> None:
        self.lanes = lanes
        self.identity = saved.fingerprint
        self.card = saved.card
        self._path = path
        self._protocol = split.protocol

        known = KnownGoals(saved.card, saved.new_vectors(goal_vectors))
        policy = saved.build()
        known.look_at(policy)
        self.options = acting_options(saved.card, policy, **asked)
        self.settings = {"acting": self.options.shared(), "lanes": lanes}

        goals = sorted({episode.goal_name for episode in split.episodes})
        self.unseen_goals = [goal for goal in goals if not known.was_trained_on(goal)]
        self._new_goals = known.without_rows(goals)
        self._vectors = {
            goal: known.vectors[goal].tolist() for goal in self._new_goals if goal in known.vectors
        }

        # Whatever is wrong fails here, and not in every worker.
        pipeline = pipeline_of(saved.card, policy)
        self._streams = pipeline.needs
        if policy.proposes_actions or asked.get("agent_options"):
            proposal = first_proposal(policy, pipeline, self.options.agent_options)
            if proposal.velocities is not None:
                self._protocol.required_velocity_control()
        perception = Perception.stored(saved.card.inputs, saved.folder, only=self._streams)
        perception.require_readable(split.texts)
        policy.check_texts(split.texts)
        trained = self._protocol_in_training()
        sensors = saved.card.inputs.sensor_suite(self._streams, trained)
        self._frames = perception.frame_names | sensors.needs
        sought = [] if learns_goals else distinct_goals(goals)
        self.untrained_for = self._check_fit(trained, known, sought, insist)
        if not (policy.recurrent or self._protocol.velocity_control):
            self._require_enough_memory()
        self.sources = self._sources(perception.encoders)

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return self._frames

    def prepare(self, devices: Devices) -> None:
        saved = load_policy(self._path)
        if saved.fingerprint != self.identity:
            raise OnavError(f"{self._path} changed while it was in use. Name a snapshot.")
        inputs = self.card.inputs
        device = device_of(devices.model)
        vectors = {goal: torch.tensor(vector) for goal, vector in self._vectors.items()}
        policy, self._pipeline = with_rows(saved, self._new_goals, vectors)
        self._policy = policy.to(device)
        perception = Perception.stored(inputs, saved.folder, self._protocol, only=self._streams)
        self._perception = perception.to(device)
        self._cuda_graphs = devices.cuda_graphs
        self._goal_names = GoalNames(policy.spec.goals)
        self._actions = self.card.allowed_actions(task_of(self._protocol).actions)
        self.suite = inputs.sensor_suite(self._streams, self._protocol)
        streams = self.suite.streams
        self._texts = {name: streams[name] for name in goal_streams(streams, "text")}

    @contextmanager
    def playing(self, overlap: bool = False) -> Iterator[Sequence[Actor]]:
        actors = [self]
        if overlap and self.lanes % 2 == 0:
            actors = [copy.copy(self), copy.copy(self)]
        lanes = self.lanes // len(actors)
        with reproducible_inference():
            for actor in actors:
                actor._start_afresh(lanes)
            yield actors

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        goal = environment.episode.goal
        name = self._goal_names.spelling(goal.name)
        self._runner.reset(lane, name, randomness.generator, self._actions)
        self._spellings.pop(lane, None)
        if name != goal.name and not goal.text:
            self._spellings[lane] = (in_words(goal.name), in_words(name))

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        # Under these rules, the protocol's steps do not say how often the policy is asked.
        if self._protocol.velocity_control or self._protocol.looks == "free":
            full = list(filter(self._runner.is_full, observations))
            if full:
                return dict.fromkeys(full)
        shown = {lane: self._respelt(lane, seen) for lane, seen in observations.items()}
        return dict(self._runner.decide(shown))

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:
        self._runner.overrule(lane, action)

    def received(self, lane: int) -> Received | None:
        """Return the last step of a lane that the policy was shown."""
        return self._runner.received(lane)

    @property
    def parts(self) -> tuple[BasePolicy, Perception, Pipeline]:
        """Return what `prepare` has loaded."""
        return self._policy, self._perception, self._pipeline

    def _start_afresh(self, lanes: int) -> None:
        self.lanes = lanes
        self._spellings: dict[int, tuple[str, str]] = {}
        self._runner = PolicyRunner(
            self._policy,
            self._perception,
            self._pipeline,
            self.options,
            lanes,
            cuda_graphs=self._cuda_graphs,
        )

    def _respelt(self, lane: int, seen: Observation) -> Observation:
        """Spell a text that is the goal's name as the policy's training data did."""
        if lane not in self._spellings:
            return seen
        written, learned = self._spellings[lane]
        frames = dict(seen.frames)
        for name, stream in self._texts.items():
            if as_text(frames[name]) == written:
                frames[name] = as_stream(learned, stream, (), "The goal")
        return replace(seen, frames=frames)

    def _protocol_in_training(self) -> Protocol:
        for protocol in self.card.inputs.protocols:
            if protocol.task == self._protocol.task:
                return protocol
        return self.card.inputs.protocol

    def _check_fit(
        self, trained: Protocol, known: KnownGoals, goals: Sequence[str], insist: bool | None
    ) -> list[str]:
        """Return the ways in which this is unlike training, which only `insist` lets pass."""
        now = _embodiment(self._protocol, self._frames)
        then = _embodiment(trained, self._frames)
        mismatches = list_differences(then, now, "in training", "now")
        of_task = self.card.inputs.streams_of_task(trained).intersection(self._streams)
        shown = sensors_of(self._protocol, {}, of_task).streams
        for name in sorted(of_task - shown.keys()):
            mismatches += f"\n  the task has no {name}, so the policy reads zeros"
        for objection in filter(None, map(known.objection_to, goals)):
            mismatches += f"\n  {objection}"
        if not mismatches:
            return []

        details = mismatches
        if not all(map(known.has_learned, goals)):
            cure = "For that, train with a text encoder in encoders.goal_text"
            if self.card.goal_vector_size:
                cure = "Name their vectors in --goal_vectors"
            details += (
                f"\n  Such goals all get the mean of the others, which is not zero-shot. {cure}."
            )
        if not insist:
            cure = "Name other episodes" if insist is None else "To go on, pass --insist"
            raise OnavError(f"{self._path} was not trained for this. {cure}.{details}")
        log.warning(f"{self._path} is run on what it was not trained for:{details}")
        return [line.strip() for line in mismatches.splitlines() if line]

    def _require_enough_memory(self) -> None:
        remembered = self.card.inputs.max_steps
        if self._protocol.max_steps > remembered:
            raise OnavError(
                f"{self._path} remembers at most {remembered} steps, and the protocol allows "
                f"{self._protocol.max_steps}. Lower its max_steps."
            )

    def _sources(self, encoded: Iterable[str]) -> dict[str, str]:
        inputs = self.card.inputs
        components = [inputs.encoders[name].options for name in encoded]
        components += [sensor for name, sensor in inputs.sensors.items() if name in self._streams]
        sources = code_sources(code_of_policy(self.card) | code_of(components))
        if self._vectors:
            sources["goal_vectors: those of unseen goals"] = fingerprint(self._vectors)
        return sources


def _embodiment(protocol: Protocol, frames: Collection[str]) -> dict[str, object]:
    """Return the parts of a protocol that matter to a policy which reads these frames."""
    sources = map(protocol.source_of, frames)
    cameras = {name: msgspec.structs.asdict(camera) for name, camera, _ in sources if name}
    return protocol.without_task() | {"task": protocol.task, "cameras": cameras}
