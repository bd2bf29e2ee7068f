"""How an episode went: its scores, how it ended, and what it saw of its goal."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from onav.evaluation.wrong_stops import SceneObjects
from onav.formats.evaluation import Cause, Ending, EpisodeResult, Sight, StoppedAt
from onav.sim.environment import Environment
from onav.sim.navmesh_check import Offsets
from onav.spec.episode import Episode
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, is_in_view, pixels_of
from onav.support.errors import OnavError
from onav.tasks.task import Task

_STUCK_STEPS = 50
_STUCK_RADIUS = 0.5
"""An agent is stuck if its last steps all lie within so many metres of where it ends."""
_LEFT_BY = 1.0
"""An agent has left a goal that it saw if it ends so many metres farther off than it once was."""


@dataclass
class EpisodeMonitor:
    """Follows one episode. It knows more than the agent does."""

    objects: SceneObjects
    distances: list[float] = field(default_factory=list)
    """They are the distances to the goal after each step."""
    first_sighting: int | None = None
    stopped_at: StoppedAt | None = None

    def see(self, environment: Environment, before: Observation) -> None:
        """Note a step. Only now may it use the simulator, which then goes on to other episodes."""
        if self.first_sighting is None:
            goal_pixels = pixels_of(environment.goal_ids, before.frames["semantic"])
            if is_in_view(goal_pixels):
                self.first_sighting = len(self.distances)
        self.distances.append(environment.distance())
        if _chose_to_stop(environment) and not environment.scores().success:
            self.stopped_at = self.objects.faced_by(environment)

    def result(self, played: Environment, offsets: Offsets | None) -> EpisodeResult:
        scores = played.scores()
        distances = [played.start_distance, *self.distances]
        ending = _ending(played, distances, offsets)
        sight = None
        saw_goal = None
        if played.goal_ids:
            sight = self._sight(distances)
            saw_goal = self.first_sighting is not None
        return EpisodeResult(
            **_names(played.episode),
            **scores._asdict(),
            oracle_success=float(min(distances) < played.goal.success_distance),
            steps=len(played.actions),
            collisions=sum(played.collisions),
            start_distance=distances[0] if math.isfinite(distances[0]) else None,
            ending=ending,
            sight=sight,
            stopped_at=self.stopped_at if ending == "wrong stop" else None,
            saw_goal=saw_goal,
            cause=_cause(ending, sight),
            off_navmesh=offsets,
        )

    def _sight(self, distances: list[float]) -> Sight:
        if self.first_sighting is None:
            return "never saw the goal"
        if distances[-1] > min(distances[self.first_sighting :]) + _LEFT_BY:
            return "saw it and left"
        return "saw it and stayed"


def _ending(played: Environment, distances: list[float], offsets: Offsets | None) -> Ending:
    if played.scores().success:
        return "success"
    if math.isinf(distances[0]):
        return "unreachable"
    reach = played.goal.success_distance
    if offsets and offsets.view_points >= reach and min(distances) >= reach:
        return "off the navmesh"
    if _chose_to_stop(played):
        return "wrong stop"
    if _is_stuck(played):
        return "stuck"
    if played.was_made_to_stop:
        return "forced stop"
    return "out of steps"


def _cause(ending: Ending, sight: Sight | None) -> Cause | None:
    if ending == "success":
        return None
    if ending in ("stuck", "off the navmesh", "unreachable", "crashed"):
        return ending
    if sight in ("never saw the goal", "saw it and left"):
        return sight
    if ending == "wrong stop":
        return "stopped too far"
    return "out of steps"


def _chose_to_stop(played: Environment) -> bool:
    return played.stopped and not played.was_made_to_stop


def _is_stuck(played: Environment) -> bool:
    steps = round(_STUCK_STEPS * _steps_to_a_stride(played.simulator.protocol))
    recent = [pose.position for pose in played.poses[-steps:]]
    has_stayed = all(math.dist(position, recent[-1]) < _STUCK_RADIUS for position in recent)
    return len(recent) == steps and has_stayed


def _steps_to_a_stride(protocol: Protocol) -> float:
    control = protocol.velocity_control
    if control is None:
        return 1
    return max(1, protocol.forward_step / (control.linear_range[1] * control.time_step))


def with_task_scores(result: EpisodeResult, task: Task, played: Environment) -> EpisodeResult:
    given = task.scores(played.episode, played.poses, played.scores())
    scores = {name: float(value) for name, value in given.items()}
    for name, value in scores.items():
        if name in EpisodeResult.__struct_fields__ or not math.isfinite(value):
            raise OnavError(
                f"{type(task).__name__}.scores gave {name} = {value} in episode "
                f"{result.episode_id}. Each score must be finite, and have a name of its own."
            )
    return msgspec.structs.replace(result, task_scores=scores or msgspec.UNSET)


def _names(episode: Episode) -> dict[str, Any]:
    return {
        "scene": episode.scene,
        "episode_id": episode.episode_id,
        "identity": episode.identity,
        "goal": episode.goal.category,
        "instruction": episode.goal.text or msgspec.UNSET,
        "language": episode.goal.language or msgspec.UNSET,
    }


def unplayed(episode: Episode, ending: Literal["unreachable", "crashed"]) -> EpisodeResult:
    return EpisodeResult(**_names(episode), ending=ending, cause=ending)
