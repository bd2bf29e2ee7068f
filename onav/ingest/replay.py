"""The replay of demonstrations, without rendering: the poses to render, and how well each went."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onav.formats.shards import Sample, step_arrays
from onav.ingest.account import CRASHED, PackingOutcome
from onav.ingest.rules import FAILED_REPLAY, LeftOut, steps_to_keep
from onav.jobs.children import still_working
from onav.sim.environment import GoalDistance
from onav.sim.jobs.units import Unit
from onav.sim.navmesh_check import NavmeshCheck
from onav.sim.simulator import Simulator
from onav.spec.episode import Demonstration, Episode
from onav.spec.pose import Pose, gps_and_compass, wrap_angle
from onav.spec.recipe import PackingRules
from onav.spec.sensors import was_blocked
from onav.support.errors import OnavError
from onav.tasks.episode_file import EpisodeFile

_SHORTEST_MOVE = 0.1
_ASKEW = math.radians(5)


class Replayed(NamedTuple):
    """A demonstration that is to be packed. Everything in it has a row for each kept step."""

    sample: Sample
    """The sample so far, which has no streams yet."""
    poses: list[Pose]
    """The pose before each step."""
    gps: np.ndarray
    compass: np.ndarray
    blocked: np.ndarray
    kept: np.ndarray
    """Each step's place in the demonstration."""


class Replayer:
    """Replays the demonstrations of one unit by the rules, and notes what became of each.

    Args:
        simulator: The simulator, with the unit's scene loaded.
        unit: The unit of work.
        file: The file that holds the unit's episodes.
        rules: The rules that decide which demonstrations and steps are left out.
        inserts_objects: Put each episode's objects into the scene, where they stay for rendering.
        is_scripted: A function that says whether a script made the demonstration at a position.
    """

    def __init__(
        self,
        simulator: Simulator,
        unit: Unit,
        file: EpisodeFile,
        rules: PackingRules,
        inserts_objects: bool,
        is_scripted: Callable[[int], bool],
    ) -> None:
        self._simulator = simulator
        self._unit = unit
        self._file = file
        self._rules = rules
        self._inserts_objects = inserts_objects
        self._is_scripted = is_scripted
        self._navmesh_check = NavmeshCheck(simulator)
        self._is_stop = simulator.protocol.action_space.is_stop
        self.outcomes: list[PackingOutcome] = []

    def replay(self, position: int, episode: Episode) -> Replayed | None:
        """Replay the episode that is at `position` in the file. Return None if it is left out."""
        outcome = PackingOutcome(self._unit.scene_name, episode.episode_id, steps_read=0)
        shown = episode.demonstration
        if shown:
            outcome.steps_read = len(shown.actions) + shown.steps_after_stop
        self.outcomes.append(outcome)
        self._simulator.insert(())
        try:
            if position in self._unit.crashed:
                raise LeftOut(CRASHED)
            outcome.off_navmesh = self._navmesh_check.offsets(episode)
            replayed, dropped = self._replay(position, episode)
            has_failed = replayed.sample.success is False
            if has_failed and self._rules.failed == "auto" and self._is_scripted(position):
                raise LeftOut(FAILED_REPLAY)
        except LeftOut as reason:
            outcome.left_out = str(reason)
            return None
        outcome.mark_packed(replayed.sample, dropped)
        return replayed

    def _replay(self, position: int, episode: Episode) -> tuple[Replayed, dict[str, int]]:
        """Return the replay, and the number of steps that were dropped for each reason."""
        shown = self._usable_demonstration(position, episode)
        if self._inserts_objects:
            self._simulator.insert(episode.inserted_objects)
        poses, drift = self._follow(episode.start, shown)
        success, wrong_stops = self._judge(episode, shown, poses)
        if success is False and self._rules.failed == "leave-out":
            raise LeftOut(FAILED_REPLAY)

        odometry = [gps_and_compass(episode.start, pose) for pose in poses]
        blocked = np.array(list(map(was_blocked, shown.actions.tolist(), odometry, odometry[1:])))
        max_steps = self._simulator.protocol.max_steps
        kept, dropped = steps_to_keep(self._rules, max_steps, blocked, _unknown(shown), wrong_stops)
        if shown.steps_after_stop:
            dropped = {"after STOP": shown.steps_after_stop} | dropped

        gps = np.array([odometry[step][0] for step in kept])
        compass = np.array([odometry[step][1] for step in kept])
        arrays = step_arrays(shown.actions[kept], shown.labels[kept], gps, compass)
        arrays |= {name: array[kept] for name, array in shown.of_play.items()}
        sample = Sample(
            scene=self._unit.scene_name,
            episode_id=episode.episode_id,
            goal=episode.goal.name,
            arrays=arrays,
            success=success,
            drift=drift,
            outcome=shown.outcome,
        )
        kept_poses = [poses[step] for step in kept]
        return Replayed(sample, kept_poses, gps, compass, blocked[kept], kept), dropped

    def _usable_demonstration(self, position: int, episode: Episode) -> Demonstration:
        """Return the episode's demonstration, unless the rules object to it before its replay."""
        rules = self._rules
        shown = episode.demonstration
        if shown is None or not len(shown.actions):
            raise LeftOut("no demonstration")
        if episode.has_inserted_objects and rules.inserted_objects == "leave-out":
            raise LeftOut("inserted objects")
        if episode.has_inserted_objects and self._inserts_objects and not episode.inserted_objects:
            raise LeftOut("inserted objects without positions")
        unknown = _unknown(shown)
        if unknown.any() and rules.unknown_actions == "leave-out":
            raise LeftOut("unknown action")
        if unknown.any() and rules.unknown_actions == "refuse":
            raise OnavError(
                f"{self._file.name_episode(position)}: step {unknown.argmax() + 1} is not one of "
                "the six actions that onav learns."
            )
        if shown.poses is None and rules.replay == "pose":
            raise LeftOut("agent_state is missing")
        return shown

    def _follow(self, start: Pose, shown: Demonstration) -> tuple[list[Pose], float | None]:
        """Return the T + 1 poses, and how far the actions stray from any recorded poses."""
        walked = [start]
        for action in shown.actions.tolist():
            pose, _ = self._simulator.move(walked[-1], action)
            walked.append(pose)
        still_working()
        if shown.poses is None:
            return walked, None

        recorded = _recorded_poses(walked, shown.poses)
        gaps = [math.dist(a.position, b.position) for a, b in zip(walked, recorded, strict=True)]
        drift = round(max(gaps), 4)
        if self._rules.replay == "action":
            return walked, drift
        return recorded, drift

    def _judge(
        self, episode: Episode, shown: Demonstration, poses: list[Pose]
    ) -> tuple[bool | None, np.ndarray]:
        """Return whether it succeeded, if that is known, and a mask [T] of its wrong STOP labels.

        A label is wrong if an expert says STOP where stopping would fail. The demonstration's own
        last STOP is never among these: it is stored, and training leaves it out.
        """
        wrong_stops = np.zeros(len(shown.actions), bool)
        is_missing = episode.goal.is_inserted and not self._inserts_objects
        if is_missing or not episode.goal.is_located:
            return None, wrong_stops
        goal = GoalDistance(self._simulator, episode.goal)

        def has_arrived(pose: Pose) -> bool:
            return bool(goal.as_scored(pose.position) < goal.success_distance)

        success = None
        experts_stops = self._is_stop(shown.labels)
        if not shown.is_relabelled:
            success = bool(self._is_stop(shown.actions[-1])) and has_arrived(poses[-1])
            experts_stops &= ~self._is_stop(shown.actions)
        if self._rules.failed != "keep":
            for step in np.flatnonzero(experts_stops):
                wrong_stops[step] = not has_arrived(poses[step])
        return success, wrong_stops


def _unknown(shown: Demonstration) -> np.ndarray:
    """Return a mask [T] of the steps whose action or label the protocol lacks."""
    return np.asarray((shown.actions < 0) | (shown.labels < 0))


def _recorded_poses(walked: list[Pose], rows: np.ndarray) -> list[Pose]:
    """Return the poses that `rows` [T, 7] record. What they lack comes from the `walked` poses."""
    has_rotations = not np.isnan(rows[0, 3])
    if not has_rotations and _walks_askew(walked, rows[:, :3]):
        raise LeftOut("locations that do not fit start_rotation")
    recorded = [walked[0]]
    for row, pose in zip(rows.tolist(), walked[1:], strict=True):
        rotation = pose.rotation if math.isnan(row[3]) else tuple(row[3:])
        recorded.append(Pose(tuple(row[:3]), rotation, pose.tilt))
    return recorded


def _walks_askew(walked: list[Pose], positions: np.ndarray) -> bool:
    """Return True if nearly all moves between `positions` [T, 3] miss the way that it faces."""
    moves = np.diff([walked[0].position, *positions], axis=0)[:, ::2]
    errors = [
        abs(wrap_angle(math.atan2(-x, -z) - pose.yaw))
        for (x, z), pose in zip(moves.tolist(), walked, strict=False)
        if math.hypot(x, z) > _SHORTEST_MOVE
    ]
    return bool(errors and np.quantile(errors, 0.25) > _ASKEW)
