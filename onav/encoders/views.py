"""How a frame becomes a backbone's input: it is resized, and its middle is cut out or framed."""

from typing import Literal, NamedTuple

Pair = tuple[int, int]
"""Height and width."""
CropMode = Literal["center", "squash", "border"]
"""These are timm's names."""


class View(NamedTuple):
    resized: Pair
    """The size that the whole frame is resized to."""
    size: Pair
    """The size of the model's input."""

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of the resized frame that the model gets."""
        rows, columns = map(_middle, self.resized, self.size)
        return rows, columns

    @property
    def borders(self) -> tuple[Pair, Pair]:
        """How many rows are added above and below the window, and columns left and right of it."""
        rows, columns = map(_border, self.resized, self.size)
        return rows, columns

    @property
    def has_borders(self) -> bool:
        return self.borders != ((0, 0), (0, 0))


def _middle(have: int, want: int) -> slice:
    start = max(0, round((have - want) / 2))
    return slice(start, start + min(have, want))


def _border(have: int, want: int) -> Pair:
    lacking = max(0, want - have)
    return lacking // 2, lacking - lacking // 2


def _enlarged(size: Pair, kept: float) -> Pair:
    return int(size[0] / kept), int(size[1] / kept)


def whole_view(size: Pair) -> View:
    return View(size, size)


def squashed_view(size: Pair, kept: float) -> View:
    """The model gets the share `kept` of each side of the frame, whatever their proportions."""
    return View(_enlarged(size, kept), size)


def centre_view(frame: Pair, size: Pair, kept: float) -> View:
    """The frame keeps its proportions, and the model gets the share `kept` of the tighter side."""
    height, width = _enlarged(size, kept)
    if height * frame[1] >= width * frame[0]:
        width = height * frame[1] // frame[0]
    else:
        height = width * frame[0] // frame[1]
    return View((height, width), size)


def timm_view(frame: Pair, size: Pair, kept: float, mode: CropMode) -> View:
    """Return the view of timm's transform for evaluation, down to its rounding."""
    height, width = _enlarged(size, kept)
    if mode == "squash":
        return squashed_view(size, kept)
    if mode == "center" and height == width:
        return centre_view(frame, size, kept)
    ratios = (frame[0] / height, frame[1] / width)
    ratio = max(ratios) if mode == "border" else min(ratios)
    return View((round(frame[0] / ratio), round(frame[1] / ratio)), size)
