"""A user's classes, one of each kind that the manual shows."""

import math

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import nn

import onav
from onav.encoders import Encoder
from onav.policies import InputModule, Loss, Policy, Recall


class GoalPixels(onav.Sensor):
    needs = ("semantic",)
    stream = onav.Stream("uint8", (8, 8, 1), "mask")

    def read(self, state):
        return 255 * np.isin(state.frames["semantic"][::3, ::4], state.goal_ids)


class Range(onav.Sensor):
    stream = onav.Stream("float32", (), "vector")

    def read(self, state):
        return min(math.dist(state.pose.position, p) for p in state.episode.goal.positions)


class Beacon(onav.ObjectNav):
    def sensors(self, protocol):
        return {"range": Range(protocol)}

    def scores(self, episode, poses, usual):
        return {"farthest": max(math.dist(poses[0].position, p.position) for p in poses)}


class Projection(Encoder):
    def __init__(self, sensor, camera, *, features: int = 8):
        super().__init__(sensor, camera)
        self.project = nn.Linear(6 * 8, features, bias=False)

    def load_pretrained(self):  # Fractions that are exact on every machine.
        weight = self.project.weight
        weight.data = (torch.arange(weight.numel()) % 7 - 3).reshape(weight.shape) / 8

    def preprocess(self, frame):
        return frame[::4, ::4].copy()

    def forward(self, batch):
        return self.project(batch.flatten(1))


class Distance(Loss):
    stream = onav.Stream("float32", ())

    def target(self, state):
        return min(state.distance_to_goal, 20)

    def build(self, policy):
        self.head = nn.Linear(policy.width, 1)

    def forward(self, features, target):
        return (self.head(features)[:, 0] - target.log1p()).square()


class Motion(onav.Transform):
    reads = ("gps",)
    writes = {"motion": onav.Stream("float32", (2,), "vector")}
    remembers = True

    def apply(self, arrays, random):
        gps = arrays["gps"]
        return {"motion": np.diff(gps, axis=0, prepend=gps[:1])}


class Dim(onav.Transform):
    reads = ("rgb",)
    training_only = True

    def apply(self, arrays, random):
        return {"rgb": (arrays["rgb"] * random.uniform(0.5, 1)).round()}


class Waves(InputModule):
    def __init__(self, spec, *, octaves: int = 4, **options):
        super().__init__(spec, **options)
        self.register_buffer("rates", 0.5 ** torch.arange(octaves))
        self.mix = nn.Linear(4 * octaves, self.width)

    def forward(self, gps):
        angles = (gps[..., None] * self.rates).flatten(1)
        return self.mix(torch.cat([angles.sin(), angles.cos()], dim=1))


class LeakyMemory(Policy):
    def __init__(self, spec, *, leak: float = 0.1, **options):
        super().__init__(spec, **options)
        self.leak = leak
        self.mix = nn.Sequential(nn.Linear(2 * self.width, self.width), nn.GELU())

    def initial_memory(self, rows):
        return (self.mix[0].weight.new_zeros(rows, self.width),)

    def recall(self, tokens, steps, memory):
        (average,) = memory
        averages = []
        for token in tokens.unbind(1):
            average = (1 - self.leak) * average + self.leak * token
            averages.append(average)
        both = torch.cat([tokens, torch.stack(averages, dim=1)], dim=-1)
        return Recall(features=self.mix(both), memory=(average,))


class Shrink(Callback):
    """Shrinks the weights more with each step, so a lost state would show in the losses."""

    def __init__(self):
        self.steps = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps += 1
        with torch.no_grad():
            module.policy.mix[0].weight.mul_(1 - self.steps / 10)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state_dict):
        self.steps = state_dict["steps"]


class Homing(onav.Expert):
    def act(self, state, previous_action):
        x, y, z = state.pose.position
        yaw = state.pose.yaw
        ahead = (x - 0.25 * math.sin(yaw), y, z - 0.25 * math.cos(yaw))
        if state.measure(ahead) < state.distance_to_goal - 0.1:
            return "MOVE_FORWARD"
        return "TURN_LEFT"


class WallFollower:
    def __init__(self, *, clearance: float = 0.1):
        self.clearance = clearance

    def reset(self, goal):
        pass

    def act(self, observations):
        if observations["depth"][12, 16, 0] > self.clearance:
            return "MOVE_FORWARD"
        return "TURN_LEFT"
