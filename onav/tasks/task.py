"""A task reads an episode's goal, gives the goal's streams, and scores the episode."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from onav.spec.actions import Action
from onav.spec.episode import Demonstration, Episode, Goal
from onav.spec.pose import Pose
from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor, SensorSuite, State
from onav.spec.streams import GOAL_TEXT, Stream
from onav.support.components import Component, build, code_of
from onav.support.errors import OnavError
from onav.tasks.raw_file import RawFile

_OBJECTNAV = {"class_path": "onav.ObjectNav"}
_MOST_TEXT_BYTES = 16_384
"""A letter of Hindi or Telugu takes three bytes, so this holds about 6,000 of them."""

WITHOUT_LOOKING = tuple(Action)[:4]


class Task:
    """What episodes ask for. A protocol names its task, and its options are keyword-only arguments.

    Success, SPL and soft SPL are measured to the goal's view points in every task. One with fewer
    than the six actions lists its own in `actions`.
    """

    episode_type: ClassVar[Any] = dict
    """Each episode's JSON is decoded into this for `goal`. A msgspec struct is checked and fast."""
    actions: tuple[Action, ...] = tuple(Action)
    goal_name: ClassVar[str | None] = None
    """This is the `name` of all its goals, if they share one."""

    def adopt(self, protocol: Protocol) -> None:
        """Take on the protocol's rules, before any episode is read. Call it in an override too.

        Args:
            protocol: The protocol that names this task.
        """
        if protocol.looks:
            self.actions = tuple(Action)

    def goal(self, episode: Any, file: RawFile) -> Goal:
        """Return an episode's goal. Raise ValueError, with the reason, if it has none.

        Args:
            episode: The episode as it is written in the file.
            file: The episode's file. `file.table(name)` gives a top-level entry, and `file.cache`
                is a dictionary for whatever its episodes share.
        """
        raise NotImplementedError

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        """Return the sensors of the goal's streams by name. Its category is always in `goal`.

        Args:
            protocol: The protocol to make the sensors with.
        """
        return {}

    def demonstration(self, episode: Any, file: RawFile) -> Demonstration | None:
        """Return the demonstration of an episode without a `reference_replay`, if there is any.

        Args:
            episode: The episode as it is written in the file.
            file: The episode's file, as `goal` gets it.
        """
        return None

    def scores(self, episode: Episode, poses: Sequence[Pose], usual: "Scores") -> dict[str, float]:
        """Return further metrics by name. Evaluations hold each one's mean and interval.

        Args:
            episode: The episode, with its `goal` and `start`.
            poses: The start, and then the pose after each action.
            usual: The episode's `success`, `spl`, `soft_spl` and `distance_to_goal`.
        """
        return {}

    def prediction(self, poses: Sequence[Pose], stopped: bool) -> Any:
        """Return what a leaderboard takes for an episode, as JSON could hold it, or else None.

        Args:
            poses: The start, and then the pose after each action.
            stopped: Whether the last action was STOP.
        """
        return None


def goal_in(state: State) -> Goal:
    if state.episode is None:
        raise OnavError("a recording has no episode, so give it in `streams`")
    return state.episode.goal


def in_words(name: str) -> str:
    """Return a goal's name as words: `tv_monitor` is `tv monitor`."""
    return " ".join(name.replace("_", " ").split())


class GoalText(Sensor):
    """The sensor of the goal's text, or else of its name."""

    stream = Stream("uint8", (_MOST_TEXT_BYTES,), "text", "episode", goal="text")

    def read(self, state: State) -> str:
        goal = goal_in(state)
        return goal.text or in_words(goal.name)


class _GoalName(GoalText):
    """The goal's name as text. Unlike an instruction, it is the same in a mirror."""

    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return values


class GoalImage(Sensor):
    """The sensor of the image that the simulator takes at the goal's `view`."""

    def __init__(self, protocol: Protocol, width: int, height: int) -> None:
        super().__init__(protocol)
        self.stream = Stream("uint8", (height, width, 3), "color", "episode", goal="image")
        self._size = (width, height)

    def read(self, state: State) -> np.ndarray:
        view = goal_in(state).view
        if view is None or state.photograph is None:
            raise OnavError("only a simulator can take the goal's image. Pack the demonstrations")
        image = Image.fromarray(state.photograph(view))
        return np.array(image.resize(self._size, Image.Resampling.BILINEAR))


def task_of(protocol: Protocol | None) -> Task:
    if protocol is None:
        return build(_OBJECTNAV, Task)
    task = build(protocol.task or _OBJECTNAV, Task)
    task.adopt(protocol)
    return task


def task_code(protocol: Protocol) -> dict[str, str]:
    """Return the digests of the source of a task of the user's."""
    if not protocol.task:
        return {}
    return code_of([protocol.task])


def sensors_of(
    protocol: Protocol, components: Mapping[str, Component], only: Collection[str] | None = None
) -> SensorSuite:
    """Build the task's sensors and a recipe's, or `only` those of some streams."""
    if only is not None and not only:
        return SensorSuite({})
    sensors = task_of(protocol).sensors(protocol)
    shared = sensors.keys() & components.keys()
    if shared:
        raise OnavError(f"The task already has a sensor {min(shared)}. Name yours otherwise.")
    wanted = {*sensors, *components} if only is None else only
    if GOAL_TEXT in wanted:
        sensors.setdefault(GOAL_TEXT, _GoalName(protocol))
    for name, component in components.items():
        if name in wanted:
            sensors[name] = build(component, Sensor, protocol)
    return SensorSuite({name: sensors[name] for name in sorted(sensors) if name in wanted})


class Scores(NamedTuple):
    """An episode's scores as habitat-lab computes them. None stands for its inf or nan."""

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
        efficiency = float(walked == 0)
        progress = float(distance == 0)
    else:
        efficiency = start_distance / max(start_distance, walked)
        progress = max(0.0, 1 - distance / start_distance)
    return Scores(success, success * efficiency, progress * efficiency, known_distance)
