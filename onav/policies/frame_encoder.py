"""A small trainable encoder of RGB-D frames that is told what to look for."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from onav.shards.inputs import Stream
from onav.support.errors import OnavError

_PATCH = 4


class FrameEncoder(nn.Module):
    """A CNN whose channels the goal scales and shifts (FiLM: Perez et al., AAAI 2018).

    Joining the goal only to its output would make it describe every object in every frame.
    """

    def __init__(
        self, streams: Sequence[Stream], channels: Sequence[int], goal_width: int, width: int
    ) -> None:
        super().__init__()
        rows, columns, _ = streams[0].shape
        if any(s.shape[:2] != (rows, columns) for s in streams) or min(rows, columns) < _PATCH:
            raise OnavError(
                f"Stored frames must be of one size, and at least {_PATCH} pixels wide."
            )
        self._channels = tuple(channels)
        first = nn.Conv2d(sum(s.shape[2] for s in streams), channels[0], _PATCH, stride=_PATCH)
        halving = (nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in pairwise(channels))
        self.convolutions = nn.ModuleList([first, *halving])
        self.film = nn.Linear(goal_width, 2 * sum(channels))
        cells = math.prod(
            math.ceil(n // _PATCH / 2 ** (len(channels) - 1)) for n in (rows, columns)
        )
        self.output = nn.Sequential(nn.Linear(cells * channels[-1], width), nn.LayerNorm(width))
        for convolution in self.convolutions:
            nn.init.kaiming_normal_(convolution.get_parameter("weight"))
        nn.init.normal_(self.film.weight, std=0.2 / math.sqrt(goal_width))

    def forward(self, frames: Sequence[Tensor], goal: Tensor) -> Tensor:
        """From uint8 frames [N, h, w, C] and goal embeddings [N, G] to [N, width]."""
        x = torch.cat(list(frames), dim=-1).to(self.film.weight.dtype).sub_(128).div_(64)
        x = rearrange(x, "n h w c -> n c h w")
        films = self.film(goal)[..., None, None].split([2 * c for c in self._channels], dim=1)
        for convolution, film in zip(self.convolutions, films, strict=True):
            scale, shift = film.chunk(2, dim=1)
            x = F.relu(torch.addcmul(shift, convolution(x), 1 + scale), inplace=True)
        return F.relu(self.output(rearrange(x, "n c h w -> n (h w c)")))
