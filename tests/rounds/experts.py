"""Experts as a user would write them."""

import os
import signal
from pathlib import Path

import onav


class Alternating(onav.Expert):
    """Its label shows what it was told of the last action."""

    needs = ("depth",)

    def __init__(self, protocol, random, *, first: str = "TURN_LEFT"):
        super().__init__(protocol, random)
        self.first = first

    def act(self, state, previous_action):
        assert state.frames["depth"].shape == (48, 64) and state.distance_to_goal >= 0
        return self.first if previous_action is None else 1 + previous_action % 3


class Mumbling(onav.Expert):
    def act(self, state, previous_action):
        return "left"


class Fatal(onav.Expert):
    """Kills its process once a unit of the round that the environment names has been kept."""

    def act(self, state, previous_action):
        if (folder := os.environ.get("DIE_IN")) and any(Path(folder).glob(".work/*.json")):
            os.kill(os.getpid(), signal.SIGKILL)
        return int(self.random.integers(1, 4))
