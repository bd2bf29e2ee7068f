"""From one episode of a source to the samples that a shard stores."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from onav.formats.heights import stored_heights
from onav.formats.manifest import CONTEXT
from onav.formats.shards import Sample
from onav.ingest.context import Context
from onav.ingest.importing.account import Outcome
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.frames import Files, with_frames
from onav.ingest.importing.pictures import FrameStore
from onav.ingest.importing.preparation import Preparation
from onav.ingest.importing.source import Listed, Recording, Source, Unusable
from onav.ingest.robot_log import RobotLog
from onav.spec.actions import NO_MOTION
from onav.spec.goal_names import NO_GOAL
from onav.spec.sensors import EXACT_ODOMETRY, WHOLE_FRAME
from onav.spec.streams import Arrays, Stream, as_stream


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
        faults: list[Unusable] = []
        recordings: list[Recording] = []
        with _noting(faults, outcome), unusable_if_failing():
            episode.require_usable()
            recordings += list(self.source.read(episode))
        parts: list[Recording] = []
        for recording in recordings:
            with _noting(faults, outcome, recording):
                parts += self._demonstrations_in(recording, outcome)

        paths = 0
        for part in parts:
            with _noting(faults, outcome, part):
                for sound, files in with_frames(part, self.stores, outcome):
                    name = f"{episode.name}+{paths}" if paths else episode.name
                    samples = self._samples_of(sound, files, episode.scene, name)
                    paths += 1
                    outcome.steps += len(sound)
                    if sound.seconds is not None:
                        outcome.seconds = round(float(np.median(sound.seconds)), 6)
                    outcome.demonstrations += len(samples)
                    yield from samples
        if not paths:
            outcome.leave_out(faults[0].reason if faults else "nothing to learn")
        if outcome.problem:
            outcome.problem = self.source.without_own_path(outcome.problem)

    def _demonstrations_in(self, recording: Recording, outcome: Outcome) -> list[Recording]:
        if self.goal:
            recording = replace(recording, goals=(self.goal,))
        if self.texts and not recording.goals:
            raise Unusable("no instruction", "it has no instruction")
        lacking = self.stores.keys() - recording.cameras.keys()
        if lacking:
            raise Unusable("no frames", f"it has no {min(lacking)}, which the others have")
        return list(self.preparation.demonstrations(recording, outcome))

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


@contextmanager
def _noting(
    faults: list[Unusable], outcome: Outcome, recording: Recording | None = None
) -> Iterator[None]:
    """End the block at a fault, and count all of the recording's frames as lost to that."""
    dropped_before = dict(outcome.frames_dropped)
    try:
        yield
    except Unusable as fault:
        faults.append(fault)
        problem = str(fault)
        if recording:
            outcome.frames_dropped = dropped_before
            outcome.drop(fault.reason, len(recording))
            if recording.frame_numbers[0]:
                problem = f"counting from its frame {recording.frame_numbers[0]}, {problem}"
        outcome.problem = outcome.problem or problem
