"""A recipe's dataset in the making. `pack`, `encode` and `record` all write theirs through it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.formats.codecs import CompressedFrames
from onav.formats.inputs import Inputs
from onav.formats.manifest import complete_dataset
from onav.formats.shards import Sample, step_arrays, write_shard
from onav.ingest.account import ACCOUNT_FILE, CRASHED, Packed, PackingOutcome, draw_up, warn_about
from onav.ingest.encoding import Encoding
from onav.ingest.replay import LeftOut, Refused, Replayed, replay
from onav.ingest.rules import ASKED_FOR_FAILURES
from onav.jobs.outputs import code_sources
from onav.mapping.ground import Navmesh
from onav.policies.losses.chosen import build_losses, recorded_losses, stored_targets
from onav.sim.environment import GoalDistance
from onav.sim.jobs.runtime import Devices
from onav.sim.jobs.units import Unit
from onav.sim.navmesh_check import NavmeshCheck
from onav.sim.simulator import Simulator
from onav.spec.data_spec import DataSpec
from onav.spec.episode import Episode
from onav.spec.goal_names import goal_key
from onav.spec.recipe import PackingRules, Recipe
from onav.spec.sensors import State
from onav.support.errors import OnavError
from onav.support.files import write_json
from onav.support.json_files import read_json
from onav.tasks.episode_file import EpisodeFile

Shown = tuple[int, Episode, Mapping[str, CompressedFrames]]
"""An episode's position in its file, its demonstration, and any frames that are had already."""


class Packer:
    """It is pickled to the workers, which then call `prepare`."""

    def __init__(
        self,
        recipe: Recipe,
        rules: PackingRules,
        perception: Perception,
        inputs: Inputs,
        categories: Sequence[str],
        out: Path,
    ) -> None:
        self._recipe, self.rules, self.inputs = recipe, rules, inputs
        self._categories, self.out = tuple(categories), out
        encoding = self._encoding_with(perception)
        self.needs, self.needs_beyond_encoders = encoding.needs, encoding.needs_beyond_encoders
        self.needs_of_losses = encoding.needs_of_losses
        self.needs_pose = any(loss.needs_pose for loss in encoding.losses.values())
        self._targets = stored_targets(encoding.losses)
        self._own_losses, self._loss_code = recorded_losses(recipe)

    def _encoding_with(self, perception: Perception) -> Encoding:
        spec = DataSpec(self.inputs.protocol, self.inputs.streams, self._categories)
        suite, losses = self.inputs.sensor_suite(), build_losses(self._recipe, spec)
        return Encoding(perception, spec.streams, suite, losses)

    def prepare(self, devices: Devices) -> None:
        perception = Perception.stored(self.inputs, self.out).to(device_of(devices.model))
        self.encoding = self._encoding_with(perception)

    def made_by(self, origin: Mapping[str, Any]) -> dict[str, Any]:
        return {**origin, **({"losses": self._own_losses} if self._own_losses else {})}

    def settings(self, origin: Mapping[str, Any]) -> dict[str, Any]:
        """With `sources`, what the folder answers for."""
        return {**self.made_by(origin), "inputs": self.inputs, "targets": self._targets}

    @property
    def sources(self) -> dict[str, str]:
        code = code_sources(self.inputs.code() | self._loss_code)
        return code | {ASKED_FOR_FAILURES: self._recipe.packing.failed}

    def write(self, name: str, samples: Iterable[Sample], outcomes: list[PackingOutcome]) -> Packed:
        """`outcomes` may grow while `samples` are taken."""
        with reproducible_inference():
            return Packed(write_shard(self.out, name, samples), outcomes)

    def complete(
        self,
        done: Sequence[Packed],
        origin: Mapping[str, Any],
        others: Iterable[PackingOutcome] = (),
    ) -> None:
        account = draw_up([*(outcome for packed in done for outcome in packed.outcomes), *others])
        write_json(self.out / ACCOUNT_FILE, account)
        if not account["packed"]:
            warn_about(read_json(self.out / ACCOUNT_FILE, dict))
            raise OnavError(
                f"Every demonstration was left out: {account['left_out']}. The recipe's `packing` "
                "settings decide that. To pack failures too, set packing.failed to keep."
            )
        made_by = self.made_by(origin)
        made_by |= {"code_of_losses": self._loss_code} if self._loss_code else {}
        shards, categories = [packed.shard for packed in done], list(self._categories)
        complete_dataset(self.out, self.inputs, self._targets, categories, shards, made_by)

    def replay_unit(
        self,
        simulator: Simulator,
        unit: Unit,
        file: EpisodeFile,
        demonstrations: Iterable[Shown],
        inserts_objects: bool,
        is_scripted: Callable[[int], bool],
    ) -> Packed:
        """`is_scripted` says it of the demonstration at a position in the file."""
        if reads_instances(self.needs_beyond_encoders) and not simulator.has_semantics:
            raise OnavError(
                f"{unit.scene.file} has no semantic annotations. Install them, or "
                f"{WITHOUT_INSTANCES}"
            )
        outcomes, check = list[PackingOutcome](), NavmeshCheck(simulator)
        simulator.insert(())
        navmesh = Navmesh(simulator.navmesh_triangles())

        def samples() -> Iterator[Sample]:
            for position, episode, had in demonstrations:
                shown = episode.demonstration
                read = len(shown.actions) + shown.steps_after_stop if shown else 0
                simulator.insert(())
                offsets = None if position in unit.crashed else check.offsets(episode)
                outcome = partial(
                    PackingOutcome, unit.scene_name, episode.episode_id, read, off_navmesh=offsets
                )
                try:
                    if position in unit.crashed:
                        raise LeftOut(CRASHED)
                    played = replay(simulator, episode, self.rules, inserts_objects)
                    has_failed = played.success is False
                    if has_failed and self.rules.failed == "auto" and is_scripted(position):
                        raise LeftOut("failed replay")
                except LeftOut as reason:
                    outcomes.append(outcome(left_out=str(reason)))
                    continue
                except Refused as error:
                    raise OnavError(f"{file.name_episode(position)}: {error}.") from None
                steps, dropped = len(played.actions), played.dropped_steps
                outcomes.append(outcome(steps, dropped, None, played.success, played.drift))
                kept = {name: frames.only(played.kept) for name, frames in had.items()}
                yield self._sample(simulator, unit, file, episode, played, kept, navmesh)

        return self.write(unit.name, samples(), outcomes)

    def _sample(
        self,
        simulator: Simulator,
        unit: Unit,
        file: EpisodeFile,
        episode: Episode,
        played: Replayed,
        had: Mapping[str, CompressedFrames],
        navmesh: Navmesh,
    ) -> Sample:
        has_ids = reads_instances(self.needs) and simulator.has_semantics
        rendered = self.needs.difference(had) | self.needs_beyond_encoders
        measure = cache(lambda: GoalDistance(simulator, episode.goal))
        lasting: dict[str, Any] = {
            "memory": {},
            "episode": episode,
            "goal_ids": simulator.instance_ids(episode.goal),
            "category_ids": self._instance_ids(simulator, file, episode) if has_ids else (),
            "path": played.gps,
            "ground": navmesh.ground_under(np.array([pose.position for pose in played.poses])),
            "crop": self.encoding.perception.crop(),
            "measure": (lambda at: measure().as_scored(at)) if episode.goal.is_located else None,
            "photograph": simulator.photograph,
        }

        def state_at(step: int) -> State:
            pose, (forward, right) = played.poses[step], played.gps[step].tolist()
            return State(
                step=step,
                frames=simulator.observe(pose, rendered),
                gps=(forward, right),
                compass=float(played.compass[step]),
                pose=pose,
                **lasting,
            )

        arrays, files = self.encoding.encode(
            state_at, played.blocked, simulator.runs_elsewhere, had
        )
        arrays = step_arrays(played.actions, played.labels, played.gps, played.compass) | arrays
        names = (unit.scene_name, episode.episode_id, episode.goal.name)
        return Sample(*names, arrays, played.success, played.drift, files)

    def _instance_ids(
        self, simulator: Simulator, file: EpisodeFile, episode: Episode
    ) -> list[tuple[int, ...] | None]:
        """Of each category, or None where they are not known."""
        goals = file.scene_goals(episode.scene_id)
        as_spelt = {goal.name: simulator.instance_ids(goal) for goal in (episode.goal, *goals)}
        known: dict[str, tuple[int, ...] | None] = {}
        inserted = [(item.category, (item.id,)) for item in episode.inserted_objects]
        for name, ids in (*as_spelt.items(), *inserted):
            if name:
                known[goal_key(name)] = (*(known.get(goal_key(name)) or ()), *ids) or None
        # Without the scene's table of goals, a category that is not named may still be there.
        return [known.get(goal_key(name), () if goals else None) for name in self._categories]


WITHOUT_INSTANCES = (
    "set auxiliary.categories and auxiliary.segmentation to 0, and use no sensor that reads them."
)


def reads_instances(frames: Iterable[str]) -> bool:
    return any(name.endswith("semantic") for name in frames)
