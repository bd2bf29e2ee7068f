"""The limits on what users bring. Each is far above real use, and docs/limits.md lists them."""

from typing import NamedTuple

from onav.support.errors import OnavError

MEBIBYTE = 1 << 20


class PastLimit(OnavError, ValueError):
    """Input is too large. As a ValueError, it gets the name of its setting from msgspec."""


class Limit(NamedTuple):
    """The most that is allowed of something, with the unit in which messages give it."""

    most: int
    unit: str

    def check(self, amount: float, what: object) -> None:
        """Refuse `what` if its `amount` is past this limit. Call it before any of it is built."""
        if amount > self.most:
            shown = f"{amount:,}" if isinstance(amount, int) else f"{amount:,.1f}"
            raise PastLimit(f"{what} is {shown} {self.unit}, and the limit is {self.most:,}.")


LANES = Limit(1024, "lanes")
WORKERS = Limit(1024, "processes")
VIDEOS = Limit(100_000, "videos")
TEXT = Limit(100_000, "characters")
TEXT_TOKENS = Limit(8192, "tokens")

YAML_SIZE = Limit(4, "MiB")
YAML_VALUES = Limit(100_000, "values")
NESTING = Limit(32, "levels deep")
JSON_SIZE = Limit(8192, "MiB")
JSON_EXPANSION = Limit(500, "times its packed size")
"""Deflate tops out near 1,000 to 1. The most repetitive real files stay below 100."""

PICKLE_SIZE = Limit(64, "MiB")
PICKLED_NUMBERS = Limit(3_000_000, "numbers")
NAMES_SIZE = Limit(64, "MiB")

FRAME_FILE_SIZE = Limit(256, "MiB")
FRAME_SIDE = Limit(8192, "pixels")
FRAME_AREA = Limit(4096 * 4096, "pixels")
STREAM_STEP = Limit(4 * FRAME_AREA.most, "values")

EPISODE_STEPS = Limit(100_000, "steps")
PARTS_OF_A_METRE = Limit(1000, "to a metre")
PARTS_OF_A_CIRCLE = Limit(3600, "to a circle")
FIELD_OF_VIEW = Limit(170, "degrees")
BODY_RADIUS = Limit(2, "m")
BODY_LENGTH = Limit(10, "m")
DEPTH_RANGE = Limit(1000, "m")

BATCH = Limit(1_000_000, "demonstrations")
ROUNDS = Limit(1000, "rounds")
SWEEP = Limit(1000, "runs")
"""By default, Slurm takes no larger array."""
ROLLOUTS = Limit(1024, "rollouts")
LAYER_WIDTH = Limit(16_384, "wide")
HIDDEN_WIDTH = Limit(65_536, "wide")
LAYERS = Limit(128, "layers")
HORIZON = Limit(256, "steps")
MAP_GRID = Limit(64, "cells a side")

HOUSES = Limit(100_000, "houses")
SCENE_EPISODES = Limit(100_000, "episodes")
SCENE_THICKNESS = Limit(100, "m")
"""A room in centimetres is larger every way, and its navmesh would fill the memory."""
SCENE_AREA = Limit(250_000, "square metres")

CATALOGUE_SIZE = Limit(16, "MiB")
MODEL_FILE_SIZE = Limit(100, "MiB")
MODEL_SIZE = Limit(500, "MiB")
MODEL_TRIANGLES = Limit(1_000_000, "triangles")
MODEL_VERTICES = Limit(5_000_000, "vertices")
MODEL_PARTS = Limit(10_000, "parts")
TEXTURE_AREA = Limit(8192 * 8192, "pixels")
MODEL_TEXTURES = Limit(8 * TEXTURE_AREA.most, "pixels")


def check_frame(width: int, height: int, what: object) -> None:
    FRAME_SIDE.check(width, f"The width of {what}")
    FRAME_SIDE.check(height, f"The height of {what}")
    FRAME_AREA.check(width * height, f"At {width} by {height}, {what}")
