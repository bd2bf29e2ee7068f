"""Policies, and a task, as a user would write them."""

import numpy as np
import torch
from torch.nn import functional as F

import onav
from onav.policies import BasePolicy, Head, Losses, Proposal

ZIGZAG = {"policy.class_path": "tests.rounds.policies.Zigzag"}


class Zigzag(BasePolicy):
    """It proposes three actions and no logits: a turn, and then two moves."""

    proposes_actions = True
    builds = 0

    def __init__(self, spec):
        super().__init__(spec)
        self.weight = torch.nn.Parameter(torch.ones(()))
        Zigzag.builds += 1

    def compute_loss(self, batch, memory):
        return Losses((self.weight - batch.targets["labels"]).square())

    def choose_actions(self, steps, memory, *, turn: int = 2, prompt: str = ""):
        return Proposal(actions=torch.tensor([turn, 1, 1]).repeat(len(steps.lengths), 1))


class Caption(onav.Sensor):
    stream = onav.Stream("uint8", (32,), "text", "episode", goal="text")

    def read(self, state):
        return f"find the {state.episode.goal.name}"


class Captioned(onav.ObjectNav):
    def sensors(self, protocol):
        return {"caption": Caption(protocol)}


class Speller(Zigzag):
    """It spells its caption out, with a move or a turn for each letter."""

    reads = ("caption",)

    def choose_actions(self, steps, memory):
        letters = steps.streams["caption"][:, 0].long()
        return Proposal(actions=1 + letters.gather(1, steps.index % 32)[:, 0] % 3)


def spelt(text, steps):
    return (1 + np.frombuffer(text.encode().ljust(32, b"\0"), np.uint8)[:steps] % 3).tolist()


class Loaded:
    """It is an agent around `load_agent`, which it tells nothing but the observations."""

    def __init__(self, *, policy: str):
        self._agent = onav.load_agent(policy)

    def reset(self, goal):
        self._agent.reset()

    def act(self, observations):
        return self._agent.act({k: v for k, v in observations.items() if k != "objectgoal"})


class Dice(BasePolicy):
    """It gives logits of its own, and does not say what they are at every step."""

    def __init__(self, spec):
        super().__init__(spec)
        self.logits = torch.nn.Parameter(torch.tensor([-3.0, 0, 0, 0, 0, 0]))

    def compute_loss(self, batch, memory):
        return Losses(-self.logits.log_softmax(0)[batch.targets["labels"]])

    def choose_actions(self, steps, memory):
        return Proposal(logits=self.logits.expand(len(steps.lengths), -1))


class OpenDice(Dice):
    def action_logits(self, steps, memory):
        return Proposal(logits=self.logits.expand(sum(steps.lengths), -1))


class Dropping(Head):
    def __init__(self, spec, width):
        super().__init__(spec, width)
        self.logits = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(width, 6))

    def forward(self, features):
        return self.logits(features)

    def compute_loss(self, logits, targets):
        return Losses(F.cross_entropy(logits, targets["labels"], reduction="none"))

    def choose_actions(self, logits):
        return Proposal(logits=logits)


class Hint(onav.Sensor):
    stream = onav.Stream("float32", (1,), "vector")

    def __init__(self, protocol, *, action: int):
        super().__init__(protocol)
        self.action = action

    def read(self, state):
        return [self.action]


class Obedient(Zigzag):
    """It takes the action that its sensor names."""

    reads = ("hint",)

    def choose_actions(self, steps, memory):
        return Proposal(actions=steps.streams["hint"][:, 0].long())
