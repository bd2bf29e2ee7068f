"""A box house's episodes for each task. A function draws one, or returns None for a bad draw."""

import math
from typing import NamedTuple

import numpy as np

from onav.scenes.episodes import GOAL_TABLE, BoxFloor, Entry, draw_start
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


class House(NamedTuple):
    """A house whose episodes are being drawn. A draw may add to its file's table of `goals`."""

    name: str
    storeys: Storeys
    goals: dict[str, Entry]


def draw_pointnav(random: np.random.Generator, house: House) -> Entry | None:
    floors = house.storeys.floors
    floor = floors[random.integers(len(floors))]
    return _point_episode(random, house, floor, random.choice(floor.places), radius=0.2)


def draw_imagenav(random: np.random.Generator, house: House) -> Entry | None:
    """Aim the image at a piece of furniture, since one of a bare wall could be of anywhere."""
    pieces = furniture_of(house.storeys.things)
    number = int(random.choice(list(pieces)))
    floor = house.storeys.floor_of(pieces[number])
    vantage = _draw_vantage(random, floor, pieces[number])
    if vantage is None:
        return None
    place, yaw = vantage
    episode = _point_episode(random, house, floor, place, radius=1.0)
    if episode is not None:
        episode["info"] |= {"goal_yaw": yaw, "goal_object_id": number}
    return episode


def draw_instance_imagenav(random: np.random.Generator, house: House) -> Entry | None:
    pieces = furniture_of(house.storeys.things)
    number = int(random.choice([n for n, each in pieces.items() if each.category in GOAL_TABLE]))
    thing = pieces[number]
    floor = house.storeys.floor_of(thing)
    vantage = _draw_vantage(random, floor, thing)
    starts = house.storeys.starts_far_from({floor: floor.view_points(thing)})
    if vantage is None or not len(starts):
        return None
    key = f"{house.name}_{number}"
    if key not in house.goals:
        house.goals[key] = floor.goal_of(number, thing) | {"image_goals": []}
    cameras = house.goals[key]["image_goals"]
    cameras.append(_draw_camera(random, floor, *vantage, target=thing.centre))
    return draw_start(random, starts) | {
        "goals": [],
        "object_category": thing.category,
        "goal_object_id": str(number),
        "goal_image_id": len(cameras) - 1,
    }


def _point_episode(
    random: np.random.Generator, house: House, floor: BoxFloor, point: np.ndarray, radius: float
) -> Entry | None:
    starts = house.storeys.starts_far_from({floor: point[None]})
    if not len(starts):
        return None
    x, z = point.tolist()
    goal = {"position": (x, floor.height, z), "radius": radius}
    return draw_start(random, starts) | {"goals": [goal]}


def _draw_vantage(
    random: np.random.Generator, floor: BoxFloor, thing: Thing
) -> tuple[np.ndarray, float] | None:
    """Draw a place and a yaw from which the thing is near the middle of the frame."""
    places = floor.places_by(thing, *_IMAGE_RANGE)
    if not len(places):
        return None
    place = random.choice(places)
    yaw = math.atan2(*(place - thing.centre[::2]))
    return place, round(yaw + random.uniform(-_AIM, _AIM), 4)


def _draw_camera(
    random: np.random.Generator, floor: BoxFloor, place: np.ndarray, yaw: float, target: np.ndarray
) -> Entry:
    """Draw a free camera above `place`, and pitch it towards `target`."""
    x, z = place.tolist()
    height = floor.height + random.uniform(0.8, 1.5)
    pitch = math.atan2(target[1] - height, math.dist((x, z), target[::2]))
    _, sin, _, cos = yaw_rotation(yaw)
    rise = math.sin(pitch / 2)
    level = math.cos(pitch / 2)
    return {
        "position": (x, height, z),
        "rotation": (cos * rise, sin * level, -sin * rise, cos * level),
        "hfov": int(random.integers(60, 91)),
        "image_dimensions": (96, 128),
    }
