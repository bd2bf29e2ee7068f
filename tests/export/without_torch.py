"""Prints an exported agent's actions for recorded episodes. It must run under Python 3.9 too."""

import json
import sys

import numpy as np

folder, changes, *episodes = sys.argv[1:]
sys.modules.update(torch=None, onav=None)  # Importing either now fails, even where it is installed.
sys.path.insert(0, folder)
from onav_agent import Agent  # noqa: E402

agent, actions = Agent(threads=1, **json.loads(changes)), []
for path in episodes:
    streams = dict(np.load(path))
    agent.reset(str(streams.pop("goal")) or None)
    steps = zip(*streams.values())  # noqa: B905
    actions.append([agent.act(dict(zip(streams, step))) for step in steps])  # noqa: B905
print(json.dumps(actions, default=np.ndarray.tolist))
