"""Agents that tests evaluate by class path. Workers import this, so it imports little."""

import os
import random
import signal
import time
from pathlib import Path


class Playback:
    def __init__(self, actions, repeat=False, weights=None):
        self._actions = actions * (500 if repeat else 1) + ["STOP"]

    def reset(self, goal):
        self._left = iter(self._actions)

    def act(self, observations):
        return next(self._left)


class Aimless(Playback):
    def reset(self):
        pass


class Saboteur:
    """Wanders at random. Asked for `goal`, it kills or hangs its process: always, or just once."""

    def __init__(self, *, goal: str = "", hang: bool = False, once_by: str = ""):
        self._goal, self._hang, self._marker = goal, hang, once_by

    def reset(self, goal):
        if self._goal in (goal, "any") and not (self._marker and Path(self._marker).exists()):
            if self._marker:
                Path(self._marker).mkdir()
            time.sleep(3600 * self._hang)
            os.kill(os.getpid(), signal.SIGKILL)

    def act(self, observations):
        return {"action": random.choice(["move_forward"] * 8 + ["turn_left"] * 4 + ["stop"])}


class SlowToLoad(Saboteur):
    def __init__(self):
        time.sleep(3600)
