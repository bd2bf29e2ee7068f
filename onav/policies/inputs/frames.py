"""A small trainable encoder of RGB-D frames that is told what to look for."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, cast

import msgspec
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.inputs.goals import GOAL_TABLE, wanted_goal
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt

Channels = Annotated[tuple[PositiveInt, ...], msgspec.Meta(min_length=1)]

_PATCH = 4
_QUARTERS = 4
"""Each cell of the last layer marks the goal in its four quarters."""
_FAINT = -3.0
"""The first logit that a goal is somewhere. Most of a frame is something else."""


class FrameEncoder(InputModule):
    """A small CNN on images of one size, which describes them for the wanted goal.

    It marks where each goal is. The wanted goal picks its own marks, and scales and shifts the last
    layer (FiLM: Perez et al., AAAI 2018), so the CNN need not describe every object in every frame.

    Args:
        spec: What the policy takes from its data.
        channels: The channels of its layers. Each layer after the first halves the image.
        goal_width: The width of the goal's embedding. The policy sets it.
        **options: The options of `InputModule`. Its streams are stacked as channels.
    """

    def __init__(
        self,
        spec: PolicySpec,
        *,
        channels: Channels = (32, 64),
        goal_width: PositiveInt = 32,
        **options: Any,
    ) -> None:
        super().__init__(spec, **options)
        streams = [spec.stream(name) for name in self.streams]
        if not streams or not all(stream.is_image for stream in streams):
            raise OnavError(f"A FrameEncoder reads images, unlike {', '.join(self.streams)}.")
        rows, columns, _ = streams[0].shape
        if (
            any(stream.shape[:2] != (rows, columns) for stream in streams)
            or min(rows, columns) < _PATCH
        ):
            sizes = ", ".join(f"{each.shape[1]} by {each.shape[0]}" for each in streams)
            raise OnavError(
                f"Stored frames must be of one size, of at least {_PATCH} pixels a side. "
                f"{' and '.join(self.streams)} are {sizes}."
            )
        rows -= rows % _PATCH
        columns -= columns % _PATCH
        kinds = [stream.kind for stream in streams]
        self._depth_index = kinds.index("depth") if "depth" in kinds else None
        self._goal_width = goal_width
        self.segments_key = f"segments of {self.streams[0]}"

        planes = sum(stream.shape[2] for stream in streams)
        if self._depth_index is not None:
            planes += 1  # Each pixel's height is derived from its depth.
        self.patches = nn.Linear(planes * _PATCH**2, channels[0], bias=False)
        self.places = nn.Parameter(torch.zeros(rows // _PATCH, columns // _PATCH, channels[0]))
        self.halvings = nn.ModuleList(
            nn.Conv2d(before, after, 3, stride=2, padding=1) for before, after in pairwise(channels)
        )
        last = channels[-1]
        described = max(1, last // 2)
        self.context = nn.Conv2d(last, last, 3, padding=1)
        self.detectors = nn.Linear(goal_width, _QUARTERS * last)
        self.describe = nn.Linear(last + _QUARTERS, described)
        self.film = nn.Linear(goal_width, 2 * described)
        grid = [side / _PATCH / 2 ** len(self.halvings) for side in (rows, columns)]
        self._marks_in_frame = [math.ceil(2 * side) for side in grid]  # A last cell may overhang.
        cells = math.prod(map(math.ceil, grid))
        self.output = nn.Sequential(
            nn.Linear(cells * described, self.width), nn.LayerNorm(self.width)
        )

        for layer in (self.patches, *self.halvings, self.describe):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        nn.init.normal_(self.film.weight, std=0.2 / math.sqrt(goal_width))
        upward = torch.linspace(2, -2, rows)[:, None, None].expand(rows, columns, 1)
        self.register_buffer("upward", _as_patches(upward[None]), persistent=False)

    def read(self, steps: Steps, shared: Shared) -> Tensor:
        frames = [steps.packed(name) for name in self.streams]
        if GOAL_TABLE in shared:
            goal = steps.packed("goal")
            embeddings = shared[GOAL_TABLE]
        else:
            goal = None
            embeddings = wanted_goal(steps, shared, self._goal_width)
        features, shared[self.segments_key] = self(frames, goal, embeddings)
        return cast(Tensor, features)

    def forward(
        self, frames: Sequence[Tensor], goal: Tensor | None, embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return features [N, width], and logits [N, 2h, 2w, G] that each goal is in each place.

        Args:
            frames: uint8 [N, rows, columns, C] each.
            goal: [N], rows of `embeddings`. With None, each step has its own row, and G is 1.
            embeddings: The embeddings of all G goals, [G, goal_width].
        """
        x = self._convolve(frames)  # [N, h, w, C]

        detectors = self.detectors(embeddings).view(-1, x.shape[-1]) * x.shape[-1] ** -0.5
        films = self.film(embeddings).to(self.places.dtype)  # Its gradient sums many rows.
        if goal is None:
            own = detectors.unflatten(0, (-1, _QUARTERS))  # [N, 4, C]
            marks = torch.einsum("nhwc,nqc->nhwq", x, own)[..., None, :] + _FAINT
            own_marks = marks
        else:
            marks = F.linear(x, detectors).unflatten(-1, (-1, _QUARTERS)) + _FAINT  # [N,h,w,G,4]
            own_rows = goal[:, None, None, None, None].expand_as(marks[..., :1, :])
            own_marks = marks.gather(3, own_rows)
            films = F.embedding(goal, films)

        wanted = own_marks[..., 0, :].sigmoid()  # [N, h, w, 4]
        scale, shift = films.to(x.dtype)[:, None, None].chunk(2, dim=-1)
        x = self.describe(torch.cat([x, 8 * wanted], dim=-1))
        x = F.relu(torch.addcmul(shift, x, 1 + scale), inplace=True)
        segments = rearrange(marks, "n h w g (p q) -> n (h p) (w q) g", p=2)
        rows, columns = self._marks_in_frame
        return F.relu(self.output(x.flatten(1))), segments[:, :rows, :columns]

    def _convolve(self, frames: Sequence[Tensor]) -> Tensor:
        """Return the grid of features [N, h, w, C] that no goal has yet changed."""
        dtype = self.places.dtype
        planes = [_as_patches(each).to(dtype).sub_(128).mul_(1 / 64) for each in frames]
        if self._depth_index is not None:
            # Height tells furniture from the floor, and one piece from another.
            depth = planes[self._depth_index] + 2.5
            planes.append(depth * self.get_buffer("upward") * 0.5)
        x = F.relu(self.patches(torch.cat(planes, dim=-1)) + self.places, inplace=True)
        x = x.permute(0, 3, 1, 2)  # Channels stay last in memory, where oneDNN wants them.
        for halving in self.halvings:
            x = F.relu(halving(x), inplace=True)
        return F.relu(x + self.context(x), inplace=True).permute(0, 2, 3, 1)


def _as_patches(frames: Tensor) -> Tensor:
    """The few rows and columns at the edges that fill no patch are left out."""
    _, rows, columns, _ = frames.shape
    top = rows % _PATCH // 2
    left = columns % _PATCH // 2
    frames = frames[
        :, top : top + rows // _PATCH * _PATCH, left : left + columns // _PATCH * _PATCH
    ]
    return rearrange(frames, "n (h p) (w q) c -> n h w (p q c)", p=_PATCH, q=_PATCH)
