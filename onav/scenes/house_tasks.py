"""A house's episodes for each task. Each function draws one, or gives None for a bad draw."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onav.scenes.episodes import GOAL_TABLE, BoxFloor, draw_start
from onav.scenes.house import Thing, furniture_of
from onav.scenes.storeys import Storeys
from onav.spec.pose import yaw_rotation

NAMES = {
    "chair": ("chair", "dining chair", "stool", "armchair"),
    "bed": ("bed", "double bed", "bunk", "bedstead"),
    "plant": ("plant", "potted plant", "shrub", "flowerpot"),
    "toilet": ("toilet", "toilet bowl", "water closet", "commode"),
    "tv_monitor": ("tv monitor", "tv", "screen", "flat screen"),
    "sofa": ("sofa", "settee", "loveseat", "divan"),
}
"""With an open vocabulary, training uses all of a category's names. The first is the usual one."""
SYNONYMS = {
    "chair": "seat",
    "bed": "mattress",
    "plant": "houseplant",
    "toilet": "lavatory",
    "tv_monitor": "television",
    "sofa": "couch",
}
"""Only the splits of synonyms have these."""

_IMAGE_RANGE = (0.8, 2.0)
_AIM = math.radians(15)

Entry = dict[str, Any]


class House(NamedTuple):
    name: str
    storeys: Storeys


Draw = Callable[[np.random.Generator, House, dict[str, Any]], Entry | None]
"""It may add to the file's table of goals."""


def point_episode(
    random: np.random.Generator, house: House, floor: BoxFloor, point: np.ndarray, radius: float
) -> Entry | None:
    starts = house.storeys.starts_far_from({floor: point[None]})
    x, z = point.tolist()
    goals = [{"position": (x, floor.height, z), "radius": radius}]
    return draw_start(random, starts) | {"goals": goals} if len(starts) else None


def draw_pointnav(random: np.random.Generator, house: House, goals: dict[str, Any]) -> Entry | None:
    floors = house.storeys.floors
    floor = floors[random.integers(len(floors))]
    return point_episode(random, house, floor, random.choice(floor.places), 0.2)


def _vantage(
    random: np.random.Generator, floor: BoxFloor, thing: Thing
) -> tuple[np.ndarray, float] | None:
    """A place and a yaw from which the thing is near the middle of the frame."""
    places = floor.places_by(thing, *_IMAGE_RANGE)
    if not len(places):
        return None
    place = random.choice(places)
    yaw = math.atan2(*(place - thing.bounds.mean(axis=0)[::2]))
    return place, round(yaw + random.uniform(-_AIM, _AIM), 4)


def draw_imagenav(random: np.random.Generator, house: House, goals: dict[str, Any]) -> Entry | None:
    """The image faces a piece of furniture, since one of a bare wall could be of anywhere."""
    pieces = furniture_of(house.storeys.things)
    number = int(random.choice(list(pieces)))
    floor = house.storeys.floor_of(pieces[number])
    vantage = _vantage(random, floor, pieces[number])
    episode = vantage and point_episode(random, house, floor, vantage[0], 1.0)
    if not (vantage and episode):
        return None
    return episode | {"info": episode["info"] | {"goal_yaw": vantage[1], "goal_object_id": number}}


def draw_instance_imagenav(
    random: np.random.Generator, house: House, goals: dict[str, Any]
) -> Entry | None:
    pieces = furniture_of(house.storeys.things)
    number = int(random.choice([n for n, each in pieces.items() if each.category in GOAL_TABLE]))
    thing = pieces[number]
    floor = house.storeys.floor_of(thing)
    vantage = _vantage(random, floor, thing)
    starts = house.storeys.starts_far_from({floor: floor.view_points(thing)})
    if vantage is None or not len(starts):
        return None
    (x, z), yaw, centre = vantage[0].tolist(), vantage[1], thing.bounds.mean(axis=0)
    height = floor.height + random.uniform(0.8, 1.5)
    half_pitch = math.atan2(centre[1] - height, math.dist((x, z), centre[::2])) / 2
    (_, sin, _, cos), rise, level = yaw_rotation(yaw), math.sin(half_pitch), math.cos(half_pitch)
    camera = {
        "position": (x, height, z),
        "rotation": (cos * rise, sin * level, -sin * rise, cos * level),
        "hfov": int(random.integers(60, 91)),
        "image_dimensions": (96, 128),
    }
    key = f"{house.name}_{number}"
    if key not in goals:
        goals[key] = floor.goal_entry(number, thing) | {"image_goals": []}
    goals[key]["image_goals"].append(camera)
    return draw_start(random, starts) | {
        "goals": [],
        "object_category": thing.category,
        "goal_object_id": str(number),
        "goal_image_id": len(goals[key]["image_goals"]) - 1,
    }
