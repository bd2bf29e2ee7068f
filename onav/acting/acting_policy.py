"""A trained policy that acts in a simulator, to be scored or to be labelled."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.acting.known_goals import KnownGoals, with_rows
from onav.acting.options import acting_options
from onav.acting.runner import PolicyRunner
from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.jobs.outputs import code_sources
from onav.policies.building import code_of_policy, pipeline_of
from onav.policies.saved import SavedPolicy, load_policy
from onav.sim.environment import Environment
from onav.sim.experts.labelling import Learner
from onav.sim.jobs.runtime import Devices
from onav.spec.actions import Decision
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames, Observation, SensorSuite
from onav.spec.streams import GOAL_TEXT, as_stream
from onav.support.components import code_of
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.tasks.task import Task, in_words, sensors_of, task_of

_GIVE_VECTORS = "Name their vectors in --goal_vectors"
_USE_TEXT = "For that, train with a text encoder in encoders.goal_text"


class _PolicyActor(Learner):
    def __init__(
        self, runner: PolicyRunner, lanes: int, suite: SensorSuite, task: Task, goals: GoalNames
    ) -> None:
        self._runner = runner
        self.lanes = lanes
        self.suite = suite
        self._actions = task.actions
        self._goals = goals
        self._text_stream = suite.streams.get(GOAL_TEXT)
        self._respelt: dict[int, Frames] = {}
        """For each lane whose goal the policy spells otherwise, the text that it is shown."""

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        goal = environment.episode.goal
        name = self._goals.spelling(goal.name)
        self._runner.reset(lane, name, seed, self._actions)
        self._respelt[lane] = {}
        if self._text_stream and name != goal.name and not goal.text:
            text = as_stream(in_words(name), self._text_stream, (), "The goal")
            self._respelt[lane] = {GOAL_TEXT: text}

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        shown = {
            lane: replace(seen, frames=seen.frames | self._respelt[lane])
            for lane, seen in observations.items()
        }
        return dict(self._runner.decide(shown))

    def overrule(self, lane: int, action: int) -> None:
        self._runner.overrule(lane, action)


def _embodiment(protocol: Protocol, frames: Collection[str]) -> dict[str, object]:
    """What a policy that reads these frames depends on."""
    sources = map(protocol.source_of, frames)
    cameras = {name: msgspec.structs.asdict(camera) for name, camera, _ in sources if name}
    return protocol.without_task() | {"task": protocol.task, "cameras": cameras}


class ActingPolicy:
    """Checked against the protocol and the goals here. Pickled to workers, which call `prepare`."""

    def __init__(
        self,
        path: Path,
        saved: SavedPolicy,
        protocol: Protocol,
        goals: Collection[str],
        insist: bool,
        lanes: int,
        goal_vectors: str | Path | None = None,
        texts: Iterable[str] = (),
        goals_are_accepted: bool = False,
        asked: Mapping[str, Any] = {},
    ) -> None:
        """`texts` are those of the goals. DAgger accepts its goals once, before its first round."""
        self._path, self.lanes, self.card, self.folder = path, lanes, saved.card, saved.folder
        inputs, self.fingerprint = saved.card.inputs, saved.fingerprint
        trained = next((p for p in inputs.protocols if p.task == protocol.task), inputs.protocol)
        self.protocol = protocol
        known = KnownGoals(saved.card, saved.new_vectors(goal_vectors))
        policy = saved.build()
        self.heuristics = acting_options(saved.card, policy, **asked)
        self.unseen_goals = sorted(goal for goal in goals if not known.was_trained_on(goal))
        self._new_goals = known.without_rows(goals)
        self._vectors = {
            goal: known.vectors[goal].tolist() for goal in self._new_goals if goal in known.vectors
        }
        self._streams = pipeline_of(self.card, policy).needs
        # These fail here, and not in every worker.
        perception = Perception.stored(self.card.inputs, self.folder, only=self._streams)
        perception.require_readable(texts)
        self.sensors = perception.frame_names | inputs.sensor_suite(self._streams, trained).needs
        for name in self.sensors:
            protocol.source_of(name)
        mismatches = list_differences(
            _embodiment(trained, self.sensors),
            _embodiment(protocol, self.sensors),
            "in training",
            "now",
        )
        shown = {GOAL_TEXT, *sensors_of(protocol, {}).streams}
        for name in sorted(inputs.streams_of_task(trained).intersection(self._streams) - shown):
            mismatches += f"\n  the task has no {name}, so the policy reads zeros"
        sought = [] if goals_are_accepted else distinct_goals(sorted(goals))
        for objection in filter(None, map(known.objection_to, sought)):
            mismatches += f"\n  {objection}"
        advice = ""
        if not all(map(known.has_learned, sought)):
            cure = _GIVE_VECTORS if saved.card.goal_vector_size else _USE_TEXT
            advice = (
                f"\n  Such goals all get the mean of the others, which is not zero-shot. {cure}."
            )
        if mismatches and not insist:
            raise OnavError(
                f"{path} was not trained for this. To go on, pass --insist.{mismatches}{advice}"
            )
        if mismatches:
            log.warning(f"{path} is run on what it was not trained for:{mismatches}{advice}")
        if not policy.recurrent and self.protocol.max_steps > inputs.max_steps:
            raise OnavError(
                f"{path} remembers at most {inputs.max_steps} steps, and the protocol allows "
                f"{self.protocol.max_steps}. Lower its max_steps."
            )
        makers = [inputs.encoders[name].options for name in perception.encoders]
        makers += [sensor for name, sensor in inputs.sensors.items() if name in self._streams]
        sources = code_sources(code_of_policy(self.card) | code_of(makers))
        if self._vectors:
            sources["goal_vectors: those of unseen goals"] = fingerprint(self._vectors)
        self.sources: Mapping[str, str] = sources
        self.untrained_for = [line.strip() for line in mismatches.splitlines() if line]

    def prepare(self, devices: Devices) -> None:
        saved, device = load_policy(self._path), device_of(devices.model)
        if saved.fingerprint != self.fingerprint:
            raise OnavError(f"{self._path} changed while it was in use. Name a snapshot.")
        vectors = {goal: torch.tensor(vector) for goal, vector in self._vectors.items()}
        policy, self._pipeline = with_rows(saved, self._new_goals, vectors)
        self._policy = policy.to(device)
        self._perception = Perception.stored(
            self.card.inputs, saved.folder, self.protocol, only=self._streams
        ).to(device)
        self._suite = self.card.inputs.sensor_suite(self._streams, self.protocol)
        self._cuda_graphs = devices.cuda_graphs

    def acting(self) -> AbstractContextManager[None]:
        return reproducible_inference()

    def actors(self, overlap: bool) -> Sequence[Learner]:
        groups = 2 if overlap and self.lanes % 2 == 0 else 1
        lanes = self.lanes // groups
        parts = (
            self._policy,
            self._perception,
            self._pipeline,
            self.heuristics,
            lanes,
            None,
            self._cuda_graphs,
        )
        task = task_of(self.protocol)
        goals = GoalNames(self._policy.spec.goals)
        runners = [PolicyRunner(*parts) for _ in range(groups)]
        return [_PolicyActor(runner, lanes, self._suite, task, goals) for runner in runners]
