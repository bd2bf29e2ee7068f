"""A small U-Net that says which kind of furniture each part of an RGB-D frame shows."""

from itertools import pairwise
from pathlib import Path

import safetensors.torch
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from onav.contrib.furnished.homes.categories import GOALS
from onav.encoders.encoder import Encoder
from onav.encoders.weights import load_weights
from onav.formats.policy_names import encoder_of_shipped_policy, shipped_policies
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.errors import OnavError
from onav.support.frame_operations import Operation
from onav.support.settings import PositiveInt

# This is the size of the frames that it reads. It labels blocks of 2 by 2 pixels.
ROWS = 48
COLUMNS = 64
_LIKELIEST = 2
_PLANES = 7


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = nn.Conv2d(channels, channels, 3, padding=1)
        self.mix = nn.Conv2d(channels, channels, 1)
        nn.init.zeros_(self.mix.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(F.relu(self.wide(x), inplace=True))


class Segmenter(Encoder):
    """Reads a camera's colour and depth, and names what each block of 2 by 2 pixels shows.

    Its stream is uint8 [24, 32, 4]: the positions in `categories` of the two likeliest, and then
    their probabilities, as parts of 255. A block stands for its nearest pixel.

    Args:
        sensor: The modality, which must be `rgb`. The camera's depth must have an encoder too.
        camera: The camera that the frames come from. It must look level.
        weights: `furnished` for the segmenter that ships with onav, or a safetensors file.
        categories: The categories that the weights were trained on.
        channels: The widths at a quarter, an eighth and a sixteenth of the frame's size.
        blocks: The number of residual blocks at each of those sizes.
    """

    kind = "mask"
    reads_depth_too = True
    only_encodes = "frames"

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        weights: str | None = "furnished",
        categories: tuple[str, ...] = GOALS,
        channels: tuple[PositiveInt, PositiveInt, PositiveInt] = (48, 96, 160),
        blocks: tuple[int, int, int] = (1, 2, 2),
    ) -> None:
        super().__init__(sensor, camera)
        if sensor != "rgb" or len(categories) > 255:
            raise OnavError("A Segmenter is an encoder of rgb, with at most 255 categories.")
        self._weights = weights
        self._categories = tuple(categories)
        self.stem = nn.Conv2d(_PLANES, channels[0], 6, stride=4, padding=1)
        self.halvings = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairwise(channels))
        self.stages = nn.ModuleList(
            nn.Sequential(*(_Residual(width) for _ in range(count)))
            for width, count in zip(channels, blocks, strict=True)
        )
        self.context = nn.Linear(channels[-1], channels[-1])
        self.narrowings = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(channels))
        self.merge = _Residual(channels[1])
        self.detail = nn.Conv2d(channels[0], channels[0], 1)
        self.classify = nn.Conv2d(channels[0], 4 * (1 + len(categories)), 1)
        for layer in (self.stem, *self.halvings):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def load_pretrained(self) -> None:
        complaint = f"{self._weights} does not fit this Segmenter"
        load_weights(self, safetensors.torch.load_file(self._weights_file()), complaint)

    def _weights_file(self) -> Path:
        if self._weights in shipped_policies():
            file, options = encoder_of_shipped_policy(self._weights, "rgb")
            if tuple(options["categories"]) != self._categories:
                raise OnavError(
                    f"The segmenter of {self._weights} has its own `categories`. Leave those out, "
                    "or name other `weights`."
                )
            return file
        if self._weights is None or not Path(self._weights).is_file():
            raise OnavError(
                f"The Segmenter's `weights` must name a file or be furnished, not {self._weights}."
            )
        return Path(self._weights)

    def frame_operations(self) -> list[Operation]:
        """A larger frame is sampled, since averaged depths lie on no surface."""
        if (self.camera.height, self.camera.width) == (ROWS, COLUMNS):
            return []
        return [{"do": "sample", "width": COLUMNS, "height": ROWS}]

    def _planes(self, batch: Tensor) -> Tensor:
        """Return [N, _PLANES, 48, 64]: colour, and the depth as distance, height and two slopes."""
        camera = self.camera
        colour = batch[..., :3] / 64 - 2
        metres = camera.min_depth + batch[..., 3] * (camera.max_depth - camera.min_depth)
        rows = torch.arange(ROWS, device=batch.device)[:, None]
        upward = (0.5 - (rows + 0.5) / ROWS) * camera.height / camera.focal_length
        distance = metres.log()
        slopes = [(12 * each).clamp(-2, 2) for each in torch.gradient(distance, dim=(1, 2))]
        shape = torch.stack([2 * distance - 1, 2 * metres * upward, *slopes], dim=-1)
        return torch.cat([colour, shape], dim=-1).permute(0, 3, 1, 2)

    def _pyramid(self, planes: Tensor) -> list[Tensor]:
        levels = [planes]
        for entrance, stage in zip((self.stem, *self.halvings), self.stages, strict=True):
            levels.append(stage(F.relu(entrance(levels[-1]), inplace=True)))
        return levels[1:]

    def logits(self, batch: Tensor) -> Tensor:
        """Return logits [N, 24, 32, 1 + categories]. The first is for everything else.

        Args:
            batch: N preprocessed frames.
        """
        fine, middle, coarse = self._pyramid(self._planes(batch))
        coarse = coarse + self.context(coarse.mean(dim=(2, 3)))[..., None, None]
        middle = self.merge(middle + _doubled(self.narrowings[1](F.relu(coarse))))
        fine = F.relu(self.detail(fine) + _doubled(self.narrowings[0](F.relu(middle))))
        return rearrange(self.classify(fine), "n (p q c) h w -> n (h p) (w q) c", p=2, q=2)

    def forward(self, batch: Tensor) -> Tensor:
        left = self.logits(batch).float().softmax(dim=-1)[..., 1:]
        names = []
        odds = []
        for _ in range(_LIKELIEST):  # topk is several times slower.
            best, name = left.max(dim=-1, keepdim=True)
            left = left.scatter(-1, name, 0)
            names.append(name)
            odds.append((255 * best).round())
        return torch.cat([*names, *odds], dim=-1).to(torch.uint8)


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")
