"""Streams."""

from typing import Literal

import msgspec

from onav.support.settings import PositiveInt


class Stream(msgspec.Struct, frozen=True):
    """The type and shape of one step of an array."""

    dtype: Literal["uint8", "float16"]
    shape: tuple[PositiveInt, ...]

    @property
    def is_frames(self) -> bool:
        return len(self.shape) == 3
