"""Scratch, frozen and fine-tuned vision at equal time: python -m benchmarks.furnished.vision

Each segmenter trains on one core, and then takes the place of the one in `--policy`. Run it again
to continue.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import onav
from benchmarks.furnished.homes import DEBIAN, make_benchmark
from benchmarks.furnished.policy import train_segmenter
from benchmarks.measure import hardware, on_one_core
from onav.encoders import Segmenter
from onav.encoders.perception import Perception
from onav.policies.saved import SavedPolicy, load_policy
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.hardware import usable_cores


class OnResNet(Segmenter):
    """ImageNet's ResNet-18 reads the colour, and its first three stages join the U-Net's."""

    def __init__(
        self, sensor: Modality, camera: Camera, *, tuned: bool, weights: str | None = None
    ) -> None:
        super().__init__(sensor, camera, weights=weights, blocks=(0, 0, 0))
        self.backbone = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3)
        ).requires_grad_(tuned)
        widths = zip((64, 128, 256), (48, 96, 160), strict=True)
        self.adapters = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in widths)
        self.to(memory_format=torch.channels_last)

    def _pyramid(self, planes: Tensor) -> list[Tensor]:
        levels, entrances = [planes], (self.stem, *self.halvings)
        features = self.backbone(planes[:, :3] * 1.1 + 0.22)  # As ImageNet's are normalised.
        for entrance, adapter, seen in zip(entrances, self.adapters, features, strict=True):
            levels.append(F.relu(entrance(levels[-1]) + adapter(seen)))
        return levels[1:]


_ON_RESNET = "benchmarks.furnished.vision.OnResNet"
ROWS = {
    "scratch": ({"class_path": "onav.encoders.Segmenter"}, 500),
    "frozen": ({"class_path": _ON_RESNET, "tuned": False}, 460),
    "tuned": ({"class_path": _ON_RESNET, "tuned": True}, 260),
}
"""Each one's encoder, and the steps that it takes in about the same time."""


def _with_segmenter(policy: Path, encoder: dict, out: Path) -> None:
    saved = load_policy(policy)
    inputs = saved.card.inputs
    encoders = {"rgb": encoder, "depth": inputs.encoders["depth"].options}
    perception = Perception.pretrained(encoders, inputs.protocol)
    perception.save_weights(out.parent)
    card = msgspec.structs.replace(saved.card, inputs=perception.describe(False))
    SavedPolicy(card, saved.weights, out.parent).save(out)


def _row(out: Path, policy: Path, name: str) -> None:
    (encoder, steps), folder, homes = ROWS[name], out / "vision" / name, out / "homes"
    weights = train_segmenter(folder, homes, [DEBIAN], encoder, steps, devices=1)
    if not (folder / "policy").exists():
        _with_segmenter(policy, encoder | {"weights": str(weights)}, folder / "policy")
    on_one_core(
        *("eval", "--policy", folder / "policy", "--out", out / "test" / name, "--sim=builtin"),
        *("--episodes", homes / "test_hm3d", "--scenes", homes / "scenes", "--workers=0"),
        "--lanes=4",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/furnished"))
    parser.add_argument("--policy", type=Path, default=Path("furnished"))
    given = parser.parse_args()
    make_benchmark(given.out / "homes", [DEBIAN])
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(lambda name: _row(given.out, given.policy, name), ROWS))
    print(hardware())
    for name in ROWS:
        print(name, json.loads((given.out / "vision" / name / "scores.json").read_text()))
    print(onav.report([given.out / "test" / name for name in ROWS], given.out / "vision.md"))
