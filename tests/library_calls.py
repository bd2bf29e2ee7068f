"""A user's program, which fails if a call changes its process. A test runs it."""

import gc
import logging
import os
import random
import signal
import sys
import warnings

import lightning.pytorch  # noqa: F401  (What it does when it is imported is not onav's doing.)
import numpy as np
import torch

import onav


def state():
    loggers = [logging.root, *map(logging.getLogger, ("onav", "lightning.pytorch", "torch"))]
    return {
        "random": (random.getstate(), repr(np.random.get_state())),
        "torch's seed": (torch.initial_seed(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "determinism": (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
        ),
        "warning filters": list(warnings.filters),
        "log levels": [each.level for each in loggers],
        "handlers": [list(each.handlers) for each in loggers],
        "environment": dict(os.environ),
        "garbage collector": (gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()),
        "path": list(sys.path),
        "signals": [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
    }


def act():
    agent = onav.load_agent("run")
    agent.reset(goal=agent.goals[0])
    frames = {"rgb": np.zeros((48, 64, 3), np.uint8), "depth": np.ones((48, 64, 1))}
    agent.act(dict(frames, gps=np.zeros(2), compass=np.zeros(1)))


def write():
    with onav.DemonstrationWriter("written", like="run") as writer:
        frames = {"rgb": np.zeros((1, 48, 64, 3), np.uint8), "depth": np.full((1, 48, 64), 2.0)}
        writer.add(goal="bed", actions=[0], poses=[[0, 0, 0]], **frames)


def fail():
    try:
        onav.train("tiny-gru", "shards", "no", overrides={"policy.class_path": "no.Such"})
    except onav.OnavError:
        return
    raise AssertionError


here = {"runtime": onav.Runtime(sim="builtin", workers=0), "limit": 2}
mine = {"policy.class_path": "mine.Mine", "policy.width": 16}
calls = [
    lambda: onav.make_houses("houses", train=1, val=0, episodes_per_house=2),
    lambda: onav.record("houses/train", "houses/scenes", "demos", **here),
    lambda: onav.pack("demos", "houses/scenes", "shards", **here),
    lambda: onav.pack("demos", "houses/scenes", "frames", config="frames", **here),
    lambda: onav.encode("frames", "encoded", config="tiny-gru", runtime=here["runtime"]),
    lambda: (onav.inspect("shards"), onav.verify("shards")),
    lambda: onav.train("tiny-gru", "shards", "run", overrides=mine, steps=1, devices=1),
    lambda: onav.validate("run", "shards"),
    lambda: onav.evaluate("run", "houses/train", "houses/scenes", "scores", **here),
    lambda: onav.evaluate(
        "mine.Stops", "houses/train", "houses/scenes", "own", protocol="hm3d-small", **here
    ),
    lambda: onav.report(["scores"], out="report.html"),
    lambda: onav.film("scores", "houses/train", "houses/scenes", height=240, **here),
    lambda: onav.write_model_card("run", "scores"),
    lambda: onav.export("run", "exported"),
    act,
    write,
    fail,
]
gc.set_threshold(100_000)  # Searching the libraries for cycles again and again is slow.
for number, call in enumerate(calls):
    before = state()
    call()
    changed = [name for name, value in state().items() if value != before[name]]
    assert not changed, (number, changed)
