"""Following instructions, in the form of VLN-CE's episodes for R2R."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from scipy.spatial.distance import cdist

from onav.spec.actions import Action
from onav.spec.episode import Demonstration, Episode, Goal
from onav.spec.pose import Pose
from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor
from onav.spec.streams import GOAL_TEXT
from onav.support.json_files import read_json
from onav.tasks.demonstrations import action_codes, up_to_stop
from onav.tasks.file_schema import Position, WrittenAction
from onav.tasks.pointnav import PointEntry
from onav.tasks.raw_file import RawFile
from onav.tasks.task import WITHOUT_LOOKING, GoalText, Scores, Task, path_length

_USUAL_RADIUS = 3.0
_SAME_PLACE = 0.5
"""An episode's start may be this many metres from its first location, which is on the navmesh."""


class _Instruction(msgspec.Struct):
    instruction_text: str


class _Entry(PointEntry, kw_only=True):
    instruction: _Instruction
    reference_path: list[Position] | None = None


class _Truth(msgspec.Struct):
    locations: list[Position]
    """These are the start, and then one for each forward move."""
    actions: list[WrittenAction] = []


class VLN(Task):
    """Follow an instruction. Demonstrations and nDTW come from SPLIT_gt.json.gz beside the file."""

    episode_type = _Entry
    actions = WITHOUT_LOOKING
    goal_name = "instruction"

    def goal(self, episode: _Entry, file: RawFile) -> Goal:
        text = episode.instruction.instruction_text.strip()
        if not text:
            raise ValueError("instruction_text is empty")
        if not episode.goals:
            return Goal("instruction", np.empty(0), is_point=True, text=text)
        point = episode.point
        truth = _truth_of(episode, file)
        details = None
        if truth:
            details = {"locations": truth.locations, "radius": point.radius}
        return Goal(
            "instruction",
            np.array(point.position),
            episode.objects,
            details=details,
            is_point=True,
            text=text,
            route=tuple(episode.reference_path or [point.position]),
        )

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        return {GOAL_TEXT: GoalText(protocol)}

    def demonstration(self, episode: _Entry, file: RawFile) -> Demonstration | None:
        truth = _truth_of(episode, file)
        if truth is None or not truth.actions:
            return None
        actions = action_codes("its actions in _gt", truth.actions)
        poses = None
        moves = np.cumsum(actions == Action.MOVE_FORWARD)
        if moves[-1] + 1 == len(truth.locations):
            poses = np.full((len(actions), 7), np.nan)
            poses[:, :3] = np.array(truth.locations)[moves]
        return up_to_stop(actions, actions, poses)

    def scores(self, episode: Episode, poses: Sequence[Pose], usual: Scores) -> dict[str, float]:
        scores = {"path_length": path_length(poses)}
        if usual.distance_to_goal is not None:
            scores["navigation_error"] = usual.distance_to_goal
        truth = episode.goal.details
        if truth:
            visited = [position for position, _ in groupby(pose.position for pose in poses)]
            fidelity = ndtw(visited, truth["locations"], truth["radius"] or _USUAL_RADIUS)
            scores |= {"ndtw": fidelity, "sdtw": usual.success * fidelity}
        return scores

    def prediction(self, poses: Sequence[Pose], stopped: bool) -> list[dict[str, Any]]:
        steps = [{"position": p.position, "heading": p.yaw, "stop": False} for p in poses]
        steps[-1]["stop"] = stopped
        return steps


def _truth_of(episode: _Entry, file: RawFile) -> _Truth | None:
    """Return the episode's entry in SPLIT_gt.json.gz, if it has goals and there is such a file."""
    if not episode.goals:
        return None
    if _Truth not in file.cache:
        path = file.ground_truth_path
        file.cache[_Truth] = read_json(path, dict[str, _Truth]) if path else None
    if file.cache[_Truth] is None:
        return None
    truth: _Truth | None = file.cache[_Truth].get(str(episode.episode_id))
    if truth is None or not truth.locations:
        raise ValueError(f"{file.ground_truth_path} has no locations for it")
    if math.dist(truth.locations[0], episode.start_position) > _SAME_PLACE:
        raise ValueError(f"it starts elsewhere in {file.ground_truth_path}. Is that its split's?")
    return truth


def ndtw(path: Sequence[Position], reference: Sequence[Position], radius: float) -> float:
    """Return the normalised dynamic time warping (Ilharco et al., 2019), aligned exactly."""
    above = [0.0] + [math.inf] * len(reference)
    for gaps in cdist(path, reference).tolist():
        row = [math.inf]
        for column, gap in enumerate(gaps):
            row.append(gap + min(above[column], above[column + 1], row[column]))
        above = row
    return math.exp(-above[-1] / (len(reference) * radius))
