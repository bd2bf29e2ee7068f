"""The plan of a run's rounds, and how far its folder has come."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from onav.dagger.episodes import EpisodePool
from onav.data.plan import PlanStart
from onav.formats.run import final_step, snapshot_name
from onav.ingest.recording import RENDERED, is_recorded, read_tally
from onav.jobs.outputs import Output
from onav.sim.experts.baselines import expert_named
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.training import checkpoints
from onav.training.request import Request, Rounds
from onav.training.setup import Setup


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


class Run:
    """A run of DAgger. Making it checks that any checkpoint fits the inputs, and writes nothing.

    Args:
        request: What the user asked to train.
        cloning: The set-up of that request, which knows nothing of rounds.
        pool: The episodes to collect in.
    """

    def __init__(self, request: Request, cloning: Setup, pool: EpisodePool) -> None:
        self.folder = request.out
        self.settings = request.recipe.dagger
        self.cloning = cloning
        self.pool = pool
        self._starts = self._starts_of_rounds()
        self._last_steps = [start.step for start in self._starts[1:]]
        self._rounds = Rounds(self._last_steps[-1], pool.goals, self._collection())
        self.request = replace(request, rounds=self._rounds)
        self.card = Setup(self.request).card
        self.read_progress()
        if self.step > self._last_steps[-1]:
            raise OnavError(
                f"{self.folder} is already past round {self.settings.rounds}, whose policy is in "
                f"{snapshot_name(self._last_steps[-1])}. Raise --rounds, or choose another --out."
            )

    def read_progress(self) -> None:
        """Read the `step` that training has reached, and whether a callback stopped it there."""
        newest = checkpoints.find(self.request, self.card)
        self.step = newest.step if newest else 0
        self._is_stopped = bool(newest and newest.stopped_early) and self._has_policy()

    def snapshot(self, number: int) -> Path:
        """Return the folder of the policy that a round ends with."""
        return self.folder / snapshot_name(self._last_steps[number])

    def collected_rounds(self) -> list[int]:
        numbers = range(1, self.settings.rounds + 1)
        return [number for number in numbers if is_recorded(_recording(self.folder, number))]

    def stages_left(self) -> list[Stage]:
        if self._is_stopped:
            return []
        collected = self.collected_rounds()
        stages = []
        for number in range(self.settings.rounds + 1):
            if number > 0 and number not in collected:
                stages.append(Stage("collect", number))
            if not self._is_trained(number):
                stages.append(Stage("train", number))
        return stages

    def request_of_round(self, number: int) -> Request:
        """Return the request to train until a round's end, on all that was collected by then."""
        datasets = tuple(_recording(self.folder, each + 1) / RENDERED for each in range(number))
        rounds = replace(self._rounds, datasets=datasets, start=self._starts[number])
        return replace(self.request, steps=self._last_steps[number], rounds=rounds)

    def summary(self) -> dict[str, Any]:
        stages = self.stages_left()
        recordings = [_recording(self.folder, number) for number in self.collected_rounds()]
        return {
            "policy": None if stages else self.folder / "policy",
            "rounds": list(map(read_tally, recordings)),
            "stages_left": list(map(str, stages)),
        }

    def _starts_of_rounds(self) -> list[PlanStart]:
        """Return the step and the epoch at which each round starts, and then the run's end."""
        recipe = self.cloning.request.recipe
        starts = [PlanStart()]
        for number in range(self.settings.rounds + 1):
            size = len(self.cloning.training) + number * self.pool.per_round
            steps = recipe.steps_for(size)
            epochs = math.ceil(steps / math.ceil(size / recipe.batch_size))
            step, epoch = starts[-1]
            starts.append(PlanStart(step + steps, epoch + epochs))
        return starts

    def _collection(self) -> dict[str, Any]:
        """Return the settings that decide what is collected, which a checkpoint must match."""
        collection = msgspec.to_builtins(self.settings)
        collection["expert"] = expert_named(self.settings.expert, self.pool.protocol).identity
        collection["episodes"] = self.pool.per_round
        collection["among"] = fingerprint(sorted(each.identity for each in self.pool.episodes))
        if self.cloning.recipe.schedule.decay == "none":  # Such a run can be given more rounds.
            del collection["rounds"]
        return collection

    def _is_trained(self, number: int) -> bool:
        last_step = self._last_steps[number]
        if self.step != last_step:
            return self.step > last_step
        if number == self.settings.rounds:
            return self._has_policy()
        return self.snapshot(number).exists()

    def _has_policy(self) -> bool:
        return final_step(self.folder) == self.step
