"""How a frame becomes a backbone's input: it is resized, and its middle is cut out or framed."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from onav.support.frame_operations import Operation

Pair = tuple[int, int]
"""A pair is a height and a width."""
CropMode = Literal["center", "squash", "border"]
"""These are timm's names."""


class View(NamedTuple):
    """The whole frame is brought to the size `resized`, and the model gets `size` of its middle."""

    resized: Pair
    size: Pair

    @property
    def window(self) -> tuple[slice, slice]:
        """Return the rows and columns of the resized frame that the model gets."""
        rows, columns = map(_middle, self.resized, self.size)
        return rows, columns

    def operations(self, method: str, border_colour: Sequence[int]) -> list[Operation]:
        """Return what makes this view of a frame. A frame that is too small gets a border."""
        height, width = self.resized
        rows, columns = self.window
        operations: list[Operation] = [
            {"do": "resize", "width": width, "height": height, "method": method}
        ]
        kept = (rows.stop - rows.start, columns.stop - columns.start)
        if kept != self.resized:
            operations.append({"do": "crop", **_box(rows.start, columns.start, kept)})
        if kept != self.size:
            box = _box((self.size[0] - kept[0]) // 2, (self.size[1] - kept[1]) // 2, self.size)
            operations.append({"do": "pad", **box, "colour": list(border_colour)})
        return operations


def _box(top: int, left: int, size: Pair) -> dict[str, int]:
    return {"top": top, "left": left, "height": size[0], "width": size[1]}


def _middle(have: int, want: int) -> slice:
    start = max(0, round((have - want) / 2))
    return slice(start, start + min(have, want))


def _enlarged(size: Pair, kept: float) -> Pair:
    return int(size[0] / kept), int(size[1] / kept)


def whole_view(size: Pair) -> View:
    return View(size, size)


def centre_view(frame: Pair, size: Pair, kept: float) -> View:
    """Return a view that keeps the proportions, and the share `kept` of the tighter side."""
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
        return View((height, width), size)
    if mode == "center" and height == width:
        return centre_view(frame, size, kept)
    ratios = (frame[0] / height, frame[1] / width)
    ratio = min(ratios)
    if mode == "border":
        ratio = max(ratios)
    return View((round(frame[0] / ratio), round(frame[1] / ratio)), size)
