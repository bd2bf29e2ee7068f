"""Training and acting on one GPU, by each path: python -m benchmarks.gpu_speed [--only RECIPE...]

Each row is a real run in a new process, at the published size and with the recipe's dropout. The
`mp3d-` recipes train on the data of benchmarks.training, and the `hm3d-` ones on a photograph.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image

import onav
from benchmarks.frames import write_photographs
from benchmarks.synthetic import log_normal_lengths, random_samples, write_dataset
from onav.acting.cuda_graph import ReplayedPolicyStep
from onav.acting.proposals import PolicyStep, blank_step
from onav.data.collator import collate
from onav.policies.building import new_policy, pipeline_of
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe
from onav.training.step_costs import Phase

_WAYS = {
    "mp3d-gru": [{}],
    "mp3d-transformer": [{}, {"packed_attention": True}],
    "mp3d-rim": [{}, {"cuda_graphs": False}],
    "hm3d-pirlnav": [{}],
}
_WIDTH = 2048
_WARM_UP_STEPS = 2
_LANES = 8
_ACTING_STEPS = 200
_LAUNCHES = ("cudaLaunchKernel", "cuLaunchKernel", "cudaGraphLaunch", "cudaMem")


def write_data(recipe_name: str, folder: Path) -> tuple[Path, int, dict]:
    """Return a recipe's data, the steps to time, and the settings that it needs here."""
    recipe = load_recipe(recipe_name)
    folder.mkdir()
    if not recipe.encoders_inside:
        lengths = log_normal_lengths(recipe.batch_size, recipe.window)
        return write_dataset(folder / "data", random_samples(lengths, _WIDTH)), 10, {}
    Image.fromarray(skimage.data.astronaut()).save(folder / "photograph.png")
    lengths = log_normal_lengths(recipe.batch_size // 4, recipe.window)
    side = recipe.frames["rgb"].width
    data = write_photographs(folder / "frames", [folder / "photograph.png"], lengths, side)
    # Random weights take as long as the pretrained ones, and need no network.
    torch.save(timm.create_model("resnet50").state_dict(), folder / "resnet.pth")
    settings = {
        "encoders.rgb.weights": str(folder / "resnet.pth"),
        "policy.inputs": [recipe.policy["inputs"][0], "goal", "previous_action"],
        "validation.scenes": 0,
    }
    return data, 4, settings


def time_training(recipe: str, data: Path, run: Path, steps: int, settings: dict) -> str:
    """Time some steps, and then trace one more, since tracing slows what follows."""
    settings = {"schedule.steps": 9999} | settings
    last = _WARM_UP_STEPS + steps
    onav.train(recipe, data, run, steps=last, overrides=settings, devices=1)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    lines = lines[_WARM_UP_STEPS:]
    rates = [line["steps_per_second"] for line in lines]
    seconds = sum(line["seconds"] for line in lines)
    waiting, preparing, optimizer = (
        sum(line[phase.key] for line in lines) / seconds
        for phase in (Phase.WAITING, Phase.PREPARING, Phase.OPTIMIZER)
    )

    tracing = settings | {"profile_steps": 1}
    onav.train(recipe, data, run, steps=last + 2, overrides=tracing, devices=1)
    trace = json.loads(gzip.decompress((run / "traces" / "rank-0.json.gz").read_bytes()))
    events = trace["traceEvents"]
    launches = sum(event.get("name", "").startswith(_LAUNCHES) for event in events)
    kernels = sum(event.get("cat") == "kernel" for event in events)
    return (
        f"{statistics.median(rates):,.0f} steps/s ({min(rates):,.0f} to {max(rates):,.0f}), "
        f"{waiting:.0%} loading, {preparing:.0%} preparing, {optimizer:.1%} optimizer, "
        f"{lines[-1].get('peak_gpu_memory_gib', 0):.1f} GiB, "
        f"{launches:,} launches of {kernels:,} kernels"
    )


@torch.inference_mode()
def time_acting(run: Path) -> str:
    card = load_policy(run).card
    policy = new_policy(card).cuda().eval()
    rows = [blank_step(pipeline_of(card, policy), policy)] * _LANES
    times = []
    for kind in (PolicyStep, ReplayedPolicyStep):
        advance = kind(policy, _LANES, {})
        seconds = []
        for _ in range(_ACTING_STEPS):
            started = time.perf_counter()
            advance(collate(rows, [""] * _LANES).to(advance.device).steps).cpu()
            seconds.append(time.perf_counter() - started)
        times.append(1000 * statistics.median(seconds))
    return "{} lanes take {:.2f} ms a step, and {:.2f} with cuda_graphs".format(_LANES, *times)


def print_speeds(recipe: str, scratch: Path) -> None:
    data, steps, needed = write_data(recipe, scratch / recipe)
    for number, way in enumerate(_WAYS[recipe]):
        run = scratch / f"{recipe}-{number}"
        row = json.dumps([recipe, str(data), str(run), steps, needed | way])
        print(f"{recipe}, {way or 'by default'}:", flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.gpu_speed", "--row", row], check=True)
    if torch.cuda.is_available():
        print(f"{recipe}, acting:\n  {time_acting(run)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_WAYS), default=list(_WAYS))
    parser.add_argument("--row", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.row:
        name, data, run, *rest = given.row
        print(f"  {time_training(name, Path(data), Path(run), *rest)}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            for name in given.only:
                print_speeds(name, Path(folder))
