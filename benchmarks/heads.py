"""Single actions, chunks and waypoints in the small houses: python -m benchmarks.heads OUT

Run it again to continue. Every head has the model of `houses-gru`, the same demonstrations, the
same updates and three seeds. Each run has one core.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onav
from benchmarks.houses import make_benchmark
from benchmarks.measure import hardware, on_one_core, training_done
from onav.support.hardware import usable_cores

SEEDS = (0, 1, 2)
EPOCHS = 4
HEADS = {
    "single": "linear",
    "chunk": {"class_path": "onav.policies.ChunkHead"},
    "regression": {"class_path": "onav.policies.WaypointHead"},
    "mean": {"class_path": "onav.policies.WaypointHead", "branches": False},
    "flow": {"class_path": "onav.policies.FlowHead"},
}
_SAMPLED = ["--sample", "--temperature=0.7"]
ROWS = {
    "single": {"single": _SAMPLED, "single-greedy": []},
    "chunk": {
        f"chunk-{count}": [*_SAMPLED, f"--agent_options={{execute: {count}}}"]
        for count in (1, 2, 4)
    },
    "regression": {"regression": []},
    "mean": {"regression-without-branches": []},
    "flow": {"flow": [], "flow-velocities": ["--protocol=hm3d-small-velocity"]},
}
"""The evaluations of each head, with their options."""


def make_data(out: Path) -> Path:
    make_benchmark(out / "houses", ["small"])
    houses = out / "houses" / "small"
    data = out / "demos" / "rendered"
    if not (data / "manifest.json").exists():
        where = (houses / "train", houses / "scenes", out / "demos")
        onav.record(*where, config="houses-gru", runtime=onav.Runtime(sim="builtin"))
    return data


def train_and_score(out: Path, data: Path, head: str, seed: int) -> None:
    run = out / "runs" / f"{head}-s{seed}"
    on_one_core(
        *("train", "--config=houses-gru", "--data", data, "--out", run, "--seed", seed),
        *("--policy.action_head", json.dumps(HEADS[head]), "--schedule.epochs", EPOCHS),
        "--loader_workers=0",
    )
    houses = out / "houses" / "small"
    for row, options in ROWS[head].items():
        on_one_core(
            *("eval", "--policy", run, "--out", out / "test" / f"{row}-s{seed}", *options),
            *("--episodes", houses / "test", "--scenes", houses / "scenes"),
            *("--sim=builtin", "--workers=0", "--lanes=10"),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(HEADS), default=list(HEADS))
    parser.add_argument("--cores", type=int, default=usable_cores())
    given = parser.parse_args()
    data = make_data(given.out)
    with ThreadPoolExecutor(given.cores) as cores:
        jobs = [(head, seed) for head in given.only for seed in SEEDS]
        list(cores.map(lambda job: train_and_score(given.out, data, *job), jobs))
    print(hardware())
    for run in sorted(given.out.glob("runs/*")):
        print(f"{run.name}: {training_done(run)}")
    print(onav.report(sorted(given.out.glob("test/*")), given.out / "report.md"))
