"""Frames and text to what is stored and fed to policies. Recipes name these classes."""

from onav.encoders.ddppo import DDPPODepth
from onav.encoders.encoder import Encoder, SmallFrames
from onav.encoders.segmenter import Segmenter
from onav.encoders.text import Text
from onav.encoders.timm_model import Timm
from onav.encoders.transformers_model import Transformers

__all__ = ["DDPPODepth", "Encoder", "Segmenter", "SmallFrames", "Text", "Timm", "Transformers"]
