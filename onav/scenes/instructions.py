"""Templated instructions for a house: a turn and a room for each door, then a piece to stop at."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onav.scenes.episodes import Entry, draw_start
from onav.scenes.house import Thing, furniture_of
from onav.scenes.house_tasks import House
from onav.scenes.layout import Layout
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.experts.paths import ReferencePath
from onav.sim.experts.script import ScriptActor
from onav.sim.rollout import rollout
from onav.sim.scene_files import SceneFiles
from onav.spec.actions import Action
from onav.spec.pose import Pose, wrap_angle
from onav.spec.protocol import Protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.task import in_words, task_of

_BESIDE_DOOR = 0.6
_STOP_RANGE = (0.5, 0.7)
_MOST_DOORS = 3
_AHEAD = math.radians(40)
_BEHIND = math.radians(135)
_ENTERING = ("go into the {}", "walk through the door into the {}", "enter the {}")
_STOPPING = ("stop at the {}", "wait by the {}", "stop next to the {}")


class _Passage(NamedTuple):
    """A way through a door into `room`, with the places just before and just after it."""

    room: int
    before: np.ndarray
    after: np.ndarray


def draw_vln(random: np.random.Generator, house: House) -> Entry | None:
    """Draw a route to a piece that is the only one of its kind in its room."""
    (floor,) = house.storeys.floors
    pieces = furniture_of(house.storeys.things)
    counts = Counter((each.room, each.category) for each in pieces.values())
    unique = [number for number, each in pieces.items() if counts[each.room, each.category] == 1]
    number = int(random.choice(unique))
    thing = pieces[number]
    stops = floor.places_by(thing, *_STOP_RANGE)
    if not len(stops):
        return None
    starts = floor.starts_far_from(stops)
    if not len(starts):
        return None
    episode = draw_start(random, starts)
    start = np.array(episode["start_position"][::2])
    first_room = _room_of(floor.layout, start)
    routes = list(_routes(floor.layout, [first_room], thing.room))
    if first_room == thing.room or not routes:
        return None
    route = min(routes, key=lambda each: _length(_points_along(start, each, stops)))
    pose = Pose(episode["start_position"], episode["start_rotation"])
    path = [(float(x), floor.height, float(z)) for x, z in _points_along(start, route, stops)]
    return episode | {
        "info": {"goal_object_id": number, "instruction_source": "templated"},
        "goals": [{"position": path[-1], "radius": 1.0}],
        "instruction": {"instruction_text": _describe(random, floor.layout, pose, route, thing)},
        "reference_path": path,
    }


def _room_of(layout: Layout, place: np.ndarray) -> int:
    x, z = place
    holds = [room.x0 <= x <= room.x1 and room.z0 <= z <= room.z1 for _, room in layout.rooms]
    return holds.index(True)


def _passages_from(layout: Layout, room: int) -> Iterator[_Passage]:
    for door in layout.doors:
        sides = np.full((2, 2), sum(door.span) / 2)
        sides[:, door.axis] = (door.wall + _BESIDE_DOOR, door.wall - _BESIDE_DOOR)
        for before, after in permutations(sides.round(3)):
            if _room_of(layout, before) == room:
                yield _Passage(_room_of(layout, after), before, after)


def _routes(layout: Layout, visited: list[int], target: int) -> Iterator[list[_Passage]]:
    """Yield each way from the last of the `visited` rooms to `target` that enters none twice."""
    if visited[-1] == target:
        yield []
    elif len(visited) <= _MOST_DOORS:
        for passage in _passages_from(layout, visited[-1]):
            if passage.room not in visited:
                for rest in _routes(layout, [*visited, passage.room], target):
                    yield [passage, *rest]


def _points_along(start: np.ndarray, route: list[_Passage], stops: np.ndarray) -> list[np.ndarray]:
    points = [start]
    for passage in route:
        points += [passage.before, passage.after]
    nearest = np.linalg.norm(stops - points[-1], axis=1).argmin()
    return [*points, stops[nearest]]


def _length(points: list[np.ndarray]) -> float:
    return sum(math.dist(*leg) for leg in pairwise(points))


def _describe(
    random: np.random.Generator, layout: Layout, start: Pose, route: list[_Passage], goal: Thing
) -> str:
    here = np.array(start.position[::2])
    yaw = start.yaw
    sentences = []
    for room, before, after in route:
        turn = _yaw_towards(here, (before + after) / 2) - yaw
        kind, _ = layout.rooms[room]
        sentences.append(_sentence(random, turn, _ENTERING, kind))
        here = after
        yaw = _yaw_towards(before, after)
    turn = _yaw_towards(here, goal.centre[::2]) - yaw
    sentences.append(_sentence(random, turn, _STOPPING, goal.category))
    return " ".join(sentences)


def _yaw_towards(here: np.ndarray, there: np.ndarray) -> float:
    return math.atan2(*(here - there))


def _sentence(random: np.random.Generator, turn: float, forms: tuple[str, ...], name: str) -> str:
    turn = wrap_angle(turn)
    action = forms[random.integers(len(forms))].format(in_words(name))
    if abs(turn) < _AHEAD:
        return f"Go straight and {action}."
    if abs(turn) > _BEHIND:
        return f"Turn around and {action}."
    if turn > 0:
        return f"Turn left and {action}."
    return f"Turn right and {action}."


def ground_truth(scene: Path, episodes: Path, protocol: Protocol) -> dict[str, Any]:
    """Return what VLN-CE keeps in a _gt file: the actions along each route, and where they lead."""
    simulator = BuiltinSimulator(protocol)
    simulator.load(SceneFiles(scene, None))
    file = EpisodeFile(episodes, task_of(protocol))
    listed = [file.episode(position) for position in range(len(file))]
    actors = [ScriptActor(ReferencePath)]
    truth = {}
    for _, played in rollout(simulator, actors, listed, (), 0, lambda *_: None):
        steps = zip([Action.MOVE_FORWARD, *played.actions], played.poses, strict=True)
        locations = [pose.position for action, pose in steps if action == Action.MOVE_FORWARD]
        truth[played.episode.episode_id] = {
            "locations": locations,
            "actions": played.actions,
            "forward_steps": len(locations) - 1,
        }
    return truth
