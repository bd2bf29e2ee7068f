"""A trained policy that acts in a simulator, to be scored or to be labelled."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.inference.folder import SavedPolicy, load_policy
from onav.inference.heuristics import Heuristics
from onav.inference.runner import PolicyRunner
from onav.policies.policy import reads_text_alone
from onav.sim.environment import Environment
from onav.sim.experts.labelling import Learner
from onav.sim.jobs.runtime import Devices
from onav.spec.actions import Decision
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, SensorSuite
from onav.spec.streams import GOAL_TEXT
from onav.support.components import code_of
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.support.outputs import code_sources
from onav.tasks.task import Task, in_words, sensors_of, task_of

_GIVE_VECTORS = "Name their vectors in --goal_vectors"
_USE_TEXT = "For that, train with a text encoder in encoders.goal_text"


class _PolicyActor(Learner):
    def __init__(self, runner: PolicyRunner, lanes: int, suite: SensorSuite, task: Task) -> None:
        self._runner, self.lanes, self.suite, self._actions = runner, lanes, suite, task.actions

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        self._runner.reset(lane, environment.episode.goal.name, seed, self._actions)

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        return dict(self._runner.decide(observations))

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
    ) -> None:
        self._path, self.lanes, self.card, self.folder = path, lanes, saved.card, saved.folder
        inputs, self.fingerprint = saved.card.inputs, saved.fingerprint
        trained = next((p for p in inputs.protocols if p.task == protocol.task), inputs.protocol)
        self.protocol = protocol
        self.heuristics = Heuristics(mask_blocked=saved.card.inputs.blocked_steps_removed)
        policy, vectors = saved.build(), saved.new_vectors(goal_vectors)
        same = (lambda goal: in_words(goal).casefold()) if reads_text_alone(policy) else str
        seen = set(map(same, saved.card.trained_goals))
        self.unseen_goals = sorted(goal for goal in goals if same(goal) not in seen)
        self._new_goals = [] if reads_text_alone(policy) else sorted({*goals} - {*self.card.goals})
        self._vectors = {
            goal: vectors[goal].tolist() for goal in self._new_goals if goal in vectors
        }
        self._streams = self.card.pipeline(policy).needs
        # These fail here, and not in every worker.
        perception = Perception.stored(self.card.inputs, self.folder, only=self._streams)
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
        blind = [goal for goal in self._new_goals if goal not in vectors]
        mismatches += "".join(f"\n  the goal {goal} was not in training" for goal in blind)
        advice = ""
        if blind:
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
        sources = code_sources(self.card.code() | code_of(makers))
        if self._vectors:
            sources["goal_vectors: those of unseen goals"] = fingerprint(self._vectors)
        self.sources: Mapping[str, str] = sources
        self.untrained_for = [line.strip() for line in mismatches.splitlines() if line]

    def choose(self, **heuristics: Any) -> None:
        self.heuristics = Heuristics(**msgspec.structs.asdict(self.heuristics) | heuristics)

    def prepare(self, devices: Devices) -> None:
        saved, device = load_policy(self._path), device_of(devices.model)
        if saved.fingerprint != self.fingerprint:
            raise OnavError(f"{self._path} changed while it was in use. Name a snapshot.")
        vectors = {goal: torch.tensor(vector) for goal, vector in self._vectors.items()}
        self._policy = saved.build(self._new_goals, vectors).to(device)
        self._perception = Perception.stored(
            self.card.inputs, saved.folder, self.protocol, only=self._streams
        ).to(device)
        self._suite = self.card.inputs.sensor_suite(self._streams, self.protocol)
        self._cuda_graphs = devices.cuda_graphs

    def acting(self) -> AbstractContextManager[None]:
        return reproducible_inference()

    def actors(self, overlap: bool) -> Sequence[Learner]:
        groups = 2 if overlap and self.lanes % 2 == 0 else 1
        lanes, pipeline = self.lanes // groups, self.card.pipeline(self._policy)
        parts = (
            self._policy,
            self._perception,
            pipeline,
            self.heuristics,
            lanes,
            None,
            self._cuda_graphs,
        )
        task = task_of(self.protocol)
        return [_PolicyActor(PolicyRunner(*parts), lanes, self._suite, task) for _ in range(groups)]
