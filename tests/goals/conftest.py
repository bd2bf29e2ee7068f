import shutil

import pytest

import onav
from tests.helpers import HERE, read_gz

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
def mp3d(once, houses_for):
    """Generated houses, in the folder by which onav knows MP3D's scenes."""
    scenes = houses_for("vln") / "scenes" / "houses"
    return once("houses as mp3d", lambda out: shutil.copytree(scenes, out / "mp3d"))


@pytest.fixture
def routes(houses_for):
    """Six of VLN-CE's episodes in those scenes, and their _gt, which turns by 30 degrees."""
    content, truth = map(read_gz, sorted((houses_for("vln") / "val" / "content").iterdir()))
    for episode in content["episodes"]:
        episode["scene_id"] = episode["scene_id"].replace("houses/", "mp3d/")
        episode.pop("scene_dataset_config", None)
        episode["goals"][0]["radius"] = 3.0
    return content["episodes"], truth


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
