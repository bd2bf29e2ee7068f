"""The stored targets of the auxiliary tasks."""

from collections.abc import Collection

from onav.data.inputs import Inputs
from onav.spec.streams import Stream
from onav.support.errors import OnavError

MAP_SIZE = 48
MAP_CELL = 0.25
GRID = (6, 8)
"""The rows and columns of a thumbnail, and of a segmentation."""
SHARE_GRIDS = {"categories": (), "segmentation": GRID}
"""The tasks that need annotations, and the cells in which each counts a category's pixels."""


def view_array(inputs: Inputs) -> str:
    """What the view task predicts: frozen RGB features, or else a thumbnail of the frame."""
    if "rgb" not in inputs.streams:
        raise OnavError("The auxiliary view task needs an rgb encoder.")
    return "target_view" if inputs.streams["rgb"].is_frames else "rgb"


def array_of(task: str, inputs: Inputs) -> str:
    return view_array(inputs) if task == "view" else f"target_{task}"


def target_streams(tasks: Collection[str], inputs: Inputs, categories: int) -> dict[str, Stream]:
    """The arrays that packing must add for `tasks`."""
    possible = {
        "target_view": Stream("float16", (*GRID, 3)),
        "target_map": Stream("uint8", (2, MAP_SIZE, MAP_SIZE // 8)),
        "target_categories": Stream("float16", (categories,)),
        "target_segmentation": Stream("float16", (*GRID, categories)),
    }
    needed = {array_of(task, inputs) for task in tasks}
    return {name: stream for name, stream in possible.items() if name in needed}
