"""VLN-CE's _gt files, which hold each episode's route as locations and as actions."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from onav.spec.actions import Action
from onav.spec.episode import Demonstration
from onav.spec.pose import Pose
from onav.support.json_files import read_json
from onav.tasks.demonstrations import action_codes, up_to_stop
from onav.tasks.file_schema import EpisodeEntry, Position, WrittenAction
from onav.tasks.raw_file import RawFile

_SAME_PLACE = 0.5
"""An episode's start may be this many metres from its first location, which is on the navmesh."""
_SAME_HEADING = math.radians(1)
_PUBLISHED_TURNS = (15.0, 30.0)
"""R2R's and RxR's actions turn by so many degrees. A file does not say which it has."""


class Truth(msgspec.Struct):
    """One episode's entry."""

    locations: list[Position]
    """These are the start, and then one for each forward move."""
    actions: list[WrittenAction] = []


def truth_of(episode: EpisodeEntry, file: RawFile) -> Truth | None:
    """Return the episode's entry, or None if no _gt file is beside its own."""
    if Truth not in file.cache:
        file.cache[Truth] = file.ground_truth_paths
    paths = file.cache[Truth]
    if not paths:
        return None
    for path, entries in _read_in_turn(paths, file):
        truth = entries.get(str(episode.episode_id))
        if truth is None or not truth.locations:
            continue
        if math.dist(truth.locations[0], episode.start_position) > _SAME_PLACE:
            raise ValueError(f"it starts elsewhere in {path}. Is that its split's?")
        return truth
    raise ValueError(f"{paths[0]} has no locations for it")


def _read_in_turn(paths: list[Path], file: RawFile) -> Iterator[tuple[Path, dict[str, Truth]]]:
    for path in paths:
        if path not in file.cache:
            file.cache[path] = read_json(path, dict[str, Truth])
        yield path, file.cache[path]


def demonstration_in(truth: Truth, start: Pose, turn_degrees: float | None) -> Demonstration:
    """Return the entry's actions, with each turn split into those of `turn_degrees` if given."""
    actions = action_codes("its actions in _gt", truth.actions)
    if np.count_nonzero(actions == Action.MOVE_FORWARD) + 1 != len(truth.locations):
        return up_to_stop(actions, actions, None)

    locations = np.array(truth.locations)
    if turn_degrees:
        recorded = _recorded_turn(actions, locations, start, turn_degrees)
        actions = _with_turns_split(actions, recorded, turn_degrees)
    poses = np.full((len(actions), 7), np.nan)
    poses[:, :3] = locations[np.cumsum(actions == Action.MOVE_FORWARD)]
    return up_to_stop(actions, actions, poses)


def _recorded_turn(actions: np.ndarray, locations: np.ndarray, start: Pose, usual: float) -> float:
    """Return the angle of a turn under which the most forward moves go the way that they face.

    Another than the `usual` one must explain half of the moves. The rest may slide along walls.
    """
    to_the_left = np.cumsum(actions == Action.TURN_LEFT) - np.cumsum(actions == Action.TURN_RIGHT)
    turns = to_the_left[actions == Action.MOVE_FORWARD]
    x, _, z = np.diff(locations, axis=0).T
    headings = np.arctan2(-x, -z)

    def explained(degrees: float) -> int:
        errors = start.yaw + turns * math.radians(degrees) - headings
        return int(np.count_nonzero(np.cos(errors) > math.cos(_SAME_HEADING)))

    best = max((usual, *_PUBLISHED_TURNS), key=explained)
    if 2 * explained(best) < len(turns):
        return usual
    return best


def _with_turns_split(actions: np.ndarray, recorded: float, wanted: float) -> np.ndarray:
    parts = recorded / wanted
    if not parts.is_integer():
        raise ValueError(
            f"its actions in _gt turn by {recorded:g} degrees, and the protocol's by {wanted:g}. "
            "Name a --protocol of that angle, or make demonstrations with `onav record`"
        )
    is_turn = np.isin(actions, (Action.TURN_LEFT, Action.TURN_RIGHT))
    return np.repeat(actions, np.where(is_turn, int(parts), 1))
