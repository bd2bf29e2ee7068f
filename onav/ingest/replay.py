"""Replaying a demonstration without rendering: the poses to render, and how well it went."""

import math
from typing import NamedTuple

import numpy as np

from onav.sim.environment import GoalDistance
from onav.sim.jobs.workers import still_working
from onav.sim.simulator import Simulator
from onav.spec.actions import Action
from onav.spec.episode import Demonstration, Episode
from onav.spec.pose import Pose, gps_and_compass, wrap_angle
from onav.spec.recipe import PackingRules
from onav.spec.sensors import was_blocked

_SHORTEST_MOVE, _ASKEW = 0.1, math.radians(5)


class LeftOut(Exception):
    """Its message is the reason, as the account gives it."""


class Refused(ValueError):
    """The rules say to stop at such a demonstration."""


class Replayed(NamedTuple):
    poses: list[Pose]
    """Before each step that is kept."""
    actions: np.ndarray  # [T]
    labels: np.ndarray  # [T]
    gps: np.ndarray  # [T, 2]
    compass: np.ndarray  # [T]
    success: bool | None
    drift: float | None
    """The farthest that replaying the actions strays from the recorded poses, if there are any."""
    dropped_steps: dict[str, int]
    kept: np.ndarray  # [T]: each step's place in the demonstration
    blocked: np.ndarray  # bool [T]


def replay(simulator: Simulator, episode: Episode, rules: PackingRules, inserts: bool) -> Replayed:
    """With `inserts`, the episode's objects go into the scene, and stay there for rendering."""
    shown, protocol = episode.demonstration, simulator.protocol
    if shown is None or not len(shown.actions):
        raise LeftOut("no demonstration")
    if episode.has_inserted_objects and rules.inserted_objects == "leave-out":
        raise LeftOut("inserted objects")
    if episode.has_inserted_objects and inserts and not episode.inserted_objects:
        raise LeftOut("inserted objects without positions")
    unknown = (shown.actions < 0) | (shown.labels < 0)
    if unknown.any() and rules.unknown_actions == "leave-out":
        raise LeftOut("unknown action")
    if unknown.any() and rules.unknown_actions == "refuse":
        raise Refused(f"step {unknown.argmax() + 1} is not one of ObjectNav's six actions")
    if shown.poses is None and rules.replay == "pose":
        raise LeftOut("agent_state is missing")

    simulator.insert(episode.inserted_objects if inserts else ())
    poses, drift = _walk(simulator, episode.start, shown.actions), None
    if shown.poses is not None:
        if np.isnan(shown.poses[0, 3]) and _walks_askew(poses, shown.poses[:, :3]):
            raise LeftOut("locations that do not fit start_rotation")
        recorded = [episode.start] + [
            Pose(
                tuple(row[:3]),
                walked.rotation if math.isnan(row[3]) else tuple(row[3:]),
                walked.tilt,
            )
            for row, walked in zip(shown.poses.tolist(), poses[1:], strict=True)
        ]
        gaps = (math.dist(a.position, b.position) for a, b in zip(poses, recorded, strict=True))
        drift = round(max(gaps), 4)
        poses = poses if rules.replay == "action" else recorded

    success = None
    has_goal = episode.goal.is_located and (inserts or not episode.goal.is_inserted)
    wrong_stops = np.zeros_like(unknown)
    if has_goal:
        goal = GoalDistance(simulator, episode.goal)
        if not shown.is_relabelled:
            success = bool(shown.actions[-1] == Action.STOP and _has_arrived(goal, poses[-1]))
        if rules.failed != "keep":
            wrong_stops = _wrong_stops(shown, poses, goal)
    if success is False and rules.failed == "leave-out":
        raise LeftOut("failed replay")

    odometry = [gps_and_compass(episode.start, pose) for pose in poses]
    blocked = np.array(list(map(was_blocked, shown.actions.tolist(), odometry, odometry[1:])))
    kept, dropped = steps_to_keep(unknown, blocked, rules, protocol.max_steps, wrong_stops)
    return Replayed(
        [poses[step] for step in kept],
        shown.actions[kept],
        shown.labels[kept],
        np.array([odometry[step][0] for step in kept]),
        np.array([odometry[step][1] for step in kept]),
        success,
        drift,
        ({"after STOP": shown.steps_after_stop} if shown.steps_after_stop else {}) | dropped,
        kept,
        blocked[kept],
    )


def _has_arrived(goal: GoalDistance, pose: Pose) -> bool:
    return bool(goal.as_scored(pose.position) < goal.success_distance)


def _wrong_stops(shown: Demonstration, poses: list[Pose], goal: GoalDistance) -> np.ndarray:
    """Return a mask [T] of the steps that an expert labels STOP where stopping would fail.

    A demonstration's own last STOP is not among them. It is stored, and training leaves it out.
    """
    wrong = shown.labels == Action.STOP
    if not shown.is_relabelled:
        wrong &= shown.actions != Action.STOP
    for step in np.flatnonzero(wrong):
        wrong[step] = not _has_arrived(goal, poses[step])
    return np.asarray(wrong)


def _walks_askew(walked: list[Pose], positions: np.ndarray) -> bool:
    """Whether nearly all moves between `positions` [T, 3] go another way than the agent faces."""
    moves = np.diff([walked[0].position, *positions], axis=0)[:, ::2]
    errors = [
        abs(wrap_angle(math.atan2(-x, -z) - pose.yaw))
        for (x, z), pose in zip(moves.tolist(), walked, strict=False)
        if math.hypot(x, z) > _SHORTEST_MOVE
    ]
    return bool(errors and np.quantile(errors, 0.25) > _ASKEW)


def steps_to_keep(
    unknown: np.ndarray,
    blocked: np.ndarray,
    rules: PackingRules,
    max_steps: int,
    wrong_stops: np.ndarray | None = None,
) -> tuple[np.ndarray, dict[str, int]]:
    """From masks [T]: the places of the steps that stay, and how many go for each reason."""
    unwanted = blocked & ~unknown & (rules.blocked_steps == "drop")
    mislabelled = np.zeros_like(unknown) if wrong_stops is None else wrong_stops
    mislabelled = mislabelled & ~unknown & ~unwanted
    kept = np.flatnonzero(~(unknown | unwanted | mislabelled))
    excess = 0 if rules.overlong == "keep" else max(0, len(kept) - max_steps)
    if excess and rules.overlong == "leave-out":
        raise LeftOut("overlong")
    if len(kept) == excess:
        raise LeftOut("no steps left")
    counts = {
        "unknown action": int(unknown.sum()),
        "blocked": int(unwanted.sum()),
        "labelled STOP away from the goal": int(mislabelled.sum()),
        "over the step limit": excess,
    }
    return kept[: len(kept) - excess], {reason: n for reason, n in counts.items() if n}


def _walk(simulator: Simulator, start: Pose, actions: np.ndarray) -> list[Pose]:
    poses = [start]
    for action in actions.tolist():
        pose, _ = simulator.move(poses[-1], action)
        poses.append(pose)
    still_working()
    return poses
