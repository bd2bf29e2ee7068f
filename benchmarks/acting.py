"""`act` beside the bare forward passes that it makes: python -m benchmarks.acting [POLICY...]

Without a policy, it trains the demo's recipe and the published RIM for two steps.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

import onav
from benchmarks.measure import hardware

_STEPS, _ROUNDS = 40, 7
_HERE = onav.Runtime(sim="builtin", workers=0)
_RESNET = {"class_path": "onav.encoders.Timm", "name": "resnet18.a1_in1k"}


def barely_trained(folder: Path) -> Iterator[Path]:
    houses, scenes = folder / "houses", folder / "houses" / "scenes"
    onav.make_houses(houses, train=2, val=0, episodes_per_house=2)
    onav.record(houses / "train", scenes, folder / "demos", runtime=_HERE)
    brief = {"schedule": {"steps": 2, "warmup_steps": 1}, "batch_size": 2, "validation.scenes": 0}
    large = {"protocol": "hm3d-2022", "encoders": {"rgb": _RESNET}}
    published = {"policy": {"class_path": "onav.policies.RIM"}}
    for name, config, model, packing in (
        ("demo", "houses-transformer", {}, {}),
        ("published-rim", "tiny-gru", published, {}),
        ("published-rim-on-resnet18", "tiny-gru", published, large),
    ):
        data = folder / f"{name}-data"
        onav.pack(folder / "demos", scenes, data, config=config, overrides=packing, runtime=_HERE)
        onav.train(config, data, folder / name, overrides=brief | model, devices=1)
        yield folder / name


def _seconds(work: list[Callable[[], object]]) -> float:
    started = time.perf_counter()
    for call in work:
        call()
    return time.perf_counter() - started


def compare(policy: Path) -> str:
    agent, random = onav.load_agent(policy, mask_blocked=False), np.random.default_rng(0)
    runner, camera = agent._runner, agent._inputs.protocol.camera
    frames = {
        "rgb": random.integers(256, size=(camera.height, camera.width, 3), dtype=np.uint8),
        "depth": np.full((camera.height, camera.width, 1), 0.4, np.float32),
    }
    poses = ({"gps": np.float32([t / 4, 0]), "compass": np.float32([t])} for t in range(_STEPS))
    whole = [partial(agent.reset, agent.goals[0]), *(partial(agent.act, frames | p) for p in poses)]
    bare: list[Callable[[], object]] = []

    def record(module: torch.nn.Module, arguments: tuple[object, ...]) -> None:
        bare.append(partial(module, *arguments))

    with ExitStack() as hooks:
        for module in (runner._policy, *runner._perception.encoders.values()):
            hooks.enter_context(module.register_forward_pre_hook(record))
        _seconds(whole)
    with torch.no_grad():
        rounds = [(_seconds(whole), _seconds(bare)) for _ in range(_ROUNDS)]
    acting, forward = 1000 * np.median(rounds, axis=0) / _STEPS
    return f"{policy.name}: act {acting:.2f} ms, forward {forward:.2f} ms, {acting / forward:.2f}x"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", type=Path)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        policies = parser.parse_args().policies or list(barely_trained(Path(scratch)))
        print(hardware(), *map(compare, policies), sep="\n")
