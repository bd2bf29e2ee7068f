"""From one episode of a source to the samples that a shard stores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from onav.formats.heights import stored_heights
from onav.formats.manifest import CONTEXT
from onav.formats.shards import Sample
from onav.ingest.context import Context
from onav.ingest.importing.account import Outcome
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.pictures import FrameStore
from onav.ingest.importing.preparation import STANDING, Preparation
from onav.ingest.importing.source import Listed, Picture, Recording, Source, Unusable
from onav.ingest.recording_checks import (
    check_metres,
    moving_steps,
    stalled_camera,
    stalls_of_camera,
)
from onav.ingest.robot_log import RobotLog
from onav.jobs.children import still_working
from onav.spec.actions import NO_MOTION
from onav.spec.goal_names import NO_GOAL
from onav.spec.sensors import EXACT_ODOMETRY, WHOLE_FRAME
from onav.spec.streams import Arrays, Stream, as_stream

Files = dict[str, list[bytes]]
"""These are each camera's stored files, one for each step. One that cannot be stored is empty."""

_DAMAGED = "damaged frame"
_STALLED = "stalled camera"


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """All that decides what an episode becomes."""

    source: Source
    preparation: Preparation
    stores: Mapping[str, FrameStore]
    texts: Mapping[str, Stream]
    """These streams hold the goal as text."""
    goal: str | None

    def samples(self, episode: Listed, outcome: Outcome) -> Iterator[Sample]:
        """Yield an episode's samples, and note in `outcome` what became of it."""
        paths = 0
        reasons = []
        try:
            for recording in self._demonstrations(episode, outcome):
                try:
                    for part, files in self._with_frames(recording, outcome):
                        name = f"{episode.name}+{paths}" if paths else episode.name
                        samples = self._samples_of(part, files, episode.scene, name)
                        paths += 1
                        outcome.steps += len(part)
                        outcome.demonstrations += len(samples)
                        yield from samples
                except Unusable as fault:
                    reasons.append(fault.reason)
                    outcome.problem = outcome.problem or str(fault)
                    outcome.drop(fault.reason, len(recording))
        except Unusable as fault:
            reasons.append(fault.reason)
            outcome.problem = outcome.problem or str(fault)
        if not paths:
            outcome.left_out = reasons[0] if reasons else "nothing to learn"
            outcome.problem = outcome.problem or _why_nothing_is_left(outcome)
            outcome.frames_dropped = {}
            outcome.files_copied = outcome.files_encoded = 0

    def _demonstrations(self, episode: Listed, outcome: Outcome) -> Iterator[Recording]:
        episode.require_usable()
        with unusable_if_failing():
            recordings = list(self.source.read(episode))
        for recording in recordings:
            if self.goal:
                recording = replace(recording, goals=(self.goal,))
            if self.texts and not recording.goals:
                raise Unusable("no instruction", "it has no instruction")
            lacking = self.stores.keys() - recording.cameras.keys()
            if lacking:
                raise Unusable("no frames", f"it has no {min(lacking)}, which the others have")
            yield from self.preparation.demonstrations(recording, outcome)

    def _with_frames(
        self, recording: Recording, outcome: Outcome
    ) -> Iterator[tuple[Recording, Files]]:
        """Read the frames. A recording without a goal is cut around any that are of no use."""
        files: Files = {}
        faults: dict[int, Unusable] = {}
        for name in self.stores:
            files[name] = self._files_of(name, recording, faults, outcome)
            faults |= self._stalls(name, recording, files[name])
        if not faults:
            yield recording, files
            return
        first_fault = faults[min(faults)]
        if recording.goals:
            raise first_fault
        outcome.problem = outcome.problem or str(first_fault)
        for before, end in pairwise([-1, *sorted(faults), len(recording)]):
            steps = slice(before + 1, end)
            if end in faults:
                outcome.drop(faults[end].reason, 1)
                if before + 1 < end:
                    outcome.cut(faults[end].reason)
            if end - before > 2:
                yield recording.only(steps), {name: each[steps] for name, each in files.items()}
            else:
                outcome.drop(first_fault.reason, end - before - 1)

    def _files_of(
        self, name: str, recording: Recording, faults: dict[int, Unusable], outcome: Outcome
    ) -> list[bytes]:
        """Return a camera's file for each step, and add to `faults` the steps that have none."""
        store = self.stores[name]
        numbers, places = np.unique(recording.frame_numbers, return_inverse=True)
        files: list[bytes] = []
        with unusable_if_failing():
            for picture in recording.cameras[name](numbers):
                if not files:
                    _check_units(name, picture, store)
                if store.can_copy(picture):
                    files.append(picture)
                    outcome.files_copied += 1
                    continue
                still_working()
                try:
                    with unusable_if_failing(_DAMAGED):
                        files.append(store.encoded(picture))
                    outcome.files_encoded += 1
                except Unusable as fault:
                    located = Unusable(fault.reason, f"{name} frame {numbers[len(files)]}: {fault}")
                    faults |= dict.fromkeys(np.flatnonzero(places == len(files)).tolist(), located)
                    files.append(b"")
        still_working()
        if len(files) < len(numbers):
            raise Unusable("frames and steps differ", f"its {name} ends before its steps do")
        return [files[place] for place in places.tolist()]

    def _stalls(self, name: str, recording: Recording, files: list[bytes]) -> dict[int, Unusable]:
        codec = self.stores[name].codec
        repeats = [bool(file) and file == later for file, later in pairwise(files)]
        if not any(repeats):
            return {}
        poses = None if recording.poses is None else recording.planar_poses
        is_moving = moving_steps(poses, recording.actions)
        with unusable_if_failing(_DAMAGED):
            stalls = stalls_of_camera(repeats, is_moving, lambda at: codec.decompress(files[at]))
        return {
            step: Unusable(_STALLED, stalled_camera(name, stall))
            for stall in stalls
            for step in stall
        }

    def _samples_of(
        self, recording: Recording, files: Files, scene: str, name: str
    ) -> list[Sample]:
        """Return a sample for each goal. They share their files."""
        with unusable_if_failing("faulty poses"):
            arrays, lasting = self._arrays_of(recording)
        members = {f"{n}.{self.stores[n].codec.extension}": each for n, each in files.items()}
        members[f"{CONTEXT}.json.gz"] = [lasting]
        goal_name = self.preparation.task.goal_name
        samples = []
        for number, goal in enumerate(recording.goals or [NO_GOAL]):
            with unusable_if_failing("faulty instruction"):
                texts = {
                    stream: as_stream(goal, kind, (), "its instruction")[None]
                    for stream, kind in self.texts.items()
                }
            sample = Sample(
                scene,
                f"{name}-{number}" if len(recording.goals) > 1 else name,
                goal_name or goal,
                arrays | texts,
                files=members,
                shares_files=number > 0,
            )
            samples.append(sample)
        return samples

    def _arrays_of(self, recording: Recording) -> tuple[Arrays, bytes]:
        """Return the arrays that do not depend on the goal, and the context's own file."""
        steps = np.arange(len(recording))
        actions = recording.actions
        if actions is None:
            actions = np.full(len(steps), NO_MOTION)
        poses = recording.poses
        if poses is None:
            poses = np.tile([np.nan, np.nan, np.nan, 0], (len(steps), 1))
        log = RobotLog(
            protocol=self.preparation.protocol,
            actions=actions.astype(np.int8),
            labels=actions.astype(np.int8),
            planar_poses=poses[:, :3],
            heights=poses[:, 3],
            frames={},
            readings={},
            velocities=recording.velocities if recording.actions is None else None,
        )
        (first,) = log.states(steps[:1], WHOLE_FRAME)
        context = Context.of(log.context_rows(), log.blocked(EXACT_ODOMETRY), first)
        arrays = log.step_arrays(steps) | stored_heights(poses[:, 3]) | {CONTEXT: context.steps}
        return arrays, context.lasting


def _check_units(name: str, picture: Picture, store: FrameStore) -> None:
    if store.codec.modality == "depth":
        with unusable_if_failing("faulty depth"):
            check_metres(name, np.asarray(picture))


def _why_nothing_is_left(outcome: Outcome) -> str:
    if list(outcome.frames_dropped) == [STANDING]:
        return "the robot never moves"
    counts = ", ".join(f"{reason} {count:,}" for reason, count in outcome.frames_dropped.items())
    return f"no two frames in a row are left after dropping these: {counts or 'none'}"
