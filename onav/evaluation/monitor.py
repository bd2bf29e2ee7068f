"""How an episode went, and why it failed if it did."""

import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from onav.formats.evaluation import Cause, EpisodeResult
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

    distances: list[float] = field(default_factory=list)
    """They are the distances to the goal after each step."""
    first_sighting: int | None = None

    def see(self, environment: Environment, before: Observation) -> None:
        if self.first_sighting is None:
            goal_pixels = pixels_of(environment.goal_ids, before.frames["semantic"])
            if is_in_view(goal_pixels):
                self.first_sighting = len(self.distances)
        self.distances.append(environment.distance())

    def result(self, played: Environment, offsets: Offsets | None) -> EpisodeResult:
        scores = played.scores()
        distances = [played.start_distance, *self.distances]
        saw_goal = None
        if played.goal_ids:
            saw_goal = self.first_sighting is not None
        cause = None
        if not scores.success:
            cause = self._cause(played, distances, saw_goal, offsets)
        return EpisodeResult(
            **_names(played.episode),
            **scores._asdict(),
            oracle_success=float(min(distances) < played.goal.success_distance),
            steps=len(played.actions),
            collisions=sum(played.collisions),
            start_distance=distances[0] if math.isfinite(distances[0]) else None,
            saw_goal=saw_goal,
            cause=cause,
            off_navmesh=offsets,
        )

    def _cause(
        self,
        played: Environment,
        distances: list[float],
        saw_goal: bool | None,
        offsets: Offsets | None,
    ) -> Cause:
        if math.isinf(distances[0]):
            return "unreachable"
        reach = played.goal.success_distance
        if offsets and offsets.view_points >= reach and min(distances) >= reach:
            return "off the navmesh"
        steps = round(_STUCK_STEPS * _steps_to_a_stride(played.simulator.protocol))
        recent = [pose.position for pose in played.poses[-steps:]]
        stayed = all(math.dist(position, recent[-1]) < _STUCK_RADIUS for position in recent)
        chose_to_stop = played.stopped and not played.was_made_to_stop
        if not chose_to_stop and len(recent) == steps and stayed:
            return "stuck"
        if saw_goal is False:
            return "never saw the goal"
        if saw_goal and distances[-1] > min(distances[self.first_sighting :]) + _LEFT_BY:
            return "saw it and left"
        if chose_to_stop:
            return "stopped too far"
        return "out of steps"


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


def unplayed(episode: Episode, cause: Cause) -> EpisodeResult:
    return EpisodeResult(**_names(episode), cause=cause)
