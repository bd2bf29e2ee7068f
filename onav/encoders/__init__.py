"""Frames and text to what is stored and fed to policies. Recipes name these classes."""

from typing import TYPE_CHECKING

from onav.encoders.ddppo import DDPPODepth
from onav.encoders.encoder import Encoder, SmallFrames
from onav.encoders.text import Text
from onav.encoders.timm_model import Timm
from onav.encoders.transformers_model import Transformers
from onav.encoders.vlm.tower import VisionTower
from onav.support.imports import imported_on_first_use

if TYPE_CHECKING:
    from onav.contrib.furnished.segmenter import Segmenter

__all__ = [
    "DDPPODepth",
    "Encoder",
    "Segmenter",
    "SmallFrames",
    "Text",
    "Timm",
    "Transformers",
    "VisionTower",
]

__getattr__ = imported_on_first_use(__name__, {"Segmenter": "contrib.furnished.segmenter"})
