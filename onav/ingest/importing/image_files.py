"""Frames that lie in a folder, with a file for each."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from onav.ingest.importing.source import Picture, Pictures, Unusable
from onav.support.limits import FRAME_FILE_SIZE, MEBIBYTE, check_frame

MILLIMETRE = 0.001
_NUMBERED = re.compile(r"([0-9]{1,9})\.(?:jpe?g|png)", re.IGNORECASE)


def numbered_images(folder: Path) -> dict[int, str]:
    """Return the paths of a folder's images that have a number as their name, in that order."""
    if not folder.is_dir():
        return {}
    matches = filter(None, map(_NUMBERED.fullmatch, sorted(os.listdir(folder))))
    prefix = f"{folder}/"
    return dict(sorted((int(match[1]), prefix + match[0]) for match in matches))


def frames_in_a_row(images: dict[int, str], steps: int, folder: object) -> list[str]:
    """Return a path for each step, from images that are numbered from 0 or from 1."""
    if not images:
        raise Unusable("no frames", f"{folder} holds no frames, such as 0.jpg or 001.jpg")
    first = min(min(images), 1)
    missing = [number for number in range(first, first + steps) if number not in images]
    if missing or len(images) != steps:
        problem = f"it has {steps:,} steps, and {folder} holds {len(images):,} frames"
        if missing:
            problem += f", without number {missing[0]}"
        raise Unusable("frames and steps differ", problem)
    return list(images.values())


def _content(path: str) -> bytes:
    """Read a file with the fewest calls, which are most of what copying a small frame costs."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        FRAME_FILE_SIZE.check(size / MEBIBYTE, path)
        return os.pread(descriptor, size, 0)
    finally:
        os.close(descriptor)


def colour_files(paths: Sequence[str]) -> Pictures:
    def read(numbers: np.ndarray) -> Iterator[Picture]:
        return (_content(paths[number]) for number in numbers.tolist())

    return read


def depth_files(paths: Sequence[str], metres_per_unit: float) -> Pictures:
    def read(numbers: np.ndarray) -> Iterator[Picture]:
        return (depth_in(_content(paths[number]), metres_per_unit) for number in numbers.tolist())

    return read


def open_image(data: bytes) -> Image.Image:
    """Read an image's header, and refuse one that is past the limits before it takes memory."""
    image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "TIFF", "WEBP"))
    check_frame(*image.size, "a frame")
    return image


def colour_in(data: bytes) -> np.ndarray:
    image = open_image(data)
    if image.mode.startswith(("I", "F")):
        raise ValueError("a frame has one channel of over 8 bits, so it is depth and not colour")
    return np.asarray(image.convert("RGB"))


def depth_in(data: bytes, metres_per_unit: float = MILLIMETRE) -> np.ndarray:
    """Return the metres in an image's file. Its integers count units, and its floats are metres."""
    image = open_image(data)
    if image.mode == "F":
        return np.asarray(image)
    if not image.mode.startswith("I"):
        raise ValueError(f"depth must be an image of 16 bits, and this one's mode is {image.mode}")
    return np.asarray(image).astype(np.float32) * np.float32(metres_per_unit)
