"""Users' classes beyond the manual's: some sound, and some with a typical mistake."""

import math

import numpy as np
import torch
from torch import nn

import onav
from onav.encoders import Encoder
from onav.policies import InputModule, Loss

VECTOR = onav.Stream("float32", (2,), "vector")


class Point(onav.Sensor):
    stream = VECTOR

    def read(self, state):
        (x, _, z), (goal_x, _, goal_z) = state.pose.position, state.episode.goal.view_points[0]
        return math.hypot(goal_x - x, goal_z - z), state.pose.yaw


class Hint(onav.Sensor):
    stream = onav.Stream("int64", (), "category", per="episode", classes=3)

    def read(self, state):
        assert state.step == 0
        return state.episode.goal.details["hint"]


class GoToPoint(onav.Task):
    def goal(self, episode, file):
        return onav.Goal("point", [episode["target"]], details={"hint": file.table("hint")})

    def sensors(self, protocol):
        return {"point": Point(protocol), "hint": Hint(protocol)}


class Constant(onav.Sensor):
    def __init__(self, protocol, *, value=0, dtype="float32", kind="vector", needs=()):
        super().__init__(protocol)
        self.value, self.needs, self.stream = value, tuple(needs), onav.Stream(dtype, (), kind)

    def read(self, state):
        return float(self.value) if isinstance(self.value, str) else self.value


class Nearest(onav.Sensor):
    needs = ("back_depth",)
    stream = onav.Stream("float32", (), "vector")

    def read(self, state):
        return state.frames["back_depth"].min()


class Derived(onav.Transform):
    reads = ("gps",)
    writes = {"derived": VECTOR}


class LooksAhead(Derived):
    remembers = True

    def apply(self, arrays, random):
        return {"derived": np.broadcast_to(arrays["gps"][-1], arrays["gps"].shape)}


class ForgetsToRemember(Derived):
    def apply(self, arrays, random):
        return {"derived": np.cumsum(arrays["gps"] + 1, axis=0)}


class Random(Derived):
    def apply(self, arrays, random):
        return {"derived": random.normal(arrays["gps"])}


class DropsAStep(Derived):
    def apply(self, arrays, random):
        return {"derived": np.diff(arrays["gps"], axis=0)}


class Undeclared(Derived):
    def apply(self, arrays, random):
        return {"derived": arrays["gps"], "other": arrays["gps"]}


class Misspelt(Derived):
    reads = ("gsp",)


class Shake(onav.Transform):
    reads = ("rgb",)
    training_only = True

    def apply(self, arrays, random):
        return {"rgb": random.normal(arrays["rgb"])}


class Negative(onav.Transform):
    reads = ("rgb",)

    def apply(self, arrays, random):
        return {"rgb": 255 - arrays["rgb"]}


class Flicker(Negative):
    remembers = True

    def apply(self, arrays, random):
        return {"rgb": np.diff(arrays["rgb"], axis=0, prepend=arrays["rgb"][:1])}


class DarkAhead(onav.Transform):
    reads = ("rgb", "gps")

    def apply(self, arrays, random):
        is_ahead = arrays["gps"][:, 0, None, None, None] > 0
        return {"rgb": np.where(is_ahead, arrays["rgb"] // 2, arrays["rgb"])}


class Projection(Encoder):
    def __init__(self, sensor, camera):
        super().__init__(sensor, camera)
        self.weight = nn.Parameter(torch.zeros(camera.width, 4))

    def load_pretrained(self):
        nn.init.normal_(self.weight, generator=torch.Generator().manual_seed(0))

    def forward(self, batch):
        return batch.mean(1) @ self.weight


class Normalised(InputModule):
    def __init__(self, spec, *, frozen: bool = False, **options):
        super().__init__(spec, **options)
        self.layers = nn.Sequential(nn.Linear(2, self.width), nn.BatchNorm1d(self.width))
        self.layers[1].train(not frozen)

    def forward(self, gps):
        return self.layers(gps)


class TooNarrow(InputModule):
    def forward(self, gps):
        return gps


class Far(Loss):
    stream = onav.Stream("float32", ())

    def target(self, state):
        return min(state.distance_to_goal, 20) + state.pose.tilt


class Reduced(Loss):
    stream = onav.Stream("float32", ())

    def target(self, state):
        return state.step

    def forward(self, features, target):
        return features.mean()
