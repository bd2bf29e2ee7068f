"""How a job is run. Of these settings only the simulator can affect its results."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from onav.sim.habitat import HabitatSimulator
from onav.sim.simulator import Simulator
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError
from onav.support.hardware import usable_cores, visible_gpus
from onav.support.progress import START_ALLOWANCE

_MOST_DEFAULT_WORKERS = 8
_WORKERS_PER_GPU = 2


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Where `record`, `pack`, `encode` and `evaluate` do their work.

    Args:
        sim: The simulator.
        habitat_python: The interpreter that has habitat-sim. By default ONAV_HABITAT_PYTHON, or
            else this one.
        workers: Processes, each with any simulator. 0 works in this one, and then notices only
            Habitat's hangs.
        part: Do only the I-th of N shares of the work, counting from 0.
        timeout: Seconds without a step after which a worker is restarted.
    """

    sim: Literal["habitat", "builtin"] = "habitat"
    habitat_python: str | None = None
    workers: int | None = None
    part: tuple[int, int] = (0, 1)
    timeout: float = 600.0

    def __post_init__(self) -> None:
        index, count = self.part
        if self.sim not in ("habitat", "builtin"):
            raise OnavError(f"The simulator must be habitat or builtin, not {self.sim!r}.")
        if not 0 <= index < count:
            raise OnavError(f"There is no part {index}/{count}: parts count from 0.")
        if (self.workers or 0) < 0 or not self.timeout > 0:
            raise OnavError("--workers cannot be negative, and --timeout must be positive.")


def worker_count(runtime: Runtime) -> int:
    if runtime.workers is not None:
        return runtime.workers
    return min(usable_cores(), _WORKERS_PER_GPU * visible_gpus() or _MOST_DEFAULT_WORKERS)


def gpu_of(worker: int) -> int | None:
    return worker % visible_gpus() if visible_gpus() else None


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
