"""Compressed frames: their size, the loader's speed and memory, and the speed of `onav encode`.

python -m benchmarks.frames PHOTOGRAPH... [--only size loader memory encode]

The photographs stand in for textured scenes: each demonstration pans over one of them.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

import onav
from benchmarks import measure
from onav.encoders import Encoder
from onav.encoders.devices import reproducible_inference
from onav.formats.dataset import Dataset
from onav.formats.manifest import TABLE
from onav.spec.recipe import load_recipe
from onav.support.components import build
from onav.support.hardware import keeping_freed_memory
from onav.training.request import Request
from onav.training.setup import Setup

SIDE, HABITAT_WEB_STEPS = 224, 60_085 * 235
_HERE = onav.Runtime(sim="builtin", workers=0)
_RECIPE = """
protocol: square.yaml
encoders: {}
frames: {rgb: {}}
policy: {class_path: onav.policies.GRU, inputs: [rgb, goal], width: 16}
"""
_BACKBONES = {
    "ResNet-18, pooled": (
        {
            "class_path": "onav.encoders.Timm",
            "name": "timm/resnet18.a1_in1k",
            "preprocessing": "whole",
        },
        [200] * 8,
    ),
    "DINOv2-small, tokens": (
        {
            "class_path": "onav.encoders.Transformers",
            "name": "facebook/dinov2-small",
            "output": "tokens",
        },
        [200] * 2,
    ),
}


def pan(photograph: Path, steps: int, side: int = SIDE) -> np.ndarray:
    """A window of three quarters of each side moves from one corner to the other."""
    picture = (
        Image.open(photograph)
        .convert("RGB")
        .resize((side * 4 // 3,) * 2, Image.Resampling.BILINEAR)
    )
    pixels, places = np.asarray(picture), np.linspace(0, side // 3, steps, dtype=int)
    return np.stack([pixels[at : at + side, at : at + side] for at in places])


def write_photographs(
    folder: Path, photographs: list[Path], lengths: list[int], side: int = SIDE
) -> Path:
    folder.mkdir()
    (folder / "square.yaml").write_text(
        f"base: hm3d-2022\ncamera: {{width: {side}, height: {side}}}"
    )
    (folder / "recipe.yaml").write_text(_RECIPE)
    with onav.DemonstrationWriter(folder / "data", like=folder / "recipe.yaml") as writer:
        for number, steps in enumerate(lengths):
            rgb = pan(photographs[number % len(photographs)], steps, side)
            writer.add(goal="bed", actions=[1] * steps, rgb=rgb)
    return folder / "data"


def _bytes_a_step(folder: Path, name: str) -> float:
    """With the tar's headers and padding, and the table."""
    dataset = Dataset(folder)
    sizes = np.concatenate([dataset.read(entry)[name + TABLE][:, 1] for entry in dataset.entries])
    return float(np.mean(512 + sizes + -sizes % 512 + 24))


def size(scratch: Path, photographs: list[Path]) -> None:
    onav.make_houses(scratch / "houses", train=4, val=0, episodes_per_house=2)
    square = {name: {"width": SIDE, "height": SIDE} for name in ("rgb", "depth", "semantic")}
    places = (scratch / "houses/train", scratch / "houses/scenes", scratch / "demos")
    onav.record(
        *places, protocol="hm3d-2022", config="frames", overrides={"frames": square}, runtime=_HERE
    )
    sizes = {f"houses, {name}": _bytes_a_step(scratch / "demos/rendered", name) for name in square}
    for number, photograph in enumerate(photographs):
        data = write_photographs(scratch / str(number), [photograph], [20])
        sizes[photograph.name] = _bytes_a_step(data, "rgb")
    sizes["mean of the photographs"] = np.mean(list(sizes.values())[len(square) :])
    for name, each in sizes.items():
        print(
            f"{name}: {each / 1000:.1f} kB, 1/{3 * SIDE**2 / each:.1f} of raw colour, "
            f"{each * HABITAT_WEB_STEPS / 1e9:.0f} GB for Habitat-Web"
        )


def _load(data: Path, epochs: int, finishes: bool = False, **settings: object) -> float:
    """Frames a second of the host's share, or with `finishes` of the device's share too."""
    recipe = load_recipe(data.parent / "recipe.yaml", {"schedule.epochs": epochs, **settings})
    loader = Setup(Request(recipe, (data,), data.parent / "run")).loader(0)
    frames = 0
    with keeping_freed_memory():
        started = time.perf_counter()
        for own in loader:
            for batch in map(own.finish, own.micro_batches) if finishes else own.micro_batches:
                frames += sum(batch.steps.lengths)
        return frames / (time.perf_counter() - started)


def loader(scratch: Path, photographs: list[Path]) -> None:
    data = write_photographs(scratch / "loader", photographs, [170, 235, 300, 95] * 24)
    dataset = Dataset(data)
    files = [
        dataset.read_files(entry, dataset.read(entry)["rgb" + TABLE]) for entry in dataset.entries
    ]

    def bare(threads: int) -> float:
        def decode(own: list[bytes]) -> None:
            for file in own:
                simplejpeg.decode_jpeg(file)

        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(decode, files))
        return sum(map(len, files)) / (time.perf_counter() - started)

    settings = {"window": 200, "step_budget": 1024, "batch_size": 8}
    augmented = settings | {"augmentation": load_recipe("hm3d-pirlnav").augmentation}
    for name, own in (("plain", settings), ("hm3d-pirlnav's augmentation", augmented)):
        for workers in (0, 2):
            rounds = [
                (bare(workers or 1), _load(data, 3, **own, loader_workers=workers))
                for _ in range(3)
            ]
            theirs, ours = np.median(rounds, axis=0)
            print(
                f"{name}, {workers or 1} core(s): {ours:,.0f} frames/s, "
                f"{ours / theirs:.0%} of the decoder's {theirs:,.0f}"
            )
    rate = _load(data, 1, finishes=True, **augmented, loader_workers=2)
    print(f"With the CPU as the device that augments: {rate:,.0f} frames/s")


def memory(scratch: Path, photographs: list[Path]) -> None:
    for count, steps in ((16, 400), (128, 400), (16, 3200)):
        data = write_photographs(scratch / f"{count}-{steps}", photographs, [steps] * count)
        # Watched from outside, since a child's own peak starts at its parent's size.
        run = measure.python("-m", "benchmarks.frames", data, "--load")
        print(
            f"{count} demonstrations of {steps} steps: {max(gib for _, gib in run.samples):.2f} GiB"
        )


def encode(scratch: Path, photographs: list[Path]) -> None:
    for number, (name, (options, lengths)) in enumerate(_BACKBONES.items()):
        data = write_photographs(scratch / f"encode{number}", photographs, lengths)
        model = build(options, Encoder, "rgb", Dataset(data).manifest.inputs.protocol.camera)
        model.load_pretrained()
        batch = torch.from_numpy(pan(photographs[0], 32))
        with reproducible_inference():
            model.eval()(batch)
            started = time.perf_counter()
            for _ in range(sum(lengths) // 64):
                model(batch)
            own = 32 * (sum(lengths) // 64) / (time.perf_counter() - started)
        started = time.perf_counter()
        settings = {"encoders": {"rgb": options, "depth": None}}
        onav.encode(data, data.parent / "out", config="tiny-gru", overrides=settings, runtime=_HERE)
        rate = sum(lengths) / (time.perf_counter() - started)
        print(f"{name}: {rate:.1f} frames/s, {rate / own:.0%} of the backbone's {own:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (size, loader, memory, encode)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--load", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.load:
        _load(given.photographs[0], 1, window=200, step_budget=1024, batch_size=8, loader_workers=2)
    else:
        print(measure.hardware())
        for part in given.only:
            with tempfile.TemporaryDirectory() as folder:
                parts[part](Path(folder), given.photographs)
