"""A task reads an episode's goal, gives the goal's streams, and scores the episode."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from onav.spec.actions import Action
from onav.spec.episode import Demonstration, Episode, Goal
from onav.spec.pose import Pose
from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor, SensorSuite, State
from onav.spec.streams import GOAL_TEXT, Stream
from onav.support.components import Component, build, code_of
from onav.support.errors import OnavError

if TYPE_CHECKING:
    from onav.tasks.episode_file import EpisodeFile

_OBJECTNAV = {"class_path": "onav.ObjectNav"}
_MOST_TEXT_BYTES = 2048

WITHOUT_LOOKING = tuple(Action)[:4]


class Task:
    """What episodes ask for. A protocol names its task, and its options are keyword-only arguments.

    Success, SPL and soft SPL are measured to the goal's view points in every task. One with fewer
    than the six actions lists its own in `actions`.
    """

    episode_type: ClassVar[Any] = dict
    """What each episode's JSON is decoded into for `goal`. A msgspec struct is checked and fast."""
    actions: ClassVar[tuple[Action, ...]] = tuple(Action)
    goal_name: ClassVar[str | None] = None
    """The `name` of all its goals, if they have one."""

    def goal(self, episode: Any, file: "EpisodeFile") -> Goal:
        """An episode's goal. Raises ValueError, with the reason, if it has none.

        Args:
            episode: As it is written in the file.
            file: `file.table(name)` gives a top-level entry, and `file.cache` is a dictionary for
                whatever its episodes share.
        """
        raise NotImplementedError

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        """The goal's streams by name, beside its category, which is always the stream `goal`.

        Args:
            protocol: To make the sensors with.
        """
        return {}

    def demonstration(self, episode: Any, file: "EpisodeFile") -> Demonstration | None:
        """For an episode that has no `reference_replay`: any that the benchmark keeps elsewhere.

        Args:
            episode: As for `goal`.
            file: As for `goal`.
        """
        return None

    def scores(self, episode: Episode, poses: Sequence[Pose], usual: "Scores") -> dict[str, float]:
        """Further metrics by name. Evaluations hold each one's mean and interval.

        Args:
            episode: With its `goal` and `start`.
            poses: The start, and then the pose after each action.
            usual: Its `success`, `spl`, `soft_spl` and `distance_to_goal`.
        """
        return {}

    def prediction(self, poses: Sequence[Pose], stopped: bool) -> Any:
        """What a leaderboard takes for an episode, as JSON could hold it. None if there is none.

        Args:
            poses: As for `scores`.
            stopped: Whether the last action was STOP.
        """
        return None


def goal_in(state: State) -> Goal:
    if state.episode is None:
        raise OnavError("a recording has no episode, so give it in `streams`")
    return state.episode.goal


def in_words(name: str) -> str:
    """`tv_monitor` is `tv monitor`."""
    return " ".join(name.replace("_", " ").split())


class GoalText(Sensor):
    """The goal's text, or else its name."""

    stream = Stream("uint8", (_MOST_TEXT_BYTES,), "text", "episode", goal="text")

    def read(self, state: State) -> str:
        goal = goal_in(state)
        return goal.text or in_words(goal.name)


class _GoalName(GoalText):
    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return values


def task_of(protocol: Protocol | None) -> Task:
    return build((protocol and protocol.task) or _OBJECTNAV, Task)


def task_code(protocol: Protocol) -> dict[str, str]:
    """Digests of the source of a task of the user's."""
    return code_of([protocol.task] if protocol.task else [])


def sensors_of(
    protocol: Protocol, components: Mapping[str, Component], only: Collection[str] | None = None
) -> SensorSuite:
    """The task's sensors and a recipe's, or `only` those of some streams, such as the text."""
    if only is not None and not only:
        return SensorSuite({})
    sensors = task_of(protocol).sensors(protocol)
    if shared := sensors.keys() & components.keys():
        raise OnavError(f"The task already has a sensor {min(shared)}. Name yours otherwise.")
    wanted = {*sensors, *components} if only is None else only
    if GOAL_TEXT in wanted:
        sensors.setdefault(GOAL_TEXT, _GoalName(protocol))
    sensors |= {
        name: build(c, Sensor, protocol) for name, c in components.items() if name in wanted
    }
    return SensorSuite({name: sensors[name] for name in sorted(sensors) if name in wanted})


class Scores(NamedTuple):
    """As habitat-lab computes them. None stands where Habitat gives inf or nan."""

    success: float
    spl: float | None
    soft_spl: float | None
    distance_to_goal: float | None


def path_length(poses: Sequence[Pose]) -> float:
    return sum(math.dist(a.position, b.position) for a, b in pairwise(poses))


def score(
    start_distance: float, distance: float, walked: float, stopped: bool, success_distance: float
) -> Scores:
    success = float(stopped and distance < success_distance)
    known_distance = distance if math.isfinite(distance) else None
    if not math.isfinite(start_distance):
        return Scores(success, None, None, known_distance)
    if start_distance == 0:  # Habitat divides by zero here; these are its formulas' limits.
        efficiency, progress = float(walked == 0), float(distance == 0)
    else:
        efficiency = start_distance / max(start_distance, walked)
        progress = max(0.0, 1 - distance / start_distance)
    return Scores(success, success * efficiency, progress * efficiency, known_distance)
