"""Which of a LeRobot dataset's features are the cameras, the pose and the action.

The format fixes no meaning, so the user chooses. A choice is a feature's name, and may go on to
pick its values by name or by place, each with a factor: `state:x,y,theta*0.01745` or `state:0,1,3`.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from onav.ingest.importing.lerobot_index import Feature
from onav.ingest.importing.source import Choices, poses_facing
from onav.support.errors import OnavError, did_you_mean

Features = Mapping[str, Feature]

_YAW = "yaw|theta|heading"
_POSE_NAMES = (("x", "y", "z", "qx", "qy", "qz", "qw"), ("x", "y", "z", _YAW), ("x", "y", _YAW))
_VELOCITY_NAMES = (
    ("v|vx|linear|linear.x|linear.velocity", "w|wz|omega|angular|angular.z|angular.velocity"),
)


class Values(NamedTuple):
    """Some of a feature's values, each times a factor."""

    feature: str
    places: list[int]
    factors: list[float]

    def of(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows[:, self.places] * self.factors)


def _feature(features: Features, name: str, option: str) -> Feature:
    if name not in features:
        raise OnavError(f"--{option}: there is no feature {name}. {did_you_mean(name, features)}")
    return features[name]


def chosen_cameras(features: Features, choices: Choices) -> dict[str, str]:
    """Return the feature of each stream of frames. A kind that has only one needs no choice."""
    chosen = {"rgb": choices.rgb, "depth": choices.depth}
    for name, given in chosen.items():
        is_depth = name == "depth"
        fitting = [key for key, f in features.items() if f.is_camera and f.is_depth == is_depth]
        if given or (is_depth and not choices.wants_depth):
            continue
        if len(fitting) == 1:
            chosen[name] = fitting[0]
        elif fitting:
            raise OnavError(f"Name a camera in --{name}: {' or '.join(fitting)}.")
        elif not is_depth:
            raise OnavError("The dataset has no colour camera: no feature is an image or a video.")
    cameras = {name: key for name, key in chosen.items() if key} | dict(choices.cameras or {})
    for name, key in cameras.items():
        feature = _feature(features, key, name if name in chosen else "cameras")
        if not feature.is_camera and not (name.endswith("depth") and len(feature.shape) > 1):
            raise OnavError(f"{key} is {feature}, so it gives no {name} frames.")
        if feature.is_depth and name.endswith("rgb"):
            raise OnavError(f"{key} is depth, so it gives no {name} frames.")
        if feature.dtype == "video" and name.endswith("depth") and not feature.is_depth:
            raise OnavError(f"{key} is an ordinary video, whose values have no unit of depth.")
    return cameras


def chosen_pose(features: Features, choice: str) -> Values:
    values = _values(features, choice, "pose", _POSE_NAMES, unnamed=(3,))
    if len(values.places) not in map(len, _POSE_NAMES):
        raise OnavError(
            f"--pose: {values.feature} is {features[values.feature]}, which does not show a pose "
            "on the ground. Pick x, y and yaw, or x, y, z and yaw, or x, y, z, qx, qy, qz and qw, "
            f"as in {values.feature}:0,1,2. They are metres and radians, with the axes of ROS."
        )
    return values


def chosen_action(features: Features, choice: str) -> Values:
    values = _values(features, choice, "action", _VELOCITY_NAMES, unnamed=(2,))
    if len(values.places) not in (1, 2):
        raise OnavError(
            f"--action: {values.feature} is {features[values.feature]}, which does not show how a "
            "base moves. Pick one discrete action, or a linear and an angular velocity, as in "
            f"{values.feature}:0,1."
        )
    return values


def _values(
    features: Features,
    choice: str,
    option: str,
    usual_names: tuple[tuple[str, ...], ...],
    unnamed: tuple[int, ...],
) -> Values:
    """Return the values that a choice picks, or else those that their names or number show."""
    name, _, picked = (choice, "", "") if choice in features else choice.rpartition(":")
    feature = _feature(features, name or choice, option)
    if feature.is_camera or feature.dtype == "string":
        raise OnavError(f"--{option}: {name} is {feature}, and must be numbers.")
    if picked:
        places, factors = zip(
            *(_pick(feature, each, option) for each in picked.split(",")), strict=True
        )
        return Values(name, list(places), list(factors))
    size = math.prod(feature.shape)
    found = _named(feature.value_names, usual_names)
    if size == 1 or (size in unnamed and not feature.value_names):
        found = list(range(size))
    return Values(name, found, [1.0] * len(found))


def _pick(feature: Feature, written: str, option: str) -> tuple[int, float]:
    name, _, factor = written.strip().partition("*")
    known = {str(place): place for place in range(min(math.prod(feature.shape), 1000))}
    known |= {each: place for place, each in enumerate(feature.value_names)}
    if name not in known or not re.fullmatch(r"(-?[0-9]*\.?[0-9]+(e-?[0-9])?)?", factor):
        raise OnavError(
            f"--{option}: {written} is none of the values of {feature}. Give a name or a place, "
            "with any factor after a *."
        )
    return known[name], float(factor or 1)


def _named(names: list[str], usual_names: tuple[tuple[str, ...], ...]) -> list[int]:
    """Return the places of the first set of usual names that each fit one value."""
    for patterns in usual_names:
        places = [
            [place for place, name in enumerate(names) if re.fullmatch(pattern, name.lower())]
            for pattern in patterns
        ]
        if all(len(each) == 1 for each in places):
            return [each[0] for each in places]
    return []


def as_poses(values: np.ndarray) -> np.ndarray:
    """Return x, y, yaw and z from the 3, 4 or 7 values of each row."""
    if values.shape[1] == 3:
        return np.column_stack([values, np.zeros(len(values))])
    if values.shape[1] == 4:
        return values[:, [0, 1, 3, 2]]
    ahead = Rotation.from_quat(values[:, 3:]).apply([1, 0, 0])
    return poses_facing(values[:, :3], ahead)
