"""Every command that writes, with small inputs of every kind in the current folder."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np

import onav
from benchmarks.sources.bags import Messages, Received
from benchmarks.sources.drives import made_up
from benchmarks.sources.loose_frames import write_gnm
from onav.cli import commands as cli_commands
from tests.helpers import DATA, FLAT_DEMOS, FLAT_EPISODES, HERE, SCENES, read_gz
from tests.importing.helpers import arc
from tests.ingest.test_rim_import import their_run
from tests.releases.surface import flags_of
from tests.scenes.furniture import one_chair
from tests.vlm.models import save_model, small_vlm

SCORED = "--scenes scenes --protocol protocol.yaml --sim builtin --workers 0"
COMMANDS = {
    "houses": "houses --train 1 --val 0 --episodes_per_house 1",
    "houses with furniture": "houses --train 1 --val 0 --episodes_per_house 1 --furniture models",
    "episodes": "episodes --task pointnav --scenes scenes/houses/val/00000-flat "
    "--episodes_per_scene 2 --sim builtin --workers 0",
    "episodes of objects": "episodes --task objectnav --scenes scenes/houses/val/00000-flat "
    "--episodes_per_scene 2 --categories bed --protocol protocol.yaml --sim builtin --workers 0",
    "record": f"record --episodes episodes.json {SCORED}",
    "pack": f"pack --demos demos.json --config recipe.yaml {SCORED}",
    "record with frames": f"record --episodes episodes.json --config frames "
    f"--packing.failed keep {SCORED}",
    "record with a policy": "record --episodes episodes.json --policy first --demonstrator "
    f"mine.Teacher {SCORED}",
    "encode": "encode --data frames --config recipe.yaml --workers 0",
    "import": "import rosbag bags --workers 0",
    "import of trajectories": "import gnm trajectories --workers 0",
    "import-rim features": "import-rim features store",
    "import-rim checkpoint": "import-rim checkpoint theirs/ckpts/model_step_1.pt",
    "train": "train --config recipe.yaml --data shards --init first --devices 1 --steps 2",
    "dagger": "dagger --config recipe.yaml --data shards --episodes episodes.json --scenes scenes "
    "--rounds 1 --schedule.steps 1 --schedule.decay linear --devices 1 --sim builtin --workers 0",
    "reinforce": "reinforce --config recipe.yaml --init first --episodes episodes.json --scenes "
    "scenes --rounds 1 --reinforce.rollouts 3 --reinforce.reward mine.Patience --schedule.decay "
    "linear --devices 1 --sim builtin --workers 0",
    "export": "export --policy first --sample",
    "merge": "merge --policy vlm1",
    "eval of snapshots": f"eval --snapshots --policy first --episodes episodes.json {SCORED}",
    "eval": f"eval --policy first --episodes episodes.json --sample {SCORED}",
    "eval of a class": f"eval --policy mine.Walker --episodes episodes.json {SCORED}",
}
USERS_CODE = """
import onav.encoders
import onav.policies
from my_constants import TURNS

class Frames(onav.encoders.SmallFrames):
    pass

class Memory(onav.policies.GRU):
    pass

class Teacher(onav.Expert):
    def __init__(self, protocol, random, *, side: str = "TURN_LEFT"):
        self.side = side

    def act(self, state, previous_action):
        return self.side

class Patience(onav.Reward):
    def __call__(self, episode, poses, actions, scores):
        return sum(actions)

class Walker:
    def __init__(self, *, side: str = "TURN_LEFT"):
        self.side = side

    def reset(self, goal):
        self.actions = iter([self.side] * TURNS + ["MOVE_FORWARD", "STOP"])

    def act(self, observations):
        return next(self.actions)
"""
RECIPE = """
base: tiny-gru
protocol: protocol.yaml
encoders: {rgb: {class_path: mine.Frames, width: 8, height: 8}, depth: null}
policy: {class_path: mine.Memory, width: 16, frame_channels: [4], inputs: [rgb, gps, goal]}
goal_vectors: vectors.npz
batch_size: 2
"""


def forget_users_code():
    for name in ("mine", "my_constants"):
        sys.modules.pop(name, None)


def write_two_bags(seeds):
    messages = Messages("mcap")
    command = Received(0, "/cmd_vel", messages.twist(0.8, 0.2))
    for number, seed in enumerate(seeds):
        received = [command, *messages.of_drive(made_up(arc(8), seed=seed))]
        messages.write(Path(f"bags/drive_{number}"), received)


def write_inputs():
    shutil.copytree(SCENES, "scenes")
    shutil.copytree(DATA / "onav_rim" / "features", "store")
    their_run(Path("theirs"), "gru")
    for name, source in (("episodes", FLAT_EPISODES), ("demos", FLAT_DEMOS)):
        content = read_gz(source)
        content["episodes"] = content["episodes"][:2]
        Path(f"{name}.json").write_text(json.dumps(content))
    one_chair(Path("models"))
    write_two_bags(seeds=(0, 1))
    write_gnm(Path("trajectories"), [made_up(arc(8), seed=seed) for seed in (0, 1)])
    Path("traj_names.txt").write_text("house1_1\n")
    Path("protocol.yaml").write_text(
        "base: hm3d-small\nmax_steps: 8\ncamera: {width: 16, height: 12}\n"
    )
    Path("mine.py").write_text(USERS_CODE)
    Path("my_constants.py").write_text("TURNS = 1\n")
    Path("plain.yaml").write_text("base: tiny-gru\nencoders: {rgb: null, depth: null}\n")
    Path("recipe.yaml").write_text(RECIPE)
    Path("sweep.yaml").write_text("{config: recipe.yaml, data: shards, grid: {seed: [0]}}")
    goals = content["category_to_task_category_id"]
    np.savez("vectors.npz", **{goal: np.eye(8)[row] for goal, row in goals.items()})
    onav.pack("demos.json", "scenes", "shards", config="recipe.yaml", runtime=HERE)
    onav.pack(
        "demos.json", "scenes", "frames", config="frames", protocol="protocol.yaml", runtime=HERE
    )
    for name, seed in (("first", 1), ("second", 2)):
        onav.train("recipe.yaml", "shards", name, overrides={"seed": seed}, steps=1, devices=1)
    settings = small_vlm(save_model(Path("base"), "idefics3"))
    for seed in (1, 2):
        onav.train("tiny-vlm", "frames", f"vlm{seed}", overrides=settings | {"seed": seed}, steps=1)


def arguments(command, out):
    return [*COMMANDS[command].split(), "--out", out]


def writing_commands():
    return {name for name in cli_commands.COMMANDS if "--out" in flags_of(name)["flags"]}


def contents(folder):
    """Every file that is not hidden."""
    names = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {
        str(name): Path(folder, name).read_bytes()
        for name in names
        if not re.search(r"(^|/)\.", str(name))
    }


def results(folder):
    """Without times, JSON's spacing and the layout of pickles."""
    return {
        name: read_gz(Path(folder, name)) if name.endswith(".gz") else data
        for name, data in contents(folder).items()
        if not name.endswith(("metrics.jsonl", ".ckpt"))
    }
