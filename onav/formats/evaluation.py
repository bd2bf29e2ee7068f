"""The stored form of an evaluation. See docs/formats.md."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from onav.sim.navmesh_check import OffNavmesh, Offsets
from onav.sim.simulator import SimulatorCard
from onav.spec.acting_options import ActingOptions
from onav.spec.actions import MOVE_BACKWARD, NO_MOTION, Action
from onav.spec.motions import Velocity
from onav.spec.protocol import Protocol
from onav.support.sharing import shareable
from onav.tasks.benchmarks import Departure

FORMAT = "onav-evaluation"
VERSION = 2
SUMMARY_FILE = "summary.json"
EPISODES_FILE = "episodes.jsonl"
PICTURES_FILE = "paths.json"
PREDICTIONS_FILE = "predictions.json"
PREDICTION_LINES_FILE = "predictions.jsonl"
VIDEOS_FOLDER = "videos"
CURVE_FILE = "training_curve.json"

Ending = Literal[
    "success",
    "wrong stop",
    "forced stop",
    "stuck",
    "out of steps",
    "off the navmesh",
    "unreachable",
    "crashed",
]
"""How an episode ended. The last three are faults of the episode, and not of the agent."""

Sight = Literal["never saw the goal", "saw it and left", "saw it and stayed"]
"""What the camera showed of the goal, however the episode ended."""

StopKind = Literal["goal", "same category", "other object", "nothing"]
"""What a wrong STOP was made at. An object of the `same category` does not count as the goal."""

Cause = Literal[
    "never saw the goal",
    "saw it and left",
    "stopped too far",
    "stuck",
    "out of steps",
    "off the navmesh",
    "unreachable",
    "crashed",
]
"""One word for a failure's ending and its sight together. Programs may read it; no report does."""

_LETTERS = {code: str(code) for code in map(int, Action)} | {MOVE_BACKWARD: "b", NO_MOTION: "n"}
_CODES = {letter: code for code, letter in _LETTERS.items()}


def actions_as_text(actions: Iterable[int]) -> str:
    return "".join(_LETTERS[action] for action in actions)


def actions_in(text: str) -> list[int]:
    return [_CODES[letter] for letter in text]


def film_name(line: int, height: int, shows_policy: bool = False) -> str:
    """Return the file that `onav film` makes of a line of episodes.jsonl, counting from 0."""
    if shows_policy:
        return f"{VIDEOS_FOLDER}/episode-{line:05d}-policy-{height}p.mp4"
    return f"{VIDEOS_FOLDER}/episode-{line:05d}-{height}p.mp4"


def line_of_film(file_name: str) -> int | None:
    """Undo `film_name`. Return None for any other file."""
    match = re.fullmatch(r"episode-([0-9]{5,})-.*p\.mp4", file_name)
    return int(match[1]) if match else None


class PolicyRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The agent that was evaluated."""

    name: str
    fingerprint: str
    family: str
    """This is equal for policies that differ only in their training seed."""
    step: int | None = None
    seed: int | None = None
    untrained_for: list[str] = []


class StoppedAt(msgspec.Struct, frozen=True):
    """The annotated object that an agent was facing, and was near, at a wrong STOP."""

    kind: StopKind
    label: str | None = None
    distance: float | None = None
    """The metres to the nearest part of it that the camera saw, measured along the floor."""


class EpisodeResult(msgspec.Struct, frozen=True, kw_only=True):
    """One line of episodes.jsonl. None stands where a metric is undefined."""

    scene: str
    episode_id: str
    identity: str
    goal: str
    success: float = 0.0
    spl: float | None = None
    soft_spl: float | None = None
    distance_to_goal: float | None = None
    oracle_success: float = 0.0
    steps: int | None = None
    collisions: int | None = None
    start_distance: float | None = None
    ending: Ending | None = None
    sight: Sight | None = None
    stopped_at: StoppedAt | None = None
    saw_goal: bool | None = None
    cause: Cause | None = None
    off_navmesh: Offsets | None = None
    task_scores: dict[str, float] | msgspec.UnsetType = msgspec.UNSET
    instruction: str | msgspec.UnsetType = msgspec.UNSET
    language: str | msgspec.UnsetType = msgspec.UNSET


class Floor(msgspec.Struct, frozen=True):
    """What an episode has on one floor. Its path and shortest path are each a list of stretches."""

    number: int
    """Floors count from 1 at the lowest that can be reached."""
    plan: str
    path: list[list[tuple[float, float]]]
    goals: list[tuple[float, float]]
    shortest: list[list[tuple[float, float]]]
    has_start: bool
    has_end: bool


class Prediction(msgspec.Struct, frozen=True):
    """The waypoints that an agent gave at one step, in (x, z) from where it stood."""

    step: int
    floor: int
    path: list[tuple[float, float]]


class Trace(msgspec.Struct, frozen=True):
    """An episode from above, in (x, z). The plan and the goals are those of its starting floor."""

    plan: str | None = None
    path: list[tuple[float, float]] = []
    goals: list[tuple[float, float]] = []
    shortest: list[tuple[float, float]] | msgspec.UnsetType = msgspec.UNSET
    actions: str | msgspec.UnsetType = msgspec.UNSET
    """Each action is a digit. A replay also has b for a step backward and n for no motion."""
    video: str | msgspec.UnsetType = msgspec.UNSET
    floors: list[Floor] | msgspec.UnsetType = msgspec.UNSET
    """The floors that its path or its shortest path visits, if there are several."""
    velocities: list[tuple[float, float, float, bool]] | msgspec.UnsetType = msgspec.UNSET
    """Under velocity control, these are the actions: linear, angular, pitch and stop."""
    predicted: list[Prediction] | msgspec.UnsetType = msgspec.UNSET

    @property
    def taken(self) -> list[int] | list[Velocity]:
        """Return its actions, in whichever form they are stored."""
        if self.velocities:
            return [Velocity(*each) for each in self.velocities]
        return actions_in(self.actions or "")


class Plan(msgspec.Struct, frozen=True):
    """A picture of one floor from above."""

    png: bytes
    bounds: tuple[float, float, float, float]
    """The bounds are x, z, width and height, in metres."""


class Pictures(msgspec.Struct):
    """The content of paths.json. Its traces are in the order of episodes.jsonl."""

    traces: list[Trace]
    plans: dict[str, Plan]


class Estimate(msgspec.Struct, frozen=True):
    """A mean, with its 95% interval if it has one."""

    mean: float | None
    low: float | None = None
    high: float | None = None


class Group(msgspec.Struct, frozen=True):
    """The scores of some episodes."""

    episodes: int
    scenes: int
    metrics: dict[str, Estimate]


class WrongStops(msgspec.Struct, frozen=True):
    """The number of wrong STOPs that were made at one thing while one goal was sought."""

    goal: str
    kind: StopKind
    label: str | None
    episodes: int


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """The content of summary.json."""

    format: str = FORMAT
    version: int = VERSION
    episodes: int
    success: float
    spl: float
    soft_spl: float
    all: Group
    reachable_only: Group | None
    unreachable: list[str]
    crashed: list[str]
    off_navmesh: OffNavmesh | None = None
    endings: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
    sight_by_ending: dict[str, dict[str, int]] | msgspec.UnsetType = msgspec.UNSET
    wrong_stops: list[WrongStops] | msgspec.UnsetType = msgspec.UNSET
    causes: dict[str, int]
    by_goal: dict[str, Group]
    unseen_goals: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The goals that the policy was not trained on, if there are any."""
    by_novelty: dict[str, Group] | msgspec.UnsetType = msgspec.UNSET
    by_language: dict[str, Group] | msgspec.UnsetType = msgspec.UNSET
    by_scene: dict[str, Group]
    by_start_distance: dict[str, Group]
    scenes_seen_in_training: list[str]
    chosen_on_episodes: int | msgspec.UnsetType = msgspec.UNSET
    """The number of these episodes that chose the policy among its run's snapshots."""
    episodes_in_split: int | msgspec.UnsetType = msgspec.UNSET
    """The size of the whole split, if it is known that only a part was played."""
    unlike_benchmark: Departure | msgspec.UnsetType = msgspec.UNSET
    """It is set if a benchmark's episodes were played under another protocol than theirs."""
    benchmark_protocol: str | msgspec.UnsetType = msgspec.UNSET
    """The name of the protocol, if it is one of those of the episodes' benchmark."""
    policy: PolicyRecord
    heuristics: ActingOptions | None
    waypoints_followed_by: Literal["actions", "velocities"] | msgspec.UnsetType = msgspec.UNSET
    seed: int
    protocol: Protocol
    simulator: SimulatorCard
    fingerprints: dict[str, str]
    conditions: dict[str, str] | None = None
    """The rest of what must be equal in evaluations that share a row. None means unknown."""
    training: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    """The settings that the policy was trained with."""

    def __post_init__(self) -> None:
        """Withhold private settings, which a stored policy or summary may hold."""
        if self.training:
            msgspec.structs.force_setattr(self, "training", shareable(self.training))
