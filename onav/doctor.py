"""`onav doctor`: each check either describes what it found or says how to cure it."""

import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import torch
import torch.distributed as dist

from onav.encoders.devices import device_of, usable_gpus, working_gpu
from onav.ingest.template import packing_inputs
from onav.jobs.children import Child
from onav.jobs.process import Died, Stalled
from onav.policies.options import as_stored
from onav.scenes.generate import make_houses
from onav.sim.habitat import find_interpreter
from onav.sim.jobs.runtime import Runtime, open_simulator, rendering_gpu
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, load_protocol
from onav.spec.recipe import BackboneSettings, load_recipe
from onav.support.errors import OnavError, log, log_to_stderr
from onav.support.hardware import usable_cores
from onav.support.version import __version__
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.training.gradient_check import gradient_checks
from onav.training.launch.launcher import launch
from onav.training.launch.placement import Placement, given_placement
from onav.training.optimizer import has_bf16

_PATIENCE = timedelta(seconds=300)


class Finding(NamedTuple):
    """The outcome of one check. Its detail is what was found, or else the cure."""

    check: str
    passed: bool
    detail: str


def examine(
    sim: Literal["habitat", "builtin"] = "habitat",
    habitat_python: str | None = None,
    config: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    gradients: bool = False,
) -> Iterator[Finding]:
    """Check this machine.

    Args:
        sim: The simulator to try.
        habitat_python: The interpreter that has habitat-sim. By default it is ONAV_HABITAT_PYTHON.
        config: Also fetch this recipe's encoders and any base model, for nodes with no network.
        overrides: Changes to the settings of that recipe.
        gradients: Also train on the first GPU in each way, and check its gradients.
    """
    if overrides and not config:
        raise OnavError(f"--{next(iter(overrides))} is a recipe setting, so it needs --config.")
    checks: dict[str, Callable[[], str]] = {
        "versions": _versions,
        "GPUs": _gpus,
        "DDP": _all_reduce,
        "Slurm": _slurm,
    }
    runtime = Runtime(sim=sim, habitat_python=habitat_python)
    if runtime.sim == "habitat":
        checks["Habitat's interpreter"] = partial(find_interpreter, habitat_python)
    checks["test render"] = partial(_render_in_child, runtime)
    if config:
        checks["encoders"] = partial(_encoders, config, overrides)
    for name, check in checks.items():
        yield _finding(name, check)
    if gradients:
        yield from _gradients()


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except OnavError as error:
        return Finding(name, False, str(error))


def _gradients() -> Iterator[Finding]:
    try:
        device = device_of(0)
    except OnavError:
        yield Finding("gradients", False, "They need a GPU that works. See the check of the GPUs.")
        return
    if device.type == "cpu":
        log.warning("No GPU is in sight, so the gradients below prove nothing about one.")
    for name, check in gradient_checks(device):
        yield _finding(name, check)


def _versions() -> str:
    packages = ", ".join(f"{p} {version(p)}" for p in ("torch", "lightning", "numpy"))
    return f"Python {platform.python_version()}, onav {__version__}, {packages}"


def _gpus() -> str:
    if not usable_gpus():
        precision = "bf16" if has_bf16(torch.device("cpu")) else "float32 only"
        return f"none in sight, so work runs on {usable_cores()} CPU cores ({precision})"
    return ", ".join(torch.cuda.get_device_name(working_gpu(i)) for i in range(usable_gpus()))


def _sum_ranks(backend: str, placement: Placement) -> float:
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", placement.rank)
    address = f"tcp://{placement.address}:{placement.port}"
    dist.init_process_group(backend, address, _PATIENCE, placement.ranks, placement.rank)
    total = torch.tensor([placement.rank + 1.0], device=device)
    dist.all_reduce(total)
    result = total.item()
    dist.destroy_process_group()
    return result


def _all_reduce() -> str:
    gpus = usable_gpus()
    backend = "nccl" if gpus else "gloo"
    ranks = gpus or 2
    try:
        total = launch(partial(_sum_ranks, backend), ranks)
        if total != ranks * (ranks + 1) / 2:
            raise RuntimeError(f"the sum came out as {total}")
    except (OnavError, RuntimeError) as error:
        raise OnavError(
            f"An all-reduce over {backend} failed: {str(error).strip().splitlines()[-1]}. Set "
            f"{backend.upper()}_SOCKET_IFNAME to a working network interface; for NCCL, "
            "NCCL_DEBUG=INFO says more."
        ) from None
    return f"{ranks} ranks summed over {backend}"


def _slurm() -> str:
    job = os.environ.get("SLURM_JOB_ID")
    if job is None and shutil.which("sbatch"):
        return "sbatch is here, and this is not a job"
    if job is None:
        return "not installed"
    if shutil.which("scontrol") is None:
        raise OnavError(
            "scontrol is not on PATH, so training cannot requeue itself. Add it to PATH."
        )
    found = f"job {job} on {os.environ.get('SLURM_JOB_NUM_NODES', 1)} node(s)"
    if "SLURM_STEP_ID" in os.environ:
        placement = given_placement(None, None)
        if placement:
            found += f", rank {placement.rank} of {placement.ranks}, meeting at {placement.address}"
    return found


def _render_in_child(runtime: Runtime) -> str:
    """Render in another process, since a failed GL context can hang or end its own."""
    with closing(Child("The test render", {})) as child:
        try:
            return child.call(partial(_render, runtime), _PATIENCE.total_seconds())
        except Stalled:
            raise OnavError(
                "The simulator hangs. Check the GPU's driver with nvidia-smi."
            ) from None
        except Died:
            raise OnavError(
                "The simulator's process died. Reinstall onav's dependencies."
            ) from None


def _render(runtime: Runtime) -> str:
    log_to_stderr(logging.WARNING)
    protocol = load_protocol(SMALL_CAMERA_PROTOCOL)
    gpu = rendering_gpu(runtime)
    with (
        closing(open_simulator(runtime, protocol, ("rgb", "depth", "semantic"), gpu)) as simulator,
        tempfile.TemporaryDirectory() as folder,
    ):
        make_houses(folder, train=0, val=1, episodes_per_house=1)
        (listed,) = read_split(Path(folder, "val")).episodes
        simulator.load(*find_scenes([listed], Path(folder, "scenes")).values())
        frames = simulator.observe(EpisodeFile(listed.file).episode(0).start, ("rgb", "semantic"))
        card = simulator.card()
    if not all(frame.any() for frame in frames.values()):
        raise OnavError(
            "The frames are black. Check the driver's EGL files: docs/troubleshooting.md."
        )
    name = f"{card.name} {card.version}"
    if not card.tested:
        name += " (untested)"
    device = f"GPU {gpu}"
    if gpu is None:
        device = "the CPU"
    stepping = "is sound"
    if card.no_sliding_workaround:
        stepping = "is broken, as in 0.3.4; onav steps around that, and 0.3.3 is exact"
    return f"{name} renders on {device}; its no-sliding step {stepping}"


def _encoders(config: str, overrides: Mapping[str, Any] | None) -> str:
    recipe = load_recipe(config, overrides)
    # With no backbone inside the policy, packing fetches every encoder.
    ahead = msgspec.structs.replace(recipe, backbone=BackboneSettings())
    streams = packing_inputs(ahead, load_protocol(recipe.protocol))[1].streams
    policy = as_stored(recipe.policy, {})  # This fetches any base model.
    shapes = ", ".join(f"{sensor} {list(stream.shape)}" for sensor, stream in streams.items())
    if policy.get("digest"):
        shapes += f"; the base model {policy['model']}"
    return f"{shapes}; ready for packing and training with no network (set HF_HUB_OFFLINE=1 there)"
