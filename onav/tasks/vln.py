"""Following instructions, in the form of VLN-CE's episodes for R2R and RxR."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from onav.spec.episode import Demonstration, Episode, Goal
from onav.spec.pose import Pose
from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor
from onav.spec.streams import GOAL_TEXT
from onav.tasks.file_schema import Position
from onav.tasks.ground_truth import demonstration_in, truth_of
from onav.tasks.pointnav import PointEntry
from onav.tasks.raw_file import RawFile
from onav.tasks.task import WITHOUT_LOOKING, GoalText, Scores, Task, path_length
from onav.tasks.warping import ndtw

_USUAL_RADIUS = 3.0


class _Instruction(msgspec.Struct):
    instruction_text: str
    language: str | None = None
    instruction_id: int | str | None = None


class _Entry(PointEntry, kw_only=True):
    instruction: _Instruction
    reference_path: list[Position] | None = None


class VLN(Task):
    """Follow an instruction. Demonstrations and nDTW come from SPLIT_gt.json.gz beside the file."""

    episode_type = _Entry
    actions = WITHOUT_LOOKING
    goal_name = "instruction"
    _turn_degrees: float | None = None
    _fast_dtw = False

    def adopt(self, protocol: Protocol) -> None:
        super().adopt(protocol)
        self._turn_degrees = protocol.turn_degrees
        self._fast_dtw = protocol.fast_dtw

    def goal(self, episode: _Entry, file: RawFile) -> Goal:
        instruction = episode.instruction
        text = instruction.instruction_text.strip()
        if not text:
            raise ValueError("instruction_text is empty")
        if not episode.goals:
            return Goal(
                "instruction",
                np.empty(0),
                is_point=True,
                text=text,
                language=instruction.language,
                text_id=_id_for_leaderboard(instruction),
            )
        point = episode.point
        truth = truth_of(episode, file)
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
            language=instruction.language,
        )

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        return {GOAL_TEXT: GoalText(protocol)}

    def demonstration(self, episode: _Entry, file: RawFile) -> Demonstration | None:
        if not episode.goals:
            return None
        truth = truth_of(episode, file)
        if truth is None or not truth.actions:
            return None
        start = Pose(episode.start_position, episode.start_rotation)
        return demonstration_in(truth, start, self._turn_degrees)

    def scores(self, episode: Episode, poses: Sequence[Pose], usual: Scores) -> dict[str, float]:
        scores = {"path_length": path_length(poses)}
        if usual.distance_to_goal is not None:
            scores["navigation_error"] = usual.distance_to_goal
        truth = episode.goal.details
        if truth:
            visited = [position for position, _ in groupby(pose.position for pose in poses)]
            radius = truth["radius"] or _USUAL_RADIUS
            fidelity = ndtw(visited, truth["locations"], radius, self._fast_dtw)
            scores |= {"ndtw": fidelity, "sdtw": usual.success * fidelity}
        return scores

    def prediction(self, poses: Sequence[Pose], stopped: bool) -> list[dict[str, Any]]:
        steps = [{"position": p.position, "heading": p.yaw, "stop": False} for p in poses]
        steps[-1]["stop"] = stopped
        return steps


def _id_for_leaderboard(instruction: _Instruction) -> int | None:
    """Return the number by which RxR's leaderboard knows an instruction. R2R's have none."""
    if not instruction.language:
        return None
    written = instruction.instruction_id
    if not str(written).isdecimal():
        raise ValueError(f"instruction.instruction_id must be a whole number, not {written!r}")
    return int(str(written))
