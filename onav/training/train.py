"""`onav train`."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onav.spec.recipe import FIXED_BY_PACKING, load_recipe
from onav.support.errors import OnavError
from onav.support.files import as_paths, local_path
from onav.support.hardware import visible_gpus
from onav.support.outputs import Output
from onav.support.signals import noting_signals
from onav.training.launch.launcher import launch
from onav.training.launch.placement import Placement, given_placement
from onav.training.request import DEFAULT_TIMEOUT, Request

_WHY_NOT_DATA_PARALLEL = (
    "onav never uses DataParallel. It splits a batch's tensors between devices and not its lists, "
    "so observations and actions stop lining up. Use --devices N, which runs DDP."
)


def train(
    config: str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    steps: int | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    strategy: str = "ddp",
    init: str | Path | None = None,
    resume: str | Path | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Path:
    """Train a recipe's policy, or continue the run in `out`. Returns the policy's folder.

    On SIGTERM, SIGUSR1 or SIGINT it saves, then raises SystemExit(128 + the signal's number).
    If a rank makes no progress for `timeout` seconds, it is named and the job ends.
    """
    if strategy.lower().replace("_", "").replace("-", "") in ("dp", "dataparallel"):
        raise OnavError(_WHY_NOT_DATA_PARALLEL)
    if strategy != "ddp":
        raise OnavError(f"The only strategy is ddp, not {strategy}.")
    for name, count in (("steps", steps), ("devices", devices), ("nodes", nodes)):
        if count is not None and count < 1:
            raise OnavError(f"--{name} must be at least 1, not {count}.")
    for name in (name for name in overrides or {} if name.partition(".")[0] in FIXED_BY_PACKING):
        raise OnavError(
            f"--{name} is an option of `onav pack`, and training takes it from the dataset. Pack "
            "again with it, or to leave an input out, set --policy.inputs."
        )
    if not timeout > 0:
        raise OnavError(f"--timeout must be positive, not {timeout}.")
    recipe, datasets = load_recipe(config, overrides), as_paths(data)
    # A run's own config.yaml and checkpoints may be given to it, so those are not listed.
    read = [*datasets, init, recipe.goal_vectors]
    init, resume = (None if path is None else local_path(path) for path in (init, resume))
    request = Request(
        recipe, datasets, Output(out, "train", read).folder, steps, init, resume, timeout
    )
    with noting_signals():
        placement = given_placement(devices, nodes)
        gpus = visible_gpus()
        ranks = devices or gpus or 1
        if placement or ranks == 1:
            _run_rank(request, placement or Placement())
        elif 0 < gpus < ranks:
            raise OnavError(f"--devices {ranks} asks for more than the {gpus} GPU(s) in sight.")
        else:
            launch(partial(_run_rank, request), ranks, timeout)
    return request.out / "policy"


def _run_rank(request: Request, placement: Placement) -> None:
    # Hides DDP's advice, from C++, to turn off an option that onav needs.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from onav.training.rank import run_rank

    run_rank(request, placement)
