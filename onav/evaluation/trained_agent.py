"""A trained policy as an agent to evaluate."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.evaluation.agents import EvaluatedAgent
from onav.evaluation.results import PolicyRecord
from onav.inference.checkpoint_file import step_reached
from onav.inference.folder import SavedPolicy, load_policy
from onav.inference.heuristics import Heuristics
from onav.inference.runner import PolicyRunner
from onav.sim.environment import Environment
from onav.sim.rollout import Actor
from onav.spec.actions import Decision
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, SensorSuite
from onav.support.components import code_of
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.support.outputs import code_sources


class _PolicyActor(Actor):
    def __init__(self, runner: PolicyRunner, lanes: int, suite: SensorSuite) -> None:
        self._runner, self.lanes, self.suite = runner, lanes, suite

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        self._runner.reset(lane, environment.episode.goal.category, seed)

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        return dict(self._runner.decide(observations))


def _embodiment(protocol: Protocol, frames: Collection[str]) -> dict[str, object]:
    """What a policy that reads these frames depends on."""
    rules = ("max_steps", "success_distance", "sliding", "navmesh", "furniture")
    sources = map(protocol.source_of, frames)
    cameras = {name: msgspec.structs.asdict(camera) for name, camera, _ in sources if name}
    return {k: v for k, v in msgspec.structs.asdict(protocol).items() if k not in rules} | {
        "camera": msgspec.structs.asdict(protocol.camera),
        "cameras": cameras,
    }


class TrainedAgent(EvaluatedAgent):
    def __init__(
        self,
        path: Path,
        saved: SavedPolicy,
        protocol: Protocol,
        goals: Collection[str],
        insist: bool,
        lanes: int,
    ) -> None:
        self._path, self._lanes, self.card, self.folder = path, lanes, saved.card, saved.folder
        trained, training = saved.card.inputs.protocol, saved.card.training
        self.protocol = protocol
        self.heuristics = Heuristics(mask_blocked=saved.card.inputs.blocked_steps_removed)
        self._new_goals = sorted(set(goals) - set(saved.card.goals))
        policy = saved.build()
        self._streams = self.card.pipeline(policy).needs
        # These fail here, and not in every worker.
        perception = Perception.stored(self.card.inputs, self.folder, only=self._streams)
        self.sensors = perception.frame_names | self.card.inputs.sensor_suite(self._streams).needs
        for name in self.sensors:
            protocol.source_of(name)
        mismatches = list_differences(
            _embodiment(trained, self.sensors),
            _embodiment(protocol, self.sensors),
            "in training",
            "now",
        )
        mismatches += "".join(
            f"\n  the goal {goal} was not in training" for goal in self._new_goals
        )
        if mismatches and not insist:
            raise OnavError(
                f"{path} was not trained for this. To go on, pass --insist.{mismatches}"
            )
        if mismatches:
            log.warning(f"{path} is evaluated on what it was not trained for:{mismatches}")
        if not policy.recurrent and self.protocol.max_steps > trained.max_steps:
            raise OnavError(
                f"{path} remembers at most {trained.max_steps} steps, and the protocol allows "
                f"{self.protocol.max_steps}. Lower its max_steps."
            )
        stage = saved.folder.name == "best" or training.step  # Each seed peaks at another step.
        inputs = self.card.inputs
        makers = [inputs.encoders[name].options for name in perception.encoders]
        makers += [sensor for name, sensor in inputs.sensors.items() if name in self._streams]
        self.sources = code_sources(self.card.code() | code_of(makers))
        self.training = {"precision": training.precision}
        """What else must be equal in policies that differ only in their seed."""
        if stage is True:
            self.training["chosen among steps up to"] = str(step_reached(saved.folder.parent))
        self.record = PolicyRecord(
            name=saved.card.policy["class_path"].rpartition(".")[2],
            fingerprint=saved.fingerprint,
            family=fingerprint((saved.card.chosen_settings(), stage)),
            step=training.step,
            seed=training.seed,
            untrained_for=[line.strip() for line in mismatches.splitlines() if line],
        )

    def prepare(self, gpu: int | None) -> None:
        saved, device = load_policy(self._path), device_of(gpu)
        if saved.fingerprint != self.record.fingerprint:
            raise OnavError(f"{self._path} changed during its evaluation. Evaluate a snapshot.")
        self._policy = saved.build(self._new_goals).to(device)
        self._perception = Perception.stored(
            self.card.inputs, saved.folder, self.protocol, only=self._streams
        ).to(device)
        self._suite = msgspec.structs.replace(
            self.card.inputs, protocol=self.protocol
        ).sensor_suite(self._streams)

    def acting(self) -> AbstractContextManager[None]:
        return reproducible_inference()

    def actors(self, overlap: bool) -> list[Actor]:
        groups = 2 if overlap and self._lanes % 2 == 0 else 1
        lanes, pipeline = self._lanes // groups, self.card.pipeline(self._policy)
        parts = (self._policy, self._perception, pipeline, self.heuristics, lanes)
        return [_PolicyActor(PolicyRunner(*parts), lanes, self._suite) for _ in range(groups)]
