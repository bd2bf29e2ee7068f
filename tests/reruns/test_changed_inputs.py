"""A finished folder answers only for the inputs that made it."""

import json
import random
import re
import shutil
import struct
from pathlib import Path

import lmdb
import msgspec
import numpy as np
import pytest
import torch

import onav
from tests.helpers import HERE, habitat_python
from tests.releases.surface import flags_of
from tests.reruns.commands import (
    COMMANDS,
    arguments,
    contents,
    forget_users_code,
    results,
    write_two_bags,
    writing_commands,
)

SCENE = "scenes/houses/val/00000-flat/flat"
AS_FRESH = None
"""In place of what a refusal must name: the rerun must succeed, and equal a fresh run."""


def appended(path, text):
    return lambda _: Path(path).write_text(Path(path).read_text() + text)


def replaced(path, old, new):
    def edit(_):
        assert old in Path(path).read_text()
        Path(path).write_text(Path(path).read_text().replace(old, new))

    return edit


def moved_vertex(path):
    """The file keeps its size and its beginning."""

    def edit(chance):
        data = bytearray(Path(path).read_bytes())
        size = struct.unpack_from("<I", data, 12)[0]
        tree = json.loads(data[20 : 20 + size])
        points = tree["accessors"][tree["meshes"][0]["primitives"][0]["attributes"]["POSITION"]]
        start = 28 + size + tree["bufferViews"][points["bufferView"]].get("byteOffset", 0)
        np.frombuffer(data, "<f4", 3 * points["count"], start)[-chance.randint(1, 99)] += 0.01
        Path(path).write_bytes(data)

    return edit


def in_json(path, change):
    def edit(chance):
        content = json.loads(Path(path).read_text())
        change(content, chance.choice(content["episodes"]))
        Path(path).write_text(json.dumps(content, indent=1))

    return edit


def goal_of(content, episode):
    return content["goals_by_category"][f"flat.basis.glb_{episode['object_category']}"][0]


def move_start(_, episode):
    episode["start_position"][0] += 0.01


def move_view_point(content, episode):
    goal_of(content, episode)["view_points"][0]["agent_state"]["position"][0] += 0.01


def renumber_object(content, episode):
    goal_of(content, episode)["object_id"] = 1


def renumber_goals(content, _):
    table = content["category_to_task_category_id"]
    table.update(zip(table, reversed(list(table.values())), strict=True))


def turn_the_other_way(_, episode):
    step = episode["reference_replay"][1]
    step["action"] = "TURN_LEFT" if step["action"] != "TURN_LEFT" else "TURN_RIGHT"


def changed_in_store(kind):
    def edit(chance):
        with lmdb.open(f"store/{kind}/sceneB") as store, store.begin(write=True) as writer:
            key, packed = chance.choice(list(writer.cursor()))
            value = msgspec.msgpack.decode(packed)
            if "gps" in value:
                value["gps"][1][0] += 0.5
            else:
                value[b"data"] = bytes(len(value[b"data"]))
            writer.put(key, msgspec.msgpack.encode(value))

    return edit


def other_vectors(_):
    np.savez("vectors.npz", **{goal: 2 * row for goal, row in np.load("vectors.npz").items()})


def other_weights(_):
    path = "theirs/ckpts/model_step_1.pt"
    torch.save({name: 2 * value for name, value in torch.load(path).items()}, path)


def fewer_shards(_):
    shutil.rmtree("shards")
    onav.pack("demos.json", "scenes", "shards", config="recipe.yaml", limit=1, runtime=HERE)


def other_frames(_):
    shutil.rmtree("frames")
    options = {"config": "frames", "protocol": "protocol.yaml", "limit": 1, "runtime": HERE}
    onav.pack("demos.json", "scenes", "frames", **options)


def trained_further(_):
    onav.train("recipe.yaml", "shards", "first", overrides={"seed": 1}, steps=2, devices=1)


def another_scene(_):
    shutil.copy(f"{SCENE}.basis.glb", f"{SCENE}-copy.glb")


def another_rgb_folder(_):
    shutil.copytree("store/rgb_fts/clip", "store/rgb_fts/other")


def another_drive(_):
    shutil.rmtree("bags")
    write_two_bags(seeds=(0, 2))


def in_simulator(flag, file):
    """Each change has the flag that it is an input of, what to do, and what a refusal names."""
    return {
        "start": (flag, in_json(file, move_start), "episodes|demonstrations"),
        "view point": (flag, in_json(file, move_view_point), "episodes|demonstrations"),
        "object id": (flag, in_json(file, renumber_object), "goal objects"),
        "goal table": (flag, in_json(file, renumber_goals), "goal table"),
        "indentation": (flag, in_json(file, lambda *_: None), AS_FRESH),
        "mesh": ("--scenes", moved_vertex(f"{SCENE}.basis.glb"), "scenes: flat"),
        "semantic mesh": ("--scenes", moved_vertex(f"{SCENE}.semantic.glb"), "scenes: flat"),
        "annotations": (
            "--scenes",
            replaced(f"{SCENE}.semantic.txt", "bed", "cot"),
            "scenes: flat",
        ),
        "scene config": (
            "--scenes",
            appended("scenes/houses/houses.scene_dataset_config.json", "\n"),
            "scenes: flat",
        ),
        "unused scene": (
            "--scenes",
            moved_vertex("scenes/houses/val/00001-split/split.basis.glb"),
            AS_FRESH,
        ),
        "unused objects": ("--objects", "models", "--objects has no effect"),
        "protocol": ("--protocol", replaced("protocol.yaml", "8", "9"), "max_steps"),
        "comment": ("--protocol", appended("protocol.yaml", "# Why.\n"), AS_FRESH),
        "limit": ("--limit", "1", "episodes|demonstrations"),
        "spread": ("--spread", ("--limit=1", "--spread"), "episodes|demonstrations"),
        "workers": ("--workers", "1", AS_FRESH),
        "part": ("--part", "0/2", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    }


def users_code(flag):
    return {
        "class": (flag, appended("mine.py", "X = 1\n"), "module mine"),
        "imported module": (flag, replaced("my_constants.py", "1", "2"), "module my_constants"),
    }


CHANGES = {
    "houses": {
        "train": ("--train", "2", "train"),
        "val": ("--val", "1", "val"),
        "test": ("--test", "1", "test"),
        "episodes": ("--episodes_per_house", "2", "episodes_per_house"),
        "fewest rooms": ("--min_rooms", "5", "rooms"),
        "most rooms": ("--max_rooms", "7", "rooms"),
        "seed": ("--seed", "1", "seed"),
        "task": ("--task", "pointnav", "task"),
        "floors": ("--floors", "2", "floors"),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "houses with furniture": {
        "model": ("--furniture", replaced("models/chair.obj", "0.9", "0.8"), "furniture: models"),
        "table": ("--furniture", replaced("models/furniture.csv", "Tests", "Us"), "furniture"),
        "blank line": ("--furniture", appended("models/furniture.csv", "\n"), AS_FRESH),
    },
    "episodes": {
        "task": ("--task", "imagenav", "task"),
        "mesh": ("--scenes", moved_vertex(f"{SCENE}.basis.glb"), "scenes: flat"),
        "another mesh": ("--scenes", another_scene, "scenes: which there are"),
        "count": ("--episodes_per_scene", "3", "episodes_per_scene"),
        "nearest": ("--min_distance", "2", "min_distance"),
        "farthest": ("--max_distance", "9", "max_distance"),
        "seed": ("--seed", "1", "seed"),
        "workers": ("--workers", "1", AS_FRESH),
        "part": ("--part", "0/2", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "episodes of objects": {
        "annotations": (
            "--scenes",
            replaced(f"{SCENE}.semantic.txt", "bed", "cot"),
            "scenes: flat",
        ),
        "protocol": ("--protocol", replaced("protocol.yaml", "8", "9"), "max_steps"),
        "categories": ("--categories", "chair", "categories"),
    },
    "record": {
        **in_simulator("--episodes", "episodes.json"),
        "demonstrator": ("--demonstrator", "shortest-path", "demonstrator"),
        "noise": ("--noise", "0", "noise"),
        "seed": ("--seed", "1", "seed"),
    },
    "record with frames": {
        "recipe": ("--config", "tiny-gru", "rendered.inputs"),
        "quality": ("--frames.rgb.quality", "50", "quality"),
        "rule": ("--packing.overlong", "cut", "overlong"),
    },
    "record with a policy": {
        **users_code("--demonstrator"),
        "options": ("--demonstrator_options", "{side: TURN_RIGHT}", "side"),
        "policy": ("--policy", "second", "policy"),
        "policy's weights": ("--policy", trained_further, "policy"),
        "chance": ("--expert_probability", "0.5", "expert_probability"),
        "takeover": ("--takeover", "3", "takeover"),
        "greedy": ("--greedy", "", "sample"),
        "temperature": ("--temperature", "0.5", "temperature"),
        "insist": ("--insist", "", AS_FRESH),
        "lanes": ("--lanes", "1", "lanes"),
    },
    "reinforce": {
        **users_code("--config"),
        "setting": ("--reinforce.clip", "0.1", "clip"),
        "reward": ("--reinforce.reward", "soft_spl", "reward"),
        "init": ("--init", "second", "init"),
        "init's weights": ("--init", trained_further, "init"),
        "start": ("--episodes", in_json("episodes.json", move_start), "reinforce.among"),
        "mesh": ("--scenes", moved_vertex(f"{SCENE}.basis.glb"), "scenes: flat"),
        "rounds": ("--rounds", "2", "rounds"),
        "unused objects": ("--objects", "models", "--objects has no effect"),
        "nodes": ("--nodes", "1", AS_FRESH),
        "edits allowed": ("--allow_edits", "", AS_FRESH),
        "strategy": ("--strategy", "fsdp", AS_FRESH),
        "workers": ("--workers", "1", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "dagger": {
        **users_code("--config"),
        "setting": ("--dagger.expert_probability", "0", "expert_probability"),
        "expert": ("--dagger.expert", "mine.Teacher", "expert"),
        "data": ("--data", fewer_shards, "data"),
        "start": ("--episodes", in_json("episodes.json", move_start), "dagger.among"),
        "object id": ("--episodes", in_json("episodes.json", renumber_object), "goal objects"),
        "mesh": ("--scenes", moved_vertex(f"{SCENE}.basis.glb"), "scenes: flat"),
        "rounds": ("--rounds", "2", "rounds"),
        "init": ("--init", "second", "init"),
        "unused objects": ("--objects", "models", "--objects has no effect"),
        "nodes": ("--nodes", "1", AS_FRESH),
        "edits allowed": ("--allow_edits", "", AS_FRESH),
        "insist": ("--insist", "", AS_FRESH),
        "strategy": ("--strategy", "fsdp", AS_FRESH),
        "one stage": ("--only", "train", AS_FRESH),
        "workers": ("--workers", "1", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "eval of snapshots": {
        "run": ("--snapshots", "--policy=second", "run"),
        "start": ("--episodes", in_json("episodes.json", move_start), "episodes"),
        "score": ("--best_by", "spl", AS_FRESH),
        "follow": ("--follow", "", AS_FRESH),
        "patience": ("--patience", ("1", "--follow"), AS_FRESH),
    },
    "encode": {
        **users_code("--config"),
        "frames": ("--data", other_frames, "frames"),
        "encoder": ("--config", replaced("recipe.yaml", "height: 8", "height: 9"), "height"),
        "rule": ("--packing.overlong", "cut", "overlong"),
        "target": ("--auxiliary.categories", "1", "target_categories"),
        "training only": ("--config", appended("recipe.yaml", "window: 3\n"), AS_FRESH),
        "workers": ("--workers", "1", AS_FRESH),
        "part": ("--part", "0/2", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "pack": {
        "frames": ("--frames.depth", "{}", "frames"),
        **in_simulator("--demos", "demos.json"),
        **users_code("--config"),
        "action": ("--demos", in_json("demos.json", turn_the_other_way), "demonstrations"),
        "encoder": ("--config", replaced("recipe.yaml", "height: 8", "height: 9"), "height"),
        "rule": ("--packing.overlong", "cut", "overlong"),
        "target": ("--auxiliary.categories", "1", "target_categories"),
        "training only": ("--config", appended("recipe.yaml", "window: 3\n"), AS_FRESH),
    },
    "import": {
        "bag": ("source", another_drive, "was made from other files"),
        "fewer bags": ("source", lambda _: shutil.rmtree("bags/drive_1"), "list of episodes"),
        "protocol": ("--protocol", "protocol.yaml", "max_steps"),
        "rgb": ("--rgb", "/camera/image_raw/compressed", "rgb"),
        "depth": ("--depth", "/depth/image_raw", "depth"),
        "cameras": ("--cameras", "{back_depth: /depth/image_raw}", "cameras"),
        "pose": ("--pose", "/odom", "pose"),
        "action": ("--action", "/cmd_vel", "action"),
        "clock": ("--clock", "received", "clock"),
        "rate": ("--rate", "2", "rate"),
        "distance": ("--distance", "1", "distance"),
        "discrete": ("--discrete_actions", "", "discrete_actions"),
        "goal": ("--goal", "dock", "goal"),
        "limit": ("--limit", "1", "list of episodes"),
        "size": ("--frames.rgb.width", "16", "width"),
        "workers": ("--workers", "1", AS_FRESH),
        "part": ("--part", "0/2", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "import of trajectories": {
        "split": ("--split", "traj_names.txt", "list of episodes"),
        "frame": (
            "source",
            lambda _: Path("trajectories/house1_1/3.jpg").write_text(""),
            "other files",
        ),
    },
    "import-rim features": {
        "gps": ("source", changed_in_store("meta_infos_lmdb"), "meta_infos_lmdb/sceneB"),
        "colour": ("source", changed_in_store("rgb_fts/clip"), "rgb_fts/clip/sceneB"),
        "depth": ("source", changed_in_store("depth_fts"), "depth_fts/sceneB"),
        "targets": ("source", changed_in_store("sem_fts"), "sem_fts/sceneB"),
        "folder": ("--rgb", (another_rgb_folder, "other"), "rgb_fts"),
        "like": ("--like", "plain.yaml", "protocol"),
    },
    "import-rim checkpoint": {
        "weights": ("source", other_weights, "is not empty"),
        "config": ("--config", "theirs/logs/training_config.yaml", "is not empty"),
        "vectors": ("--goal_vectors", "vectors.npz", "is not empty"),
    },
    "train": {
        **users_code("--config"),
        "recipe": ("--config", appended("recipe.yaml", "window: 3\n"), "window"),
        "goal vectors": ("--config", other_vectors, "goal_vectors"),
        "setting": ("--optimizer.learning_rate", "0.1", "learning_rate"),
        "data": ("--data", fewer_shards, "data"),
        "init": ("--init", "second", "init"),
        "init's weights": ("--init", trained_further, "init"),
        "resume": ("--resume", "second/checkpoints/step-00000001.ckpt", "seed"),
        "steps": ("--steps", "3", AS_FRESH),
        "nodes": ("--nodes", "1", AS_FRESH),
        "edits allowed": ("--allow_edits", "", AS_FRESH),
        "strategy": ("--strategy", "fsdp", AS_FRESH),
        "timeout": ("--timeout", "99", AS_FRESH),
    },
    "eval": {
        **in_simulator("--episodes", "episodes.json"),
        **users_code("--policy"),
        "policy": ("--policy", "second", "policy"),
        "policy's weights": ("--policy", trained_further, "policy.step"),
        "greedy": ("--sample", "false", "sample"),
        "temperature": ("--temperature", "0.5", "temperature"),
        "seed": ("--seed", "1", "seed"),
        "mask": ("--mask_blocked", "", "mask_blocked"),
        "tolerance": ("--odometry_tolerance", ("0.1", "--mask_blocked"), "odometry_tolerance"),
        "vectors of known goals": ("--goal_vectors", "vectors.npz", AS_FRESH),
        "insist": ("--insist", "", AS_FRESH),
        "lanes": ("--lanes", "1", "lanes"),
        "videos": ("--videos", "1", "videos"),
    },
    "export": {
        **users_code("--policy"),
        "policy": ("--policy", "second", "policy"),
        "goal table": ("--goal_table", "episodes.json", "goal_table"),
        "temperature": ("--temperature", "0.5", "temperature"),
        "sample": ("--sample", "", AS_FRESH),
        "insist": ("--insist", "", "insist"),
        "mask": ("--mask_blocked", "", "mask_blocked"),
        "tolerance": ("--odometry_tolerance", "0.1", "odometry_tolerance"),
        "codec": ("--compress_frames", "false", "compress_frames"),
    },
    "merge": {"policy": ("--policy", "vlm2", "policy")},
    "eval of a class": {
        **users_code("--policy"),
        "options": ("--agent_options", "{side: TURN_RIGHT}", "policy"),
    },
}
COVERED_ELSEWHERE = {
    *("--sim", "--habitat_python"),  # They need Habitat: the last test here.
    "--devices",  # It changes only the rounding: tests/training/test_ranks.py.
    *("--render_devices", "--model_devices", "--cuda_graphs"),  # tests/sim/test_devices.py.
    "--trust_code",  # It only lets a policy load: tests/export/test_hub.py.
    "--compress_frames",  # It needs a lossy codec: tests/defaults/test_eval_options.py.
    "--dry_run",  # It writes nothing: tests/rounds/test_dagger.py.
    "--init_parts",  # It needs two kinds of policy: tests/extending/test_own_policies.py.
    "--agent_options",  # In export it needs a user's head, which that file has too.
    "--wandb",  # It changes nothing in the folder: tests/training/test_wandb.py.
}


def test_the_changes_reach_every_input_of_every_command():
    always_rewritten, made_of_the_others = {"report", "inspect", "slurm"}, {"demo", "sweep"}
    names = {command.split()[0] for command in CHANGES}
    assert names == writing_commands() - always_rewritten - made_of_the_others
    for name in names:
        own = [changes for command, changes in CHANGES.items() if command.split()[0] == name]
        changed = {flag for changes in own for flag, _, _ in changes.values()}
        if name in ("dagger", "reinforce"):
            changed |= {"--part", "--only"}  # tests/rounds/
        flags = set(flags_of(name)["flags"])
        assert flags - changed - COVERED_ELSEWHERE <= {"--out", "--help", "kind"}, name


@pytest.mark.parametrize("command", COMMANDS)
def test_with_no_change_a_rerun_leaves_the_folder_as_it_is(command, workplace, cli):
    before = contents(f"done/{command}")
    status, _, err = cli(*arguments(command, f"done/{command}"))
    assert re.search("already complete|already reached|is not empty", err)
    assert status == ("is not empty" in err) and contents(f"done/{command}") == before


@pytest.mark.parametrize(
    ("command", "change"), [(command, change) for command in CHANGES for change in CHANGES[command]]
)
def test_a_changed_input_is_named_or_gives_a_fresh_result(command, change, workplace, cli):
    flag, what, named = CHANGES[command][change]
    out, added = f"done/{command}", []
    for step in what if isinstance(what, tuple) else (what,):
        if callable(step):
            step(random.Random(f"{command} {change}"))
        elif step.startswith("--"):
            added.append(step)
        else:
            added = [flag, step] if step else [flag]
    forget_users_code()
    before = contents(out)
    insisting = ["--insist"] * (command == "eval" and change == "protocol")
    status, _, err = cli(*arguments(command, out), *added, *insisting)
    if named is AS_FRESH:
        assert status == 0, err
        assert cli(*arguments(command, "fresh"), *added)[0] == 0
        if flag == "--part":
            assert cli(*arguments(command, "fresh"), flag, "1/2")[0] == 0
        fresh = results("fresh")
        if flag == "--only":  # The first stage alone was done.
            fresh = {name: data for name, data in fresh.items() if name.startswith("snapshots/")}
        assert fresh and fresh.items() <= results(out).items()
    else:
        refusal = err.partition("error: ")[2].replace(out, "OUT")
        assert status == 1 and re.search(named, refusal), err
        assert "--out" in refusal or "has no effect" in named
        assert contents(out) == before


@pytest.mark.habitat
def test_another_simulator_is_named(workplace, cli):
    habitat = ["--sim", "habitat", "--habitat_python", habitat_python()]
    for command in ("record", "pack", "eval"):
        status, _, err = cli(*arguments(command, f"done/{command}"), *habitat)
        assert status == 1 and "simulator.name: 'builtin' there, 'habitat' now" in err
