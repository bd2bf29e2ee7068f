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
        if (
            any(s.shape[:2] != (rows, columns) for s in streams)
            or rows % _PATCH
            or columns % _PATCH
        ):
            raise OnavError(f"Stored frames must be of one size, in multiples of {_PATCH} pixels.")
        self._channels = tuple(channels)
        self.patches = nn.Linear(sum(s.shape[2] for s in streams) * _PATCH**2, channels[0])
        self.convolutions = nn.ModuleList(
            nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in pairwise(channels)
        )
        self.film = nn.Linear(goal_width, 2 * sum(channels))
        cells = math.prod(
            math.ceil(n // _PATCH / 2 ** (len(channels) - 1)) for n in (rows, columns)
        )
        self.output = nn.Sequential(nn.Linear(cells * channels[-1], width), nn.LayerNorm(width))
        for layer in (self.patches, *self.convolutions):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        nn.init.normal_(self.film.weight, std=0.2 / math.sqrt(goal_width))

    def forward(self, frames: Sequence[Tensor], goal: Tensor) -> Tensor:
        """From uint8 frames [N, h, w, C] and goal embeddings [N, G] to [N, width]."""
        pattern = "n (h p) (w q) c -> n h w (p q c)"
        x = torch.cat([rearrange(each, pattern, p=_PATCH, q=_PATCH) for each in frames], dim=-1)
        x = self.patches(x.to(self.film.weight.dtype).sub_(128).mul_(1 / 64))
        films = self.film(goal)[:, None, None].split([2 * c for c in self._channels], dim=-1)
        for convolution, film in zip([None, *self.convolutions], films, strict=True):
            if convolution is not None:  # Channels stay last in memory, where oneDNN wants them.
                x = convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            scale, shift = film.chunk(2, dim=-1)
            x = F.relu(torch.addcmul(shift, x, 1 + scale), inplace=True)  # [N, h, w, C]
        return F.relu(self.output(x.flatten(1)))
