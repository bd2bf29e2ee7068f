"""The depth encoder of DD-PPO (Wijmans et al., ICLR 2020): a half-width GroupNorm ResNet-50.

Modules are named as in its released checkpoints.
"""

from collections import OrderedDict
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from onav.encoders.encoder import Encoder
from onav.encoders.foreign_weights import read_foreign_weights
from onav.encoders.weights import load_weights, with_prefix
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.errors import OnavError

_POOLED_SIZE = (120, 128)
_STAGES = ((3, 32, 1), (4, 64, 2), (6, 128, 2), (3, 256, 2))
"""A stage has a number of blocks, their width, and the stride of the first."""


def _conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 16
) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.GroupNorm(groups, outputs),
    ]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            *_conv_norm(inputs, width, 1),
            nn.ReLU(),
            *_conv_norm(width, width, 3, stride),
            nn.ReLU(),
            *_conv_norm(width, 4 * width, 1),
        )
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != 4 * width:
            self.downsample.extend(_conv_norm(inputs, 4 * width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.convs(x) + self.downsample(x))


class DDPPODepth(Encoder):
    """2,048 features of a depth frame, from DD-PPO's ResNet-50.

    Args:
        sensor: The modality of the frames, which must be `depth`.
        camera: The camera that the frames come from.
        weights: A released DD-PPO checkpoint file.
    """

    kind = "vector"
    only_encodes = "frames"

    def __init__(self, sensor: Modality, camera: Camera, *, weights: str | None = None) -> None:
        super().__init__(sensor, camera)
        if sensor != "depth":
            raise OnavError(f"DDPPODepth encodes depth, not {sensor}.")
        self._weights = weights
        parts: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Sequential(*_conv_norm(1, 32, 7, stride=2), nn.ReLU()),
            pool=nn.MaxPool2d(3, stride=2, padding=1),
        )
        channels = 32
        for stage, (count, width, stride) in enumerate(_STAGES, start=1):
            blocks = [_Bottleneck(channels, width, stride)]
            channels = 4 * width
            blocks += [_Bottleneck(channels, width, stride=1) for _ in range(count - 1)]
            parts[f"layer{stage}"] = nn.Sequential(*blocks)
        self.backbone = nn.Sequential(parts)
        self.compression = nn.Sequential(*_conv_norm(channels, 128, 3, groups=1), nn.ReLU())

    def load_pretrained(self) -> None:
        if not (self._weights and Path(self._weights).is_file()):
            raise OnavError(
                f"The depth encoder's weights are not at {self._weights}. Download DD-PPO's "
                "gibson-2plus-resnet50.pth (see habitat-baselines' DD-PPO README), and put it "
                "there, or set its path in the recipe, as with --encoders.depth.weights."
            )
        path = Path(self._weights)
        tensors = with_prefix(read_foreign_weights(path), "actor_critic.net.visual_encoder.")
        load_weights(self, tensors, f"{path} is not a DD-PPO depth ResNet-50")

    def forward(self, batch: Tensor) -> Tensor:
        # For 480 by 640 frames this averages blocks of 4 by 5, as onav_rim does.
        pooled = F.adaptive_avg_pool2d(batch[:, None], _POOLED_SIZE)  # [N, 1, 120, 128]
        features: Tensor = self.compression(self.backbone(pooled))  # [N, 128, 4, 4]
        return features.flatten(1)
