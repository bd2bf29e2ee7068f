"""What heads cost in training, and chunks save in acting: python -m benchmarks.heads_speed OUT

OUT is that of benchmarks.heads, whose shards and policy of chunks it uses. It runs on one core.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import onav
from benchmarks.heads import HEADS, make_data
from benchmarks.measure import hardware
from onav.acting.runner import PolicyRunner

_HERE = onav.Runtime(sim="builtin", workers=0)
_UPDATES = 12
_ROUNDS = 3


def seconds_of_updates(data: Path, head: str, scratch: Path) -> float:
    """With no loader threads, making the targets counts too. The first update warms up."""
    settings = {"policy.action_head": HEADS[head], "loader_workers": 0}
    run = Path(tempfile.mkdtemp(dir=scratch))
    onav.train("houses-gru", data, run, steps=_UPDATES, overrides=settings, devices=1)
    _, *lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return statistics.mean(line["seconds"] for line in lines)


def print_training(data: Path, scratch: Path) -> None:
    """The heads take turns, so that a change in the machine's speed touches all alike."""
    heads = ("single", "regression", "flow")
    rounds = [[seconds_of_updates(data, head, scratch) for head in heads] for _ in range(_ROUNDS)]
    medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    for head, seconds in zip(heads, medians, strict=True):
        print(f"{head}: {seconds:.3f} s an update, {seconds / medians[0] - 1:+.1%}", flush=True)


def milliseconds_an_action(policy: Path, houses: Path, out: Path, **options) -> float:
    """Return the time that an evaluation spends on deciding an action, with its encoders."""
    decide = PolicyRunner.decide
    seconds = []
    actions = []

    def timed(runner, observations):
        started = time.perf_counter()
        decisions = decide(runner, observations)
        seconds.append(time.perf_counter() - started)
        actions.extend(decisions)
        return decisions

    with mock.patch.object(PolicyRunner, "decide", timed):
        where = (policy, houses / "test", houses / "scenes", out)
        onav.evaluate(*where, sample=True, temperature=0.7, runtime=_HERE, **options)
    return 1000 * sum(seconds) / len(actions)


def print_acting(name: str, policy: Path, houses: Path, scratch: Path, **options) -> None:
    times = []
    for execute in (1, 4):
        out = Path(tempfile.mkdtemp(dir=scratch))
        asked = options | {"agent_options": {"execute": execute}}
        times.append(milliseconds_an_action(policy, houses, out, **asked))
    one, four = times
    print(f"{name}: {one:.2f} ms an action, and {four:.2f} with 4: {four / one:.2f}", flush=True)


def train_vlm(houses: Path, out: Path) -> Path:
    """`tiny-vlm` learns for long enough to walk about, and not to find anything."""
    where = (houses / "train", houses / "scenes", out / "vlm demos")
    onav.record(*where, config="tiny-vlm", limit=100, spread=True, runtime=_HERE)
    settings = {"policy.action_head": HEADS["chunk"], "schedule.steps": 25}
    data = out / "vlm demos" / "rendered"
    return onav.train("tiny-vlm", data, out / "vlm", overrides=settings, devices=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=["training", "acting"])
    given = parser.parse_args()
    torch.set_num_threads(1)
    small = given.out / "houses" / "small"
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        if given.only != "acting":
            print_training(make_data(given.out), Path(folder))
        if given.only != "training":
            gru = given.out / "runs" / "chunk-s0"
            vlm = train_vlm(small, given.out)
            for lanes in (1, 10):
                where = (small, Path(folder))
                print_acting(f"houses-gru, {lanes} lane(s)", gru, *where, lanes=lanes, limit=50)
            print_acting("tiny-vlm, 1 lane", vlm, *where, lanes=1, limit=3)
