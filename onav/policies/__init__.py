"""Policies, input modules and losses. Recipes name these classes, or your own subclasses."""

from onav.data.batch import Steps
from onav.policies.inputs.frames import FrameEncoder
from onav.policies.inputs.module import InputModule, PolicySpec
from onav.policies.inputs.patches import FeatureMap, PatchAttention
from onav.policies.inputs.standard import Vector
from onav.policies.kernels.switch import plain_kernels
from onav.policies.losses.loss import Loss
from onav.policies.policy import Memory, Policy, Recall
from onav.policies.recurrent import GRU, LSTM
from onav.policies.rim import RIM
from onav.policies.route_follower import RouteFollower
from onav.policies.transformer import Transformer

__all__ = [
    "GRU",
    "LSTM",
    "RIM",
    "FeatureMap",
    "FrameEncoder",
    "InputModule",
    "Loss",
    "Memory",
    "PatchAttention",
    "Policy",
    "PolicySpec",
    "Recall",
    "RouteFollower",
    "Steps",
    "Transformer",
    "Vector",
    "plain_kernels",
]
