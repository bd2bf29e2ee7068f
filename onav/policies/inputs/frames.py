"""A small trainable encoder of RGB-D frames that is told what to look for."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from onav.spec.streams import Stream
from onav.support.errors import OnavError

_PATCH = 4
_QUARTERS = 4
_FAINT = -3.0  # The first logit that a goal is somewhere: most of a frame is something else.


class FrameEncoder(nn.Module):
    """A CNN that marks where each goal is in the frame, and describes it for the wanted goal.

    The goal picks its own marks, and scales and shifts the last layer (FiLM: Perez et al., AAAI
    2018). Joining it only to the output would make the CNN describe every object in every frame.
    """

    def __init__(
        self, streams: Mapping[str, Stream], channels: Sequence[int], goal_width: int, width: int
    ) -> None:
        super().__init__()
        (rows, columns), *other_sizes = {stream.shape[:2] for stream in streams.values()}
        if other_sizes or rows % _PATCH or columns % _PATCH:
            raise OnavError(f"Stored frames must be of one size, in multiples of {_PATCH} pixels.")
        planes = sum(stream.shape[2] for stream in streams.values()) + ("depth" in streams)
        self.patches = nn.Linear(planes * _PATCH**2, channels[0], bias=False)
        self.places = nn.Parameter(torch.zeros(rows // _PATCH, columns // _PATCH, channels[0]))
        self.halvings = nn.ModuleList(
            nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in pairwise(channels)
        )
        last, described = channels[-1], max(1, channels[-1] // 2)
        self.context = nn.Conv2d(last, last, 3, padding=1)
        self.detectors = nn.Linear(goal_width, _QUARTERS * last)
        self.describe = nn.Linear(last + _QUARTERS, described)
        self.film = nn.Linear(goal_width, 2 * described)
        grid = [n / _PATCH / 2 ** len(self.halvings) for n in (rows, columns)]
        self._marks_in_frame = [math.ceil(2 * n) for n in grid]  # A last cell may overhang.
        cells = math.prod(map(math.ceil, grid))
        self.output = nn.Sequential(nn.Linear(cells * described, width), nn.LayerNorm(width))
        for layer in (self.patches, *self.halvings, self.describe):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        nn.init.normal_(self.film.weight, std=0.2 / math.sqrt(goal_width))
        upward = torch.linspace(2, -2, rows)[:, None, None].expand(rows, columns, 1)
        self.register_buffer("upward", _as_patches(upward[None]), persistent=False)

    def forward(
        self, frames: Mapping[str, Tensor], goal: Tensor, embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes uint8 frames [N, rows, columns, C], and goals [N] as rows of embeddings [G, E].

        Returns features [N, width], and logits [N, 2h, 2w, G] that each goal is in each place.
        """
        planes = {
            name: _as_patches(frame).to(self.places.dtype).sub_(128).mul_(1 / 64)
            for name, frame in frames.items()
        }
        if "depth" in planes:  # Tells furniture from the floor, and one piece from another.
            planes["height"] = (planes["depth"] + 2.5) * self.get_buffer("upward") * 0.5
        x = F.relu(self.patches(torch.cat(list(planes.values()), dim=-1)) + self.places)
        x = x.permute(0, 3, 1, 2)  # Channels stay last in memory, where oneDNN wants them.
        for halving in self.halvings:
            x = F.relu(halving(x), inplace=True)
        x = F.relu(x + self.context(x), inplace=True).permute(0, 2, 3, 1)  # [N, h, w, C]

        detectors = self.detectors(embeddings).view(-1, x.shape[-1]) * x.shape[-1] ** -0.5
        marks = (F.linear(x, detectors) + _FAINT).unflatten(-1, (-1, _QUARTERS))  # [N, h, w, G, 4]
        chosen = goal[:, None, None, None, None].expand_as(marks[..., :1, :])
        wanted = marks.gather(3, chosen)[..., 0, :].sigmoid()  # [N, h, w, 4]
        films = self.film(embeddings).to(self.places.dtype)  # Its gradient is a long sum.
        scale, shift = F.embedding(goal, films).to(x.dtype)[:, None, None].chunk(2, dim=-1)
        x = self.describe(torch.cat([x, 8 * wanted], dim=-1))
        x = F.relu(torch.addcmul(shift, x, 1 + scale), inplace=True)
        segments = rearrange(marks, "n h w g (p q) -> n (h p) (w q) g", p=2)
        rows, columns = self._marks_in_frame
        return F.relu(self.output(x.flatten(1))), segments[:, :rows, :columns]


def _as_patches(frames: Tensor) -> Tensor:
    return rearrange(frames, "n (h p) (w q) c -> n h w (p q c)", p=_PATCH, q=_PATCH)
