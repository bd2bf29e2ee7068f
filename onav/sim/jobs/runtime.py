"""How a job is run. Only the simulator affects its results, and devices their rounding."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onav.sim.habitat import HabitatSimulator
from onav.sim.simulator import Simulator
from onav.spec.protocol import Protocol
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.hardware import usable_cores, visible_gpus
from onav.support.progress import START_ALLOWANCE

USUAL_LANES = 8
"""Each worker has this many environments, where a trained policy acts."""
_USUAL_WORKERS = 8
_WORKERS_PER_GPU = 2


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Where `record`, `pack`, `encode` and `evaluate` do their work.

    Args:
        sim: The simulator.
        habitat_python: The interpreter that has habitat-sim. By default it is ONAV_HABITAT_PYTHON,
            or else this one.
        workers: The number of processes, each with any simulator. 0 works in this one, and then
            notices only Habitat's hangs.
        part: Do only the I-th of N shares of the work, counting from 0.
        timeout: The seconds without a step after which a worker is restarted.
        render_devices: The devices on which Habitat draws, such as `cuda:0` or `cpu`. Workers take
            them in turn. By default they take every GPU.
        model_devices: The devices on which encoders and policies compute, which are taken likewise.
        cuda_graphs: Replay a policy's acting step as a CUDA graph. If the graph fails, or differs
            in the first steps, acting goes on without it and warns.
    """

    sim: Literal["habitat", "builtin"] = "habitat"
    habitat_python: str | None = None
    workers: int | None = None
    part: tuple[int, int] = (0, 1)
    timeout: float = 600.0
    render_devices: Sequence[str] = ()
    model_devices: Sequence[str] = ()
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        index, count = self.part
        if self.sim not in ("habitat", "builtin"):
            raise OnavError(f"The simulator must be habitat or builtin, not {self.sim!r}.")
        if not 0 <= index < count:
            raise OnavError(f"There is no part {index}/{count}: parts count from 0.")
        limits.WORKERS.check(count, "The number of parts")
        if (self.workers or 0) < 0 or not self.timeout > 0:
            raise OnavError("--workers cannot be negative, and --timeout must be positive.")
        limits.WORKERS.check(self.workers or 0, "--workers")
        for option in ("habitat_python", "render_devices"):
            if self.sim == "builtin" and getattr(self, option):
                raise OnavError(f"--{option} has no effect with --sim builtin. Drop one.")
        for device in (*self.render_devices, *self.model_devices):
            if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
                raise OnavError(f"A device is written as cpu or cuda:N, not {device!r}.")
            _gpu_number(device)  # This refuses one that is not there.


class Devices(NamedTuple):
    """One worker's GPUs. None is the CPU."""

    render: int | None
    model: int | None
    cuda_graphs: bool


def worker_count(runtime: Runtime) -> int:
    """Count the workers. Habitat holds a scene on its GPU for each, so a GPU takes only a few."""
    if runtime.workers is not None:
        return runtime.workers
    if runtime.sim == "habitat":
        rendering = set(_gpus_among(runtime.render_devices)) - {None}
        if rendering:
            return min(usable_cores(), _WORKERS_PER_GPU * len(rendering))
    computing = set(_gpus_among(runtime.model_devices)) - {None}
    return min(usable_cores(), max(_USUAL_WORKERS, _WORKERS_PER_GPU * len(computing)))


def _gpus_among(devices: Sequence[str]) -> list[int | None]:
    """Return the numbers of these devices, or else of all GPUs. None is the CPU."""
    named = [_gpu_number(device) for device in devices]
    return named or [*range(visible_gpus())] or [None]


def gpu_of(worker: int, devices: Sequence[str] = ()) -> int | None:
    """Return a worker's turn among `devices`, or else among all GPUs. None is the CPU."""
    gpus = _gpus_among(devices)
    return gpus[worker % len(gpus)]


def _gpu_number(device: str) -> int | None:
    if device == "cpu":
        return None
    number = int(device.partition(":")[2] or 0)
    if number >= visible_gpus():
        raise OnavError(f"There is no cuda:{number}: {visible_gpus()} GPU(s) are visible.")
    return number


def rendering_gpu(runtime: Runtime, worker: int = 0) -> int | None:
    if runtime.sim == "builtin":
        return None
    return gpu_of(worker, runtime.render_devices)


def devices_of(runtime: Runtime, worker: int) -> Devices:
    render = rendering_gpu(runtime, worker)
    model = gpu_of(worker, runtime.model_devices)
    return Devices(render, model, runtime.cuda_graphs)


def open_simulator(
    runtime: Runtime, protocol: Protocol, sensors: Collection[str], gpu: int | None
) -> Simulator:
    if runtime.sim == "habitat":
        return HabitatSimulator(
            protocol,
            sensors,
            runtime.habitat_python,
            -1 if gpu is None else gpu,
            runtime.timeout + START_ALLOWANCE,
        )
    from onav.sim.builtin.simulator import BuiltinSimulator

    return BuiltinSimulator(protocol)
