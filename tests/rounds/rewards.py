"""Rewards as a user would write them."""

import os
import signal
from pathlib import Path

import onav


class Share(onav.Reward):
    """The share of the steps that took one action."""

    def __init__(self, protocol, *, action: int = 2):
        super().__init__(protocol)
        self.action = action

    def __call__(self, episode, poses, actions, scores):
        assert len(poses) == len(actions) + 1 == scores["steps"] + 1
        return actions.count(self.action) / len(actions)


class Fatal(Share):
    """Kills its process once a unit of the round that the environment names has been kept."""

    def __call__(self, *arguments):
        if (folder := os.environ.get("DIE_IN")) and any(Path(folder).glob(".work/*.json")):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(*arguments)


class Silent(onav.Reward):
    def __call__(self, episode, poses, actions, scores):
        return None


class Constant(onav.Reward):
    def __call__(self, episode, poses, actions, scores):
        return 0.1
