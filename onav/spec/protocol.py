"""A protocol fixes what episode files leave open: the body, the camera and the rules."""

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from onav.support.settings import (
    NonNegative,
    PositiveFloat,
    PositiveInt,
    Settings,
    convert,
    find_config,
    read_config,
)

Degrees = Annotated[float, msgspec.Meta(gt=0, lt=180)]

SMALL_CAMERA_PROTOCOL = "hm3d-small"


class Body(Settings, frozen=True):
    height: PositiveFloat
    radius: PositiveFloat
    max_climb: NonNegative
    navmesh_cell_height: PositiveFloat


class Camera(Settings, frozen=True):
    width: PositiveInt
    height: PositiveInt
    hfov_degrees: Degrees
    elevation: PositiveFloat
    min_depth: NonNegative
    max_depth: PositiveFloat

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_depth >= self.max_depth:
            raise ValueError("min_depth must be less than max_depth")

    @property
    def focal_length(self) -> float:
        """In pixels."""
        return self.width / 2 / math.tan(math.radians(self.hfov_degrees) / 2)


class Protocol(Settings, frozen=True, omit_defaults=True):
    body: Body
    camera: Camera
    forward_step: PositiveFloat
    turn_degrees: Degrees
    tilt_degrees: Degrees
    sliding: bool
    max_steps: PositiveInt
    success_distance: PositiveFloat
    navmesh: Literal["recomputed", "shipped"] = "recomputed"
    furniture: Literal["static", "all"] = "static"
    """Which objects of a scene instance are obstacles: as in habitat-lab, or movable ones too."""


def load_protocol(name: str | Path) -> Protocol:
    return convert(read_config("protocol", name), Protocol, name)


def protocol_file(name: str | Path | None) -> Path | None:
    return None if name is None else find_config("protocol", name)
