import pytest

import onav
from tests.helpers import HERE

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = ("pointnav", "imagenav", "instance-imagenav", "vln", "ovon")
SMALL = {"width": 16, "height": 12}


def pack(houses, out, text=False, **overrides):
    """With the default recipe and protocol, which give way to the episodes' task."""
    encoders = {"rgb": SMALL, "depth": SMALL}
    encoders |= {"goal_text": {"class_path": "onav.encoders.Text", "name": MINILM}} if text else {}
    overrides = {"encoders": encoders, **overrides}
    onav.pack(houses / "demos", houses / "scenes", out, overrides=overrides, runtime=HERE)
    return out


def train(data, out, steps=2, **overrides):
    return onav.train("tiny-gru", data, out, overrides=overrides, steps=steps, devices=1)


def evaluate(policy, houses, out, split="val", **options):
    options = {"limit": 2, "runtime": HERE, **options}
    return onav.evaluate(policy, houses / split, houses / "scenes", out, **options)


@pytest.fixture(scope="session")
def shards_for(once, houses_for):
    def shards(task, text=None):
        text, houses = task in ("vln", "ovon") if text is None else text, houses_for(task)
        options = {"auxiliary.segmentation": 1}
        return once(f"shards for {task} {text}", lambda out: pack(houses, out, text, **options))

    return shards


@pytest.fixture(scope="session")
def policy_for(once, shards_for):
    def policy(task):
        shards, options = shards_for(task), {"auxiliary.segmentation": 1}
        return once(f"policy for {task}", lambda out: train(shards, out, 8, **options))

    return policy
