"""Policies, heads, input modules and losses. Recipes name these classes, or your own subclasses."""

from typing import TYPE_CHECKING

from onav.data.batch import Batch, Steps
from onav.policies.base import BasePolicy, Losses, Memory, Proposal
from onav.policies.heads.chunk import ChunkHead
from onav.policies.heads.flow import FlowHead
from onav.policies.heads.head import Head
from onav.policies.heads.waypoints import VelocityHead, WaypointHead
from onav.policies.inputs.frames import FrameEncoder
from onav.policies.inputs.module import InputModule, PolicySpec
from onav.policies.inputs.patches import FeatureMap, PatchAttention
from onav.policies.inputs.standard import Vector
from onav.policies.kernels.switch import plain_kernels
from onav.policies.losses.loss import Loss
from onav.policies.memories.recurrent import GRU, LSTM
from onav.policies.memories.rim import RIM
from onav.policies.memories.transformer import Transformer
from onav.policies.policy import Policy, Recall
from onav.policies.vlm.policy import VLM
from onav.support.imports import imported_on_first_use

if TYPE_CHECKING:
    from onav.contrib.furnished.route_follower import RouteFollower

__all__ = [
    "GRU",
    "LSTM",
    "RIM",
    "VLM",
    "BasePolicy",
    "Batch",
    "ChunkHead",
    "FeatureMap",
    "FlowHead",
    "FrameEncoder",
    "Head",
    "InputModule",
    "Loss",
    "Losses",
    "Memory",
    "PatchAttention",
    "Policy",
    "PolicySpec",
    "Proposal",
    "Recall",
    "RouteFollower",
    "Steps",
    "Transformer",
    "Vector",
    "VelocityHead",
    "WaypointHead",
    "plain_kernels",
]

__getattr__ = imported_on_first_use(__name__, {"RouteFollower": "contrib.furnished.route_follower"})
