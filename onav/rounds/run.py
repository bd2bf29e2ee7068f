"""The plan of a run's rounds, and how far its folder has come."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from onav.data.plan import PlanStart
from onav.formats.run import final_step, snapshot_name
from onav.ingest.recording import RENDERED, is_recorded, read_tally
from onav.jobs.outputs import JOB_FILE, Output
from onav.rounds.episodes import EpisodePool
from onav.sim.jobs.runtime import Runtime
from onav.spec.rounds import RoundSettings
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint, list_differences, stable_seed
from onav.support.json_files import read_json
from onav.support.sharing import shareable
from onav.training import checkpoints
from onav.training.request import Request, Rounds, RoundsCommand
from onav.training.setups import setup_for


class Stage(NamedTuple):
    """One job of a run: a round's collection, or its training."""

    kind: Literal["train", "collect"]
    round: int

    def __str__(self) -> str:
        return f"{self.kind} {self.round}"


def _recording(folder: Path, number: int) -> Path:
    return folder / "rounds" / f"{number:02d}"


def round_output(folder: Path, number: int, episodes: Path, scenes: str | Path) -> Output:
    """Return the checked folder of a round's recording, in the run's `folder`."""
    return Output(_recording(folder, number), "record", [episodes, scenes])


class Run(ABC):
    """A run in rounds. Making it checks that any checkpoint fits the inputs, and writes nothing.

    Args:
        request: What to train, with nothing yet said of rounds.
        settings: The recipe's section for this command.
        pool: The episodes to collect in.
    """

    command: ClassVar[RoundsCommand]
    first_round: ClassVar[int]
    """This is 0 if the run trains before it collects, and otherwise 1."""

    def __init__(self, request: Request, settings: RoundSettings, pool: EpisodePool) -> None:
        self.folder = request.out
        self.pool = pool
        self.last_round = settings.rounds
        self._recipe = request.recipe
        self._starts = self._starts_of_rounds()
        last_step = self._last_step_of(self.last_round)
        self._rounds = Rounds(self.command, last_step, pool.goals, self._collection(settings))
        self.request = replace(request, rounds=self._rounds)
        self.setup = setup_for(self.request)
        self.read_progress()
        if self.step > last_step:
            raise OnavError(
                f"{self.folder} is already past round {self.last_round}, whose policy is in "
                f"{snapshot_name(last_step)}. Raise --rounds, or choose another --out."
            )

    @abstractmethod
    def epoch_size(self, number: int) -> int:
        """Return the number of demonstrations in an epoch of a round."""

    @abstractmethod
    def decides_collection(self) -> dict[str, Any]:
        """Return what stands for those of its settings that name a class or a policy."""

    @abstractmethod
    def of_first_recording(self) -> dict[str, Any]:
        """Return some of what round 1's recording must say that it was made with."""

    @abstractmethod
    def require_collectable(self) -> None:
        """Refuse now what would make a later collection fail."""

    @abstractmethod
    def collect(self, number: int, runtime: Runtime) -> None:
        """Record a round's episodes. For a complete round, this only checks and mends."""

    def read_progress(self) -> None:
        """Read the `step` that training has reached, and whether a callback stopped it there."""
        newest = checkpoints.find(self.request, self.setup.card)
        self.step = newest.step if newest else 0
        self._is_stopped = bool(newest and newest.stopped_early) and self._has_policy()

    def require_fresh_first_round(self) -> None:
        """Refuse one that other settings collected. Once it is trained on, checkpoints do that."""
        recording = _recording(self.folder, 1)
        if self.step > self._starts[1].step or not is_recorded(recording):
            return
        split, _ = self.pool.of_round(1)
        now = {"episodes": split.fingerprint, "seed": self.seed_of(1), **self.of_first_recording()}
        recorded = read_json(recording / JOB_FILE, dict)
        recorded |= {f"acting.{name}": value for name, value in recorded["acting"].items()}
        then = {name: recorded.get(name) for name in now}
        changes = list_differences(then, shareable(now), "there", "now")
        if changes:
            raise OnavError(
                f"{recording} was collected with other settings. Restore them, or delete it to "
                f"collect it again.{changes}"
            )

    def player_of(self, number: int) -> Path:
        """Return the folder of the policy that plays a round's episodes."""
        if number == self.first_round:
            assert self.request.init is not None
            return self.request.init
        return self._snapshot(number - 1)

    def output_of(self, number: int) -> Output:
        return round_output(self.folder, number, self.pool.path, self.pool.scenes)

    def seed_of(self, number: int) -> int:
        return stable_seed(self._recipe.seed, number)

    def collected_rounds(self) -> list[int]:
        numbers = range(1, self.last_round + 1)
        return [number for number in numbers if is_recorded(_recording(self.folder, number))]

    def stages_left(self) -> list[Stage]:
        if self._is_stopped:
            return []
        collected = self.collected_rounds()
        stages = []
        for number in range(self.first_round, self.last_round + 1):
            if number > 0 and number not in collected:
                stages.append(Stage("collect", number))
            if not self._is_trained(number):
                stages.append(Stage("train", number))
        return stages

    def request_of_round(self, number: int) -> Request:
        """Return the request to train until a round's end, with all that was collected by then."""
        datasets = tuple(_recording(self.folder, each + 1) / RENDERED for each in range(number))
        rounds = replace(self._rounds, datasets=datasets, start=self._starts[number])
        return replace(self.request, steps=self._last_step_of(number), rounds=rounds)

    def summary(self) -> dict[str, Any]:
        stages = self.stages_left()
        recordings = [_recording(self.folder, number) for number in self.collected_rounds()]
        return {
            "policy": None if stages else self.folder / "policy",
            "rounds": list(map(read_tally, recordings)),
            "stages_left": list(map(str, stages)),
        }

    def _starts_of_rounds(self) -> dict[int, PlanStart]:
        """Return the step and the epoch at which each round starts, and then the run's end."""
        starts = {self.first_round: PlanStart()}
        for number in range(self.first_round, self.last_round + 1):
            size = self.epoch_size(number)
            steps = self._recipe.steps_for(size)
            epochs = math.ceil(steps / math.ceil(size / self._recipe.batch_size))
            step, epoch = starts[number]
            starts[number + 1] = PlanStart(step + steps, epoch + epochs)
        return starts

    def _last_step_of(self, number: int) -> int:
        return self._starts[number + 1].step

    def _snapshot(self, number: int) -> Path:
        return self.folder / snapshot_name(self._last_step_of(number))

    def _collection(self, settings: RoundSettings) -> dict[str, Any]:
        """Return the settings of the rounds, which a checkpoint must match."""
        collection = msgspec.to_builtins(settings) | self.decides_collection()
        collection["episodes"] = self.pool.per_round
        collection["among"] = fingerprint(sorted(each.identity for each in self.pool.episodes))
        if self._recipe.schedule.decay == "none":  # Such a run can be given more rounds.
            del collection["rounds"]
        return dict(collection)

    def _is_trained(self, number: int) -> bool:
        last_step = self._last_step_of(number)
        if self.step != last_step:
            return self.step > last_step
        if number == self.last_round:
            return self._has_policy()
        return self._snapshot(number).exists()

    def _has_policy(self) -> bool:
        return final_step(self.folder) == self.step
