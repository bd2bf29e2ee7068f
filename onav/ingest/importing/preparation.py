"""From a source's recording to the demonstrations in it, before any frame is read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onav.ingest import velocities
from onav.ingest.importing import runs
from onav.ingest.importing.account import STEP_LIMIT, Outcome
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.follower import follow
from onav.ingest.importing.source import Recording, Unusable
from onav.ingest.motion_checks import check_axes, check_motion, is_constant_in_motion
from onav.ingest.recording_checks import check_heights
from onav.spec.actions import Action
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.protocol import Protocol
from onav.tasks.task import Task, task_of

FAULTY_POSES = "faulty poses"
STANDING = "standing still"
_SKIPPED = "between the chosen frames"


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """Checks recordings, cuts them where they break, and chooses their frames."""

    protocol: Protocol
    rate: float | None
    distance: float | None
    discrete_actions: bool
    needs_commands: bool
    """It is True if the user named them. Others that do not fit the poses are only left out."""

    @cached_property
    def task(self) -> Task:
        return task_of(self.protocol)

    def demonstrations(self, recording: Recording, outcome: Outcome) -> Iterator[Recording]:
        """Yield what is to be stored, and note in `outcome` what is not. Raises Unusable."""
        for reason, frames in recording.dropped.items():
            outcome.drop(reason, frames)
        if not len(recording):
            return
        if recording.actions is not None:
            yield self._with_own_actions(recording, outcome)
            return
        with unusable_if_failing(FAULTY_POSES):
            recording = _with_checked_poses(recording)
        for run in self._runs(recording, outcome):
            if self.discrete_actions:
                parts = list(self._followed(run, outcome))
            else:
                parts = [self._thinned(run, outcome)]
            for part in parts:
                yield from self._within_step_limit(part, outcome)

    def _with_own_actions(self, recording: Recording, outcome: Outcome) -> Recording:
        actions = recording.actions
        assert actions is not None
        steps = 1 + int(np.append(actions[:-1] == Action.STOP, True).argmax())
        outcome.drop("after STOP", len(actions) - steps)
        task = self.task
        for step in np.flatnonzero(~np.isin(actions[:steps], task.actions))[:1]:
            raise Unusable(
                "faulty actions",
                f"its action at step {step} is {actions[step]}, and those of {type(task).__name__} "
                f"are 0 to {max(task.actions):d}",
            )
        _require_storable_length(steps)
        recording = recording.only(slice(steps))
        if recording.poses is None:
            return recording
        if is_constant_in_motion(recording.planar_poses, actions[:steps]):
            raise Unusable(FAULTY_POSES, "its poses never change, while its actions move it")
        with unusable_if_failing(FAULTY_POSES):
            check_motion(recording.planar_poses, actions[:steps], self.protocol)
            check_heights(recording.poses[:, 3], recording.planar_poses)
        return recording

    def _runs(self, recording: Recording, outcome: Outcome) -> list[Recording]:
        """Return the stretches in which the robot moves, and nothing breaks."""
        breaks = runs.breaks_in(recording)
        for step, cause in breaks.items():
            if recording.goals:
                raise Unusable(cause, f"it has a goal, and a {cause} before step {step}")
            outcome.cut(cause)
        unbroken = list(runs.unbroken_runs(recording, breaks))
        outcome.drop("stalled odometry", len(recording) - sum(map(len, unbroken)))
        moving = []
        for run in unbroken:
            if runs.is_standing(run.planar_poses):
                outcome.drop(STANDING, len(run))
            else:
                moving.append(run)
        if not moving:
            return []
        with unusable_if_failing(FAULTY_POSES):
            check_axes(*(run.planar_poses for run in moving))
            for run in moving:
                _check_run(run)
        return [self._with_checked_commands(run, outcome) for run in moving]

    def _with_checked_commands(self, run: Recording, outcome: Outcome) -> Recording:
        if run.velocities is None or self.discrete_actions:
            return run
        rows = velocities.without_overruled(run.velocities, run.planar_poses)
        try:
            velocities.check_velocities(run.velocities, run.planar_poses)
        except ValueError as error:
            if self.needs_commands:
                raise Unusable("faulty actions", str(error)) from None
            outcome.problem = outcome.problem or f"its commands are left out, since {error}"
            rows[:, :2] = np.nan
        outcome.commands_dropped += int((np.isnan(rows) & ~np.isnan(run.velocities))[:, 0].sum())
        return replace(run, velocities=rows)

    def _thinned(self, run: Recording, outcome: Outcome) -> Recording:
        if run.seconds is not None:
            steps = runs.without_long_waits(run.planar_poses, run.seconds)
            outcome.drop(STANDING, len(run) - len(steps))
            run = run.only(steps)
        if self.distance:
            steps = runs.at_distance(run.planar_poses, self.distance)
        elif self.rate and run.seconds is not None:
            steps = runs.at_rate(run.seconds, self.rate)
        else:
            return run
        if run.goals:  # Its last pose is where to stop.
            steps = np.union1d(steps, [len(run) - 1])
        outcome.drop(_SKIPPED, len(run) - len(steps))
        return run.thinned(steps)

    def _followed(self, run: Recording, outcome: Outcome) -> Iterator[Recording]:
        """Give a run discrete actions. It is cut wherever those cannot follow it."""
        run = replace(run, velocities=None)
        while len(run):
            actions, frames, replay, end, drift = follow(run.planar_poses, self.protocol)
            if end < len(run):
                if run.goals:
                    problem = f"it reverses or moves sideways before step {end}"
                    raise Unusable("cannot be followed", problem)
                if len(actions):
                    outcome.cut("reversing or moving sideways")
            elif run.goals:
                actions = np.append(actions, Action.STOP)
                frames = np.append(frames, end - 1)
            outcome.drop(_SKIPPED, end - len(set(frames.tolist())))
            if len(actions):
                outcome.drift = max(outcome.drift or 0, round(drift, 4))
                part = run.only(frames)
                assert part.poses is not None
                poses = np.column_stack([replay[: len(frames)], part.poses[:, 3]])
                yield replace(part, actions=actions, poses=poses)
            run = run.only(slice(end, None))

    def _within_step_limit(self, run: Recording, outcome: Outcome) -> Iterator[Recording]:
        """Cut a long run into equal parts, which bounds memory. One with a goal stays whole."""
        count = math.ceil(len(run) / min(self.protocol.max_steps, MAX_DEMONSTRATION_STEPS))
        if run.goals or (count == 1 and len(run) > 1):
            _require_storable_length(len(run))
            yield run
            return
        for _ in range(count - 1):
            outcome.cut(STEP_LIMIT)
        for steps in np.array_split(np.arange(len(run)), count):
            if run.actions is None and runs.is_standing(run.planar_poses[steps]):
                outcome.drop(STANDING, len(steps))
            else:
                yield run.only(steps)


def _require_storable_length(steps: int) -> None:
    if steps > MAX_DEMONSTRATION_STEPS:
        problem = f"it has {steps:,} steps, and the limit is {MAX_DEMONSTRATION_STEPS:,}"
        raise Unusable("too long", problem)


def _with_checked_poses(recording: Recording) -> Recording:
    """Return it with finite poses. Without odometry, those are where its commands lead."""
    poses = recording.poses
    if poses is None:
        assert recording.velocities is not None
        velocities.check_speeds(recording.velocities[:, :2])
        planar = velocities.commanded_poses(recording.velocities)
        poses = np.column_stack([planar, np.zeros(len(planar))])
    if not np.isfinite(poses).all():
        raise ValueError(f"pose {np.isfinite(poses).all(axis=1).argmin()} is not finite")
    return replace(recording, poses=poses)


def _check_run(run: Recording) -> None:
    assert run.poses is not None
    check_heights(run.poses[:, 3], run.planar_poses)
    if run.goals and run.velocities is not None:
        velocities.check_odometry_lasts(run.velocities, run.planar_poses)
