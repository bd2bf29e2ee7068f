"""Every policy with every option."""

import torch

from onav.policies import Policy, PolicySpec
from onav.spec.streams import Stream
from onav.support.components import build

SMALL = {
    "width": 16,
    "rgb_width": 8,
    "depth_width": 8,
    "frame_channels": [4, 4],
    "layers": 2,
    "dropout": 0,
}
ATTENTION = {"heads": 2, "feedforward": 24}
KINDS = {
    "rim": {"class_path": "onav.policies.RIM", **ATTENTION},
    "transformer": {"class_path": "onav.policies.Transformer", **ATTENTION},
    "gru": {"class_path": "onav.policies.GRU"},
    "lstm": {"class_path": "onav.policies.LSTM"},
}
SHARED_OPTIONS = {
    "": {},
    "concat": {"join": "concat", "width": 144},
    "sum": {"join": "sum"},
    "few inputs": {"inputs": ["rgb", "compass"]},
    "learned steps": {"step_embedding": "learned"},
    "mlp head": {"action_head": "mlp"},
    "zero_pose": {"zero_pose": True},
    "frames": {},
    "goal vectors": {},
    "trail": {"inputs": ["rgb", "previous_action", "trail"]},
}
OWN_OPTIONS = {kind: {} for kind in KINDS}
OWN_OPTIONS["transformer"] = {"recency": {"recency": True}}
OWN_OPTIONS["rim"] = {
    "one cell": {"grid": 1},
    "even grid": {"grid": 4},
    "learned cells": {"cell_tokens": "learned"},
    "no pose in attention": {"pose_in_attention": False},
    "no positions": {"pose_in_attention": False, "cell_positions": False, "cell_tokens": "learned"},
}
VARIANTS = {
    f"{kind} {name}".strip(): SMALL | KINDS[kind] | options
    for kind in KINDS
    for name, options in (SHARED_OPTIONS | OWN_OPTIONS[kind]).items()
}


def make_policy(variant, **changes):
    frames = {"rgb": Stream("uint8", (8, 12, 3)), "depth": Stream("uint8", (8, 12, 1))}
    streams = frames if "frames" in variant else dict.fromkeys(frames, Stream("float16", (6,)))
    vector_size = 5 if "vectors" in variant else None
    spec = PolicySpec(streams, ("bed", "chair", "sofa"), 100, vector_size, forward_step=1.5)
    torch.manual_seed(0)
    policy = build(VARIANTS[variant] | changes, Policy, spec)
    policy.load_state_dict({"tokens.parts.goal.vectors": torch.randn(3, 5)}, strict=False)
    return policy
