"""Templated instructions for a house: a turn and a room for each door, then a piece to stop at."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onav.scenes.episodes import draw_start
from onav.scenes.house import furniture_of
from onav.scenes.house_tasks import Entry, House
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
_AHEAD, _BEHIND = math.radians(40), math.radians(135)
_ENTERING = ("go into the {}", "walk through the door into the {}", "enter the {}")
_STOPPING = ("stop at the {}", "wait by the {}", "stop next to the {}")


class _Passage(NamedTuple):
    room: int
    """That it leads into."""
    before: np.ndarray
    after: np.ndarray


def _room_of(layout: Layout, place: np.ndarray) -> int:
    rooms = (room for _, room in layout.rooms)
    return next(
        n for n, r in enumerate(rooms) if r.x0 <= place[0] <= r.x1 and r.z0 <= place[1] <= r.z1
    )


def _routes(layout: Layout, visited: list[int], target: int) -> Iterator[list[_Passage]]:
    if visited[-1] == target:
        yield []
    elif len(visited) <= _MOST_DOORS:
        for door in layout.doors:
            for side in (-_BESIDE_DOOR, _BESIDE_DOOR):
                ends = [(door.wall + way, sum(door.span) / 2) for way in (-side, side)]
                before, after = np.array(ends)[:, :: 1 - 2 * door.axis].round(3)
                here, there = _room_of(layout, before), _room_of(layout, after)
                if here == visited[-1] and there not in visited:
                    for rest in _routes(layout, [*visited, there], target):
                        yield [_Passage(there, before, after), *rest]


def _yaw_towards(here: np.ndarray, there: np.ndarray) -> float:
    return math.atan2(*(here - there))


def _sentence(random: np.random.Generator, turn: float, forms: tuple[str, ...], name: str) -> str:
    turn = wrap_angle(turn)
    side = "around" if abs(turn) > _BEHIND else "left" if turn > 0 else "right"
    opening = "Go straight" if abs(turn) < _AHEAD else f"Turn {side}"
    return f"{opening} and {forms[random.integers(len(forms))].format(in_words(name))}."


def draw_vln(random: np.random.Generator, house: House, goals: dict[str, Any]) -> Entry | None:
    (floor,) = house.storeys.floors
    layout = floor.layout
    pieces = furniture_of(house.storeys.things)
    counts = Counter((each.room, each.category) for each in pieces.values())
    number = int(random.choice([n for n, p in pieces.items() if counts[p.room, p.category] == 1]))
    thing = pieces[number]
    stops = floor.places_by(thing, *_STOP_RANGE)
    starts = floor.starts_far_from(stops) if len(stops) else stops
    if not len(starts):
        return None
    episode = draw_start(random, starts)
    start = np.array(episode["start_position"][::2])

    def points_along(route: list[_Passage]) -> list[np.ndarray]:
        stop = stops[np.linalg.norm(stops - route[-1].after, axis=1).argmin()]
        return [start, *(end for each in route for end in (each.before, each.after)), stop]

    routes = filter(None, _routes(layout, [_room_of(layout, start)], thing.room))
    route = min(
        routes,
        key=lambda r: sum(math.dist(*leg) for leg in pairwise(points_along(r))),
        default=None,
    )
    if route is None:
        return None
    here, yaw = start, Pose(episode["start_position"], episode["start_rotation"]).yaw
    sentences = []
    for room, before, after in route:
        turn = _yaw_towards(here, (before + after) / 2) - yaw
        sentences.append(_sentence(random, turn, _ENTERING, layout.rooms[room][0]))
        here, yaw = after, _yaw_towards(before, after)
    turn = _yaw_towards(here, thing.bounds.mean(axis=0)[::2]) - yaw
    sentences.append(_sentence(random, turn, _STOPPING, thing.category))
    path = [(float(x), floor.height, float(z)) for x, z in points_along(route)]
    return episode | {
        "info": {"goal_object_id": number, "instruction_source": "templated"},
        "goals": [{"position": path[-1], "radius": 1.0}],
        "instruction": {"instruction_text": " ".join(sentences)},
        "reference_path": path,
    }


def ground_truth(scene: Path, episodes: Path, protocol: Protocol) -> dict[str, Any]:
    """What VLN-CE keeps in a _gt file: the actions along each route, and where they lead."""
    simulator, file = BuiltinSimulator(protocol), EpisodeFile(episodes, task_of(protocol))
    simulator.load(SceneFiles(scene, None))
    listed, truth = [file.episode(position) for position in range(len(file))], {}
    for _, played in rollout(
        simulator, [ScriptActor(ReferencePath)], listed, (), 0, lambda *_: None
    ):
        steps = zip([Action.MOVE_FORWARD, *played.actions], played.poses, strict=True)
        locations = [pose.position for action, pose in steps if action == Action.MOVE_FORWARD]
        truth[played.episode.episode_id] = {
            "locations": locations,
            "actions": played.actions,
            "forward_steps": len(locations) - 1,
        }
    return truth
