"""What users do with release 2's folders. Its results are pinned, and compared ever after.

These functions work in a copy of tests/data/release_2. None changes what another reads, so they
can share that copy in any order.
"""

import csv
import json
import runpy
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onav
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from tests.helpers import HERE, json_lines, read_gz
from tests.releases.uses_1 import runtime_for

SCENES = "houses/scenes"
WHOLE = (0, 1)
SAMPLED = {"sample": True, "lanes": 2}


class Trained(NamedTuple):
    """A run or a policy. Its recipe and its folder have its name."""

    data: list[str]
    goals: list[str]
    """What its agent is sent to."""


RUNS = {
    "trail": Trained(["finished/map-target"], ["bed"]),
    "tokens": Trained(["finished/tokens"], ["bed", "piano"]),  # A spare vector knows the piano.
    "tuned-transformers": Trained(["finished/frames"], ["bed"]),
    "names": Trained(["datasets/names"], ["bed", "a place to sleep"]),
    "images": Trained(["datasets/imagenav", "datasets/pointnav"], ["image", "point"]),
    "own": Trained(["finished/own-classes"], ["bed"]),
    "robot": Trained(["datasets/robot"], ["bed"]),
}
"""Each is at step 2."""
POLICIES = {
    "tuned-timm": Trained(["finished/frames"], ["bed"]),
    "instructions": Trained(
        ["finished/instructions", "datasets/instance-imagenav"],
        ["Turn left and stop at the bed.", "instance image"],
    ),
}
"""Their runs' checkpoints would take megabytes."""


def observations(step):
    """Made-up readings of all that any of the policies reads, on a walk around a bend."""
    random = np.random.default_rng(step)

    def picture():
        patches = random.integers(256, size=(6, 8, 3), dtype=np.uint8)
        return patches.repeat(4, axis=0).repeat(4, axis=1)

    heading = step / 4
    return {
        "rgb": picture(),
        "back_rgb": picture(),
        "imagegoal": picture(),
        "instance_imagegoal": picture(),
        "depth": picture()[..., :1] / np.float32(255),
        "goal_pixels": picture()[::3, ::4, :1],
        "instance_imagegoal_hfov": np.array([60.0]),
        "pointgoal_with_gps_compass": random.random(2),
        "range": random.random(()),
        "gps": np.array([np.sin(heading), np.cos(heading) - 1]),
        "compass": np.array([heading]),
    }


def play(agent, goal, logits_of):
    agent.reset(goal)
    actions = [agent.act(observations(step)) for step in range(10)]
    allowed = [float(logit) for logit in logits_of(agent) if np.isfinite(logit)]
    return {"actions": actions, "last_logits": allowed}


def act(policy, goals):
    agent = onav.load_agent(policy, sample=True)
    return {goal: play(agent, goal, lambda agent: agent._runner.proposed(0)) for goal in goals}


def losses_of(run):
    lines = json_lines(Path(run, "metrics.jsonl"))
    return [{name: line[name] for name in line if name.endswith("loss")} for line in lines]


def train(name, run, steps):
    onav.train(f"recipes/{name}.yaml", RUNS[name].data, run, steps=steps, devices=1)


def open_policy(path, trained):
    return {
        "fingerprint": load_policy(Path(path)).fingerprint,
        "acting": act(path, trained.goals),
        "validation": [onav.validate(path, data)["loss"] for data in trained.data],
    }


def use_run(name):
    run = shutil.copytree(Path("runs", name), Path("continued", name))
    found = open_policy(run, RUNS[name])
    found["checkpoint"] = load_policy(run / "checkpoints" / "step-00000002.ckpt").fingerprint
    train(name, run, steps=4)
    return found | {"losses": losses_of(run), "acting_afterwards": act(run, RUNS[name].goals)}


def fine_tune(recipe, data, init):
    """These are new runs, so they take the changelog's steps to learn as release 2 did."""
    run = Path("fine-tuned", recipe)
    upgrade = {"learn_failed_stops": True}
    if data == ["finished/frames"]:
        upgrade["protocol"] = "recipes/protocol-frames.yaml"
        upgrade["encoders.depth"] = None
    options = {"overrides": upgrade, "init": init, "steps": 2, "devices": 1}
    onav.train(f"recipes/{recipe}.yaml", data, run, **options)
    return losses_of(run)


def use_policy(name):
    found = open_policy(f"policies/{name}", POLICIES[name])
    return found | {"losses": fine_tune(name, POLICIES[name].data, f"policies/{name}")}


def learn_the_map():
    """No stored run has the map's head, since that alone takes 14 MB of a checkpoint."""
    return fine_tune("map", "finished/map-target", "runs/trail/policy")


def signature(array):
    """Two numbers that follow its values and their places, but hardly their rounding."""
    values = np.asarray(array, float).ravel()
    if np.isnan(values).any():  # A robot without odometry has no poses.
        return None
    return [values.mean(), np.average(abs(values), weights=np.arange(len(values)) + 1)]


def read_dataset(folder):
    """It leaves out checksums, which one pixel that another CPU rounds otherwise would change."""
    onav.verify(folder)
    dataset = Dataset(Path(folder))
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    streams = []
    for entry in dataset.entries:
        arrays = dataset.read(entry)
        contents = (name for name in arrays if not name.endswith(".files"))
        streams.append({name: signature(arrays[name]) for name in contents})
    return {"version": manifest["version"], "targets": manifest["targets"], "streams": streams}


def read_episodes(folder):
    files = sorted(Path(folder).glob("content/*"))
    return [episode for file in files for episode in read_gz(file)["episodes"]]


def read_labels(recording):
    """For each episode, its actions and then their labels."""
    found = []
    for episode in read_episodes(recording):
        steps = episode["reference_replay"]
        found.append(" ".join(step["action"] for step in steps))
        found.append(" ".join(step.get("label", "-") for step in steps))
    return found


def read_evaluation(folder):
    summary = json.loads(Path(folder, "summary.json").read_text())
    traces = json.loads(Path(folder, "paths.json").read_text())["traces"]
    return {
        "summary": {name: summary[name] for name in ("version", "all", "policy", "fingerprints")},
        "episodes": json_lines(Path(folder, "episodes.jsonl")),
        "actions": [trace["actions"] for trace in traces],
    }


def make_houses(out):
    onav.make_houses(out, train=2, val=0, episodes_per_house=2, max_rooms=4)
    return [episode["start_position"] for episode in read_episodes(Path(out, "train"))]


def make_homes(out):
    options = {"episodes_per_house": 1, "max_rooms": 4, "furniture": "furniture"}
    onav.make_houses(out, train=1, val=0, **options)
    return [episode["start_position"] for episode in read_episodes(Path(out, "train"))]


def make_episodes(out, part=WHOLE):
    options = {"task": "pointnav", "episodes_per_scene": 2, "runtime": runtime_for(part)}
    onav.make_episodes(SCENES, out, **options)


def score_episodes(episodes):
    """Any episode is pinned by the scores of the shortest path through it."""
    out = Path("scored", episodes)
    onav.evaluate("shortest-path", episodes, SCENES, out, runtime=HERE)
    return json_lines(out / "episodes.jsonl")


def pack(config, demos, out, part=WHOLE):
    options = {"config": f"recipes/{config}.yaml", "runtime": runtime_for(part)}
    account = onav.pack(demos, SCENES, out, **options)
    return account and {"account": account} | read_dataset(out)


def encode(out, part=WHOLE):
    options = {"config": "recipes/tokens.yaml", "runtime": runtime_for(part)}
    account = onav.encode("finished/frames", out, **options)
    return account and {"account": account} | read_dataset(out)


def label(out, part=WHOLE):
    """A policy acts, a user's expert labels, and the episodes are packed at once."""
    tally = onav.record(
        "houses/train",
        SCENES,
        out,
        demonstrator="my_classes.Homing",
        policy="runs/trail",
        expert_probability=0.5,
        lanes=2,
        protocol="recipes/protocol.yaml",
        config="recipes/small.yaml",
        runtime=runtime_for(part),
    )
    if tally is None:
        return None
    return {"tally": tally, "labels": read_labels(out)} | read_dataset(Path(out, "rendered"))


def evaluate(policy, episodes, out, part=WHOLE, **options):
    summary = onav.evaluate(policy, episodes, SCENES, out, runtime=runtime_for(part), **options)
    return summary and read_evaluation(out)


def predict(out, part=WHOLE):
    options = SAMPLED | {"runtime": runtime_for(part)}
    summary = onav.evaluate("policies/instructions", "episodes/no-goals", SCENES, out, **options)
    return summary and json.loads(Path(out, "predictions.json").read_text())


JOBS = {
    "frames": partial(pack, "frames", "demos"),
    "map-target": partial(pack, "map", "demos"),
    "instructions": partial(pack, "instructions", "episodes/vln"),
    "own-classes": partial(pack, "own", "demos"),
    "tokens": encode,
    "labelled": label,
    "eval-trail": partial(evaluate, "runs/trail", "houses/train", **SAMPLED),
    "eval-instructions": partial(evaluate, "policies/instructions", "episodes/vln", **SAMPLED),
    "eval-images": partial(evaluate, "runs/images", "episodes/imagenav", **SAMPLED),
    "eval-own-classes": partial(evaluate, "runs/own", "houses/train", **SAMPLED),
    "eval-own-agent": partial(
        evaluate, "my_classes.WallFollower", "houses/train", protocol="recipes/protocol.yaml"
    ),
    "predictions": predict,
}
"""Each is stored under finished/, and with one of two parts done under half-finished/."""


def add_drive(writer):
    """A made-up drive without odometry, which an expert has corrected."""
    seen = [observations(10 * writer.count + step) for step in range(4)]
    writer.add(
        goal="bed",
        actions=["MOVE_FORWARD", "TURN_LEFT", "MOVE_FORWARD", "STOP"],
        labels=["MOVE_FORWARD", "TURN_RIGHT", "MOVE_FORWARD", "STOP"],
        rgb=np.stack([each["rgb"] for each in seen]),
        depth=np.stack([0.5 + 4 * each["depth"] for each in seen]),
    )


def write_drives(out):
    """The dataset is left with two drives."""
    with onav.DemonstrationWriter(out, like="recipes/robot.yaml") as writer:
        found = writer.count
        while writer.count < 2:
            add_drive(writer)
    return {"found": found} | read_dataset(out)


def dagger(**options):
    where = ("datasets/small", "houses/train", SCENES, "runs/dagger")
    return onav.run_dagger("recipes/dagger.yaml", *where, devices=1, **options)


def finish_dagger():
    stages = dagger(dry_run=True)["stages_left"]
    tallies = dagger(runtime=HERE)["rounds"]
    return {
        "stages": stages,
        "tallies": tallies,
        "labels": [read_labels(folder) for folder in sorted(Path("runs/dagger/rounds").glob("0*"))],
        "losses": losses_of("runs/dagger"),
        "acting": act("runs/dagger", ["bed"]),
    }


def score_snapshots(run):
    options = SAMPLED | {"best_by": "spl", "runtime": HERE}
    lines = onav.evaluate_snapshots(run, "houses/train", SCENES, run / "scores", **options)
    for line in lines:
        if line["step"] > 2:  # Weights that were trained here differ in their last bits.
            del line["policy"]
    best = json.loads((run / "scores" / "best" / "config.json").read_text())
    return {"lines": lines, "chosen": best["training"]["chosen"]}


def use_snapshots(run):
    """`run` is a copy of runs/trail, whose steps 1 and 2 are scored. It goes on to step 3."""
    stored = score_snapshots(run)
    best = evaluate(run / "scores" / "best", "houses/train", "scored/best", **SAMPLED)
    summary = json.loads(Path("scored/best/summary.json").read_text())
    train("trail", run, steps=3)
    return {
        "stored": stored,
        "best": best["episodes"],
        "chosen_on_episodes": summary["chosen_on_episodes"],
        "continued": score_snapshots(run),
    }


def export():
    onav.export("runs/trail", "exported", goal_table="houses/train", sample=True)


def act_exported(runner):
    """`runner` is the path of an onav_agent.py."""
    agent = runpy.run_path(str(runner))["Agent"]("exported", threads=1)
    return play(agent, "bed", lambda agent: agent.logits)


def report():
    """Writes each kind of report, and returns the rows of the CSV file."""
    for suffix in ("html", "md", "tex", "csv"):
        evaluations = ["finished/eval-trail", "finished/eval-own-agent"]
        onav.report(evaluations, f"reports/report.{suffix}", baseline="eval-own-agent")

    def parsed(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    rows = csv.DictReader(Path("reports/report.csv").read_text().splitlines())
    return [{column: parsed(cell) for column, cell in row.items()} for row in rows]
