"""Which rank this process is, according to whoever started it."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from onav.support.errors import OnavError


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    address: str = "127.0.0.1"
    port: int = 0


def given_placement(
    devices: int | None, nodes: int | None, variables: Mapping[str, str] = os.environ
) -> Placement | None:
    """The placement that torchrun or srun made, or None if ranks are ours to start.

    A request that contradicts it is refused here, since it would otherwise wait for ever.
    """
    if "RANK" in variables and "LOCAL_WORLD_SIZE" in variables:
        launcher, node_count = "torchrun", int(variables.get("GROUP_WORLD_SIZE", 1))
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        rank, ranks, local_rank, local_ranks = (int(variables[name]) for name in names)
        meeting_point = (variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
    elif int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_interactive(variables):
        launcher, node_count = "srun", int(variables["SLURM_STEP_NUM_NODES"])
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
        rank, ranks, local_rank, node = (int(variables[name]) for name in names)
        local_ranks = _tasks_on_each_node(variables["SLURM_STEP_TASKS_PER_NODE"])[node]
        meeting_point = _slurm_meeting_point(variables)
    else:
        allocated = int(
            variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_JOB_NUM_NODES", "1")
        )
        if (nodes or allocated) > 1:
            raise OnavError(
                f"Training on {nodes or allocated} nodes needs a process on each. Start it with "
                "srun, as slurm/train_multi_node.sbatch does, or with torchrun; or pass --nodes 1."
            )
        return None
    if (nodes or node_count) != node_count or (devices and devices * node_count != ranks):
        asked = " ".join(f"--{k} {v}" for k, v in (("nodes", nodes), ("devices", devices)) if v)
        raise OnavError(
            f"{launcher} started {ranks} processes on {node_count} node(s), which contradicts "
            f"{asked}. Leave those options out: the counts come from {launcher}."
        )
    return Placement(rank, ranks, local_rank, local_ranks, *meeting_point)


def _is_interactive(variables: Mapping[str, str]) -> bool:
    """In the shell of `srun --pty`, the step's other tasks are not running this command."""
    return "SLURM_PTY_PORT" in variables and any(map(os.isatty, (0, 1, 2)))


def _tasks_on_each_node(written: str) -> list[int]:
    """Slurm writes [2, 2, 2, 1] as `2(x3),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", written)
    return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]


def _slurm_meeting_point(variables: Mapping[str, str]) -> tuple[str, int]:
    # Jobs that share a node, and the tries of one job, must not share a port.
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    job, step, restarts = (int(variables.get(name, 0)) for name in names)
    port = int(variables.get("MASTER_PORT", 15_000 + (job * 17 + step + restarts) % 15_000))
    if "MASTER_ADDR" in variables:
        return variables["MASTER_ADDR"], port
    nodes = variables["SLURM_STEP_NODELIST"]
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    try:
        shown = subprocess.check_output(["scontrol", "show", "node", first], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        # Containers often lack scontrol, and a node's name is mostly its host's.
        return first, port
    address = re.search(r"NodeAddr=(\S+)", shown)
    return (address[1] if address else first), port
