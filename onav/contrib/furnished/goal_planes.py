"""What a segmenter sees of the goal, as a small image that any policy can read."""

from collections.abc import Mapping

import torch
from torch import Tensor

from onav.contrib.furnished.segmenter import COLUMNS, ROWS
from onav.data.torch_transform import Memory, Tensors, TorchTransform
from onav.spec.data_spec import DataSpec
from onav.spec.goal_names import GoalNames
from onav.spec.streams import Stream
from onav.support.errors import OnavError

_BLOCKS = (ROWS // 2, COLUMNS // 2)
_UNKNOWN = -1
"""The segmenter gives no block this class."""


class GoalPlanes(TorchTransform):
    """Replaces a `Segmenter`'s stream `rgb` with two planes [24, 32, 2], as parts of 255.

    The first has the probability that each block shows the goal, and the second that of the
    likeliest other category. They look alike for every goal, so all goals teach one way to search.

    Args:
        spec: The streams so far, and the protocol.
    """

    reads = ("rgb", "goal")
    writes: Mapping[str, Stream] = {"rgb": Stream("uint8", (*_BLOCKS, 2), "mask")}

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        categories = spec.encoders.get("rgb", {}).get("categories")
        if not categories or spec.streams["rgb"].shape != (*_BLOCKS, 4):
            raise OnavError("GoalPlanes needs a Segmenter as encoders.rgb.")
        self.goals_in_sight = tuple(categories)
        classes = map(GoalNames(categories).row, spec.categories)
        self._class_of_goal = torch.tensor([_UNKNOWN if row is None else row for row in classes])

    def forward(self, streams: Tensors, memory: Memory) -> tuple[Mapping[str, Tensor], Memory]:
        first, second, first_odds, second_odds = streams["rgb"].int().unbind(-1)
        wanted = self._class_of_goal[streams["goal"]].int()[:, None, None]
        is_first = first == wanted
        goal = torch.where(is_first, first_odds, second_odds * (second == wanted))
        other = torch.where(is_first, second_odds, first_odds)
        return {"rgb": torch.stack([goal, other], dim=-1).to(torch.uint8)}, memory
