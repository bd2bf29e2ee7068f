"""Which annotated object an agent stopped at, judged from the frame at its last pose."""

import math
import re
from functools import cached_property

import numpy as np

from onav.formats.evaluation import StopKind, StoppedAt
from onav.scenes.labels import GoalLabels
from onav.sim.environment import Environment
from onav.sim.simulator import Simulator
from onav.spec.goal_names import goal_key
from onav.spec.protocol import Camera
from onav.spec.sensors import is_in_view

_NEAR = 2.0
"""An object is near within so many metres. A goal's view points lie within about 1 m of it."""
_AHEAD_DEGREES = 20.0
"""A pixel's weight falls off like a bell curve of this width, to the left and to the right."""
_ABOVE_THE_CAMERA = 0.25
"""A pixel above the camera has this weight, or else windows and pictures would often win."""
_FOR_THE_GOAL = 10.0
"""The goal's score is multiplied by this, so that a TV wins over the cabinet that it stands on."""
_NEAREST = 0.5
"""A pixel's weight falls with the square of its distance, from so many metres on."""

_STRUCTURE = frozenset(
    (
        *("wall", "floor", "ceiling", "flooring", "roof", "beam", "column", "pillar"),
        *("baseboard", "molding", "moulding", "paneling", "skirting"),
        *("rug", "carpet", "mat", "doormat", "bathmat"),
        *("unknown", "unlabeled", "undefined", "void", "remove"),
    )
)
_PARTS_OF_STRUCTURE = frozenset(("panel", "board", "tile", "trim", "frame", "top", "outside"))


def plain_label(label: str) -> str:
    """Return a label in small letters, without a remark such as that of `chair /w clutter`."""
    return " ".join(label.partition("/")[0].casefold().split())


def is_object(label: str) -> bool:
    """Return False for the building, for what covers its floors, and for what has no real label.

    The last noun decides. So `kitchen wall` and `wall panel` are no objects, and `wall lamp` is.
    """
    words = [word.removesuffix("s") for word in re.findall(r"[^\W_]+", plain_label(label))]
    while len(words) > 1 and (words[-1] in _PARTS_OF_STRUCTURE or words[-1].isdecimal()):
        words.pop()
    return bool(words) and words[-1] not in _STRUCTURE


class SceneObjects:
    """The labelled objects of a simulator's loaded scene. Labels are read at the first need."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    @cached_property
    def _labels(self) -> dict[int, str]:
        furniture = {piece.instance_id: piece.label for piece in self._simulator.furniture}
        return self._simulator.labels() | furniture

    def faced_by(self, played: Environment) -> StoppedAt | None:
        """Return what an episode's agent is facing and is near, or None if that cannot be known.

        An object's score is the mean weight of its near pixels, times the square root of their
        number. So a small object just ahead can win over a large one beside it.
        """
        goal = played.episode.goal
        if goal.is_point or not played.goal_ids:
            return None
        protocol = self._simulator.protocol
        frames = self._simulator.observe(played.poses[-1], ("semantic", protocol.aligned_depth))
        ids = frames["semantic"]
        depth = frames[protocol.aligned_depth]
        metres, weights = _distances_and_weights(depth, protocol.camera, played.poses[-1].tilt)
        is_near = (metres <= _NEAR) & (depth < 1)

        labels = self._labels_in(played)
        scores = {}
        for number in np.unique(ids[is_near]).tolist():
            is_goal = number in played.goal_ids
            pixels = is_near & (ids == number)
            if (is_goal or is_object(labels.get(number, ""))) and is_in_view(pixels):
                scores[number] = weights[pixels].mean() * math.sqrt(pixels.sum())
                if is_goal:
                    scores[number] *= _FOR_THE_GOAL
        if not scores:
            # Where only inserted objects are labelled, it may be facing any of the furniture.
            return StoppedAt("nothing") if self._simulator.has_semantics else None
        faced = max(scores, key=scores.__getitem__)
        distance = round(float(metres[ids == faced].min()), 2)
        return StoppedAt(_kind_of(faced, labels, played), plain_label(labels[faced]), distance)

    def _labels_in(self, played: Environment) -> dict[int, str]:
        """Return the scene's labels, with those of the episode's goal and its inserted objects."""
        episode = played.episode
        of_goal = dict.fromkeys(played.goal_ids, episode.goal.category)
        inserted = {item.id: item.category or item.template for item in episode.inserted_objects}
        return of_goal | self._labels | inserted


def _kind_of(number: int, labels: dict[int, str], played: Environment) -> StopKind:
    if number in played.goal_ids:
        return "goal"
    label = labels[number]
    labels_of_goal = {goal_key(plain_label(labels[each])) for each in played.goal_ids}
    names_the_goal = GoalLabels([played.episode.goal.category]).goal_of(label) is not None
    if names_the_goal or goal_key(plain_label(label)) in labels_of_goal:
        return "same category"
    return "other object"


def _slopes(pixels: int, camera: Camera) -> np.ndarray:
    """Return each pixel's offset from the middle of its row or column, for a depth of 1."""
    return (np.arange(pixels) + 0.5 - pixels / 2) / camera.focal_length


def _distances_and_weights(
    depth: np.ndarray, camera: Camera, tilt: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's metres along the floor, and how much it counts. Both are [H, W]."""
    pitch = tilt + math.radians(camera.pitch_degrees)
    down = _slopes(camera.height, camera)[:, None]
    right = _slopes(camera.width, camera)
    ahead = math.cos(pitch) + down * math.sin(pitch)
    up = math.sin(pitch) - down * math.cos(pitch)

    along_axis = camera.min_depth + depth * (camera.max_depth - camera.min_depth)
    metres = along_axis * np.hypot(ahead, right)
    bearing = np.degrees(np.arctan2(right, ahead))
    weights = np.exp(-0.5 * (bearing / _AHEAD_DEGREES) ** 2)
    weights *= np.where(up > 0, _ABOVE_THE_CAMERA, 1)
    return metres, weights / np.maximum(metres, _NEAREST) ** 2
