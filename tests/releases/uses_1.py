"""What users do with a release's folders. Its results are pinned, and compared ever after."""

import json

import numpy as np

import onav
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from tests.helpers import SCENES, json_lines, read_gz

SMALL = {"width": 8, "height": 8}
PACKING = {
    "encoders": {"rgb": SMALL, "depth": SMALL},
    "packing.blocked_steps": "drop",
    "auxiliary": {"map": 1, "categories": 1, "view": 1},
}
RUNS = {
    "rim": "frames",
    "gru": "frames",
    "lstm": "frames",
    "goal-vectors": "frames",
    "frozen-encoder": "features",
    "fine-tuned": "frames",
}
"""Each run's dataset. These functions work in a copy of the release's folder."""


def train(name, steps):
    init = "runs/gru/policy" if name == "fine-tuned" else None
    config, data = f"recipes/{name}.yaml", f"datasets/{RUNS[name]}"
    onav.train(config, data, f"runs/{name}", steps=steps, init=init, devices=1)


def use_run(name, run):
    """`run` is at step 2, and is left at step 4."""
    agent, random = onav.load_agent(run, sample=True), np.random.default_rng(0)
    agent.reset(goal="bed")
    actions = [
        agent.act(
            {
                "rgb": random.integers(256, size=(48, 64, 3), dtype=np.uint8),
                "depth": random.random((48, 64, 1), np.float32),
                "gps": np.array([step / 4, 0.0]),
                "compass": np.array([step / 10]),
            }
        )
        for step in range(12)
    ]
    stored = (run, run / "checkpoints" / "step-00000002.ckpt")
    found = {
        "actions": actions,
        "fingerprints": [load_policy(path).fingerprint for path in stored],
        "validation": [onav.validate(path, f"datasets/{RUNS[name]}")["loss"] for path in stored],
    }
    train(name, steps=4)
    return found | {"losses": [line["loss"] for line in json_lines(run / "metrics.jsonl")]}


def runtime_for(part):
    return onav.Runtime(sim="builtin", workers=0, part=part)


def record(out, part=(0, 1)):
    tally = onav.record("episodes", SCENES, out, protocol="short.yaml", runtime=runtime_for(part))
    files = sorted(out.glob("content/*"))
    replays = [e["reference_replay"] for file in files for e in read_gz(file)["episodes"]]
    return tally and {
        "tally": tally,
        "actions": [" ".join(step["action"] for step in replay) for replay in replays],
    }


def pack(out, part=(0, 1)):
    upgrade = {} if out.exists() else {"packing.failed": "keep"}  # The changelog's step.
    options = {"overrides": PACKING | upgrade, "protocol": "short.yaml"}
    options["runtime"] = runtime_for(part)
    account = onav.pack("episodes", SCENES, out, **options)
    if account is None:
        return None
    onav.verify(out)
    dataset, manifest = Dataset(out), json.loads((out / "manifest.json").read_text())
    return {
        "account": account,
        # The rest is checksums, which one pixel that another CPU rounds otherwise would change.
        "manifest": {key: manifest[key] for key in ("version", "inputs", "targets", "made_by")},
        "means": [
            {name: float(array.mean(dtype=float)) for name, array in dataset.read(entry).items()}
            for entry in dataset.entries
        ],
    }


def evaluate(out, part=(0, 1)):
    options = {"sample": True, "lanes": 2, "runtime": runtime_for(part)}
    summary = onav.evaluate("runs/gru", "episodes", SCENES, out, **options)
    return summary and {"summary": summary, "episodes": json_lines(out / "episodes.jsonl")}


JOBS = {"record": record, "pack": pack, "eval": evaluate}
