"""Runs under Python 3.9: an exported agent's actions for recorded episodes."""

import importlib.util
import json
import sys

import numpy as np

folder, changes, *episodes = sys.argv[1:]
assert importlib.util.find_spec("torch") is None
sys.path.insert(0, folder)
from onav_agent import Agent  # noqa: E402

agent, actions = Agent(threads=1, **json.loads(changes)), []
for path in episodes:
    streams = dict(np.load(path))
    agent.reset(str(streams.pop("goal")) or None)
    steps = zip(*streams.values())  # noqa: B905
    actions.append([agent.act(dict(zip(streams, step))) for step in steps])  # noqa: B905
print(json.dumps(actions))
