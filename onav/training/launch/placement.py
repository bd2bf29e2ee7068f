"""Which rank this process is, according to whoever started it."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from onav.support.errors import OnavError


@dataclass(frozen=True)
class Placement:
    """A process's rank in the job and on its node, and the address at which the ranks meet."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    address: str = "127.0.0.1"
    port: int = 0


def given_placement(
    devices: int | None, nodes: int | None, variables: Mapping[str, str] = os.environ
) -> Placement | None:
    """Return the placement that torchrun or srun made, or None if ranks are ours to start.

    A request that contradicts it is refused here, since it would otherwise wait for ever.
    """
    if "RANK" in variables and "LOCAL_WORLD_SIZE" in variables:
        launcher = "torchrun"
        node_count = int(variables.get("GROUP_WORLD_SIZE", 1))
        placement = _from_torchrun(variables)
    elif int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_interactive(variables):
        launcher = "srun"
        node_count = int(variables["SLURM_STEP_NUM_NODES"])
        placement = _from_srun(variables)
    else:
        _require_one_node(nodes, variables)
        return None
    if (nodes and nodes != node_count) or (devices and devices * node_count != placement.ranks):
        counts = {"--nodes": nodes, "--devices": devices}
        asked = " ".join(f"{option} {count}" for option, count in counts.items() if count)
        raise OnavError(
            f"{launcher} started {placement.ranks} processes on {node_count} node(s), which "
            f"contradicts {asked}. Leave those options out: the counts come from {launcher}."
        )
    return placement


def _from_torchrun(variables: Mapping[str, str]) -> Placement:
    return Placement(
        rank=int(variables["RANK"]),
        ranks=int(variables["WORLD_SIZE"]),
        local_rank=int(variables["LOCAL_RANK"]),
        local_ranks=int(variables["LOCAL_WORLD_SIZE"]),
        address=variables["MASTER_ADDR"],
        port=int(variables["MASTER_PORT"]),
    )


def _from_srun(variables: Mapping[str, str]) -> Placement:
    tasks = _tasks_on_each_node(variables["SLURM_STEP_TASKS_PER_NODE"])
    return Placement(
        rank=int(variables["SLURM_PROCID"]),
        ranks=int(variables["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(variables["SLURM_LOCALID"]),
        local_ranks=tasks[int(variables["SLURM_NODEID"])],
        address=variables.get("MASTER_ADDR") or _first_address(variables["SLURM_STEP_NODELIST"]),
        port=int(variables.get("MASTER_PORT") or _port_of_step(variables)),
    )


def _require_one_node(nodes: int | None, variables: Mapping[str, str]) -> None:
    allocated = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_JOB_NUM_NODES", "1")
    nodes = nodes or int(allocated)
    if nodes > 1:
        raise OnavError(
            f"Training on {nodes} nodes needs a process on each. Start it with srun, as "
            "slurm/train_multi_node.sbatch does, or with torchrun; or pass --nodes 1."
        )


def _is_interactive(variables: Mapping[str, str]) -> bool:
    """Return True in the shell of `srun --pty`, whose other tasks do not run this command."""
    return "SLURM_PTY_PORT" in variables and any(map(os.isatty, (0, 1, 2)))


def _tasks_on_each_node(written: str) -> list[int]:
    """Read Slurm's `2(x3),1` as [2, 2, 2, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", written)
    return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]


def _port_of_step(variables: Mapping[str, str]) -> int:
    """Return a port that differs between jobs on one node, and between the tries of one job."""
    job = int(variables.get("SLURM_JOB_ID", 0))
    step = int(variables.get("SLURM_STEP_ID", 0))
    restarts = int(variables.get("SLURM_RESTART_COUNT", 0))
    return 15_000 + (job * 17 + step + restarts) % 15_000


def _first_address(node_list: str) -> str:
    """Return the address of the first node in a list such as `gpu[03-05,09],cpu1`."""
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
    try:
        shown = subprocess.check_output(["scontrol", "show", "node", first], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return first  # Containers often lack scontrol, and a node's name is mostly its host's.
    address = re.search(r"NodeAddr=(\S+)", shown)
    return address[1] if address else first
