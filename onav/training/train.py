"""`onav train`."""

import os
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

from onav.formats.hub import local_policy
from onav.jobs.outputs import Output
from onav.spec.effects import refuse_options_but
from onav.spec.recipe import Recipe, read_recipe
from onav.spec.rounds import ROUND_SECTIONS
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.files import local_path
from onav.support.hardware import visible_gpus
from onav.support.imports import importing_libraries
from onav.support.process_state import public_function
from onav.support.signals import noting_signals
from onav.support.storage import places_of
from onav.support.trust import honours_trust_code
from onav.training.launch.launcher import launch
from onav.training.launch.placement import Placement, given_placement
from onav.training.request import DEFAULT_TIMEOUT, Request, Strategy

_WHY_NOT_DATA_PARALLEL = (
    "onav never uses DataParallel. It splits a batch's tensors between devices and not its lists, "
    "so observations and actions stop lining up. Use --devices N, which runs DDP."
)


@public_function
@honours_trust_code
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
    init_parts: bool = False,
    resume: str | Path | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    callbacks: Sequence[Any] = (),
    loggers: Sequence[Any] = (),
    allow_edits: bool = False,
    trust_code: bool = False,
) -> Path:
    """Train a recipe's policy, or continue a run.

    Returns the policy's folder. On SIGTERM, SIGUSR1 or SIGINT it saves, and then raises
    SystemExit(128 + the signal's number).

    Args:
        config: The recipe: a shipped name, such as `tiny-transformer` or `mp3d-rim`, or a file.
        data: One or more packed datasets, or their URLs.
        out: The run's folder. The same call continues in it.
        overrides: Settings of the recipe, such as {"policy.dropout": 0}.
        steps: The step to stop at. By default it is the end of the schedule.
        devices: The number of ranks on each node. By default the GPUs in sight, or 1.
        nodes: The number of nodes. It is checked against what srun or torchrun started.
        strategy: With `ddp` each rank holds the whole model. With `fsdp` it holds a slice of the
            weights, the gradients and the optimizer. A run may change between the two.
        init: A policy whose weights to start from.
        init_parts: Take only the parts of `init` that fit, so it may be another kind of policy.
        resume: A checkpoint to continue from.
        timeout: Seconds after which a rank that makes no progress is named, and the job ends.
        callbacks: Lightning callbacks, beside the recipe's. With several ranks each gets a copy.
        loggers: Lightning loggers, beside the recipe's.
        allow_edits: Go on although your classes have changed since the last checkpoint, or a loss
            of yours since its targets were packed.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    request = request_for(locals())  # These are the arguments, by name.
    run_ranks(request, devices, nodes)
    return request.out / "policy"


def request_for(options: Mapping[str, Any]) -> Request:
    """Check all the arguments of `train`, and return them as every rank gets them."""
    strategy = strategy_named(options["strategy"])
    require_counts(steps=options["steps"], devices=options["devices"], nodes=options["nodes"])
    limits.WORKERS.check(options["devices"] or 1, "--devices")
    if not options["timeout"] > 0:
        raise OnavError(f"--timeout must be positive, not {options['timeout']}.")
    if options["init_parts"] and options["init"] is None:
        raise OnavError("--init_parts needs --init, which names the policy to take them from.")
    recipe, written = read_recipe(options["config"], options["overrides"])
    datasets = places_of(options["data"])
    refuse_options_but(written, Recipe.__struct_fields__, "train", without=ROUND_SECTIONS)
    # A run's own config.yaml and checkpoints may be given to it, so those are not listed.
    init = None if options["init"] is None else local_policy(options["init"])
    read = [*(each for each in datasets if isinstance(each, Path)), init, recipe.goal_vectors]
    resume = None if options["resume"] is None else local_path(options["resume"])
    return Request(
        recipe,
        datasets,
        Output(options["out"], "train", read).folder,
        options["steps"],
        init,
        resume,
        options["timeout"],
        tuple(options["callbacks"]),
        tuple(options["loggers"]),
        written=written,
        takes_parts=options["init_parts"],
        allows_edits=options["allow_edits"],
        strategy=strategy,
    )


def strategy_named(strategy: str) -> Strategy:
    if strategy.lower().replace("_", "").replace("-", "") in ("dp", "dataparallel"):
        raise OnavError(_WHY_NOT_DATA_PARALLEL)
    if strategy not in get_args(Strategy):
        raise OnavError(f"The strategy is ddp or fsdp, not {strategy}.")
    return cast(Strategy, strategy)


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise OnavError(f"--{name} must be at least 1, not {count}.")


def run_ranks(request: Request, devices: int | None, nodes: int | None) -> None:
    """Train as a rank if this process is one, and otherwise start the ranks."""
    with noting_signals():
        placement = given_placement(devices, nodes)
        gpus = visible_gpus()
        ranks = devices or gpus or 1
        if placement or ranks == 1:
            _run_rank(request, placement or Placement())
        elif 0 < gpus < ranks:
            raise OnavError(f"--devices {ranks} asks for more than the {gpus} GPU(s) in sight.")
        else:
            _require_portable([*request.callbacks, *request.loggers])
            launch(partial(_run_rank, request), ranks, request.timeout)


def _require_portable(instances: Sequence[Any]) -> None:
    """Refuse what cannot be pickled. Each rank is a new process, and gets a copy."""
    for each in instances:
        name = type(each).__name__
        if type(each).__module__ == "__main__":
            raise OnavError(
                f"Other ranks cannot import {name} from your script. Put it in a module."
            )
        try:
            pickle.dumps(each)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise OnavError(
                f"{name} cannot be sent to the other ranks ({error}). Name it by its class_path."
            ) from None


def _run_rank(request: Request, placement: Placement) -> None:
    # Hides DDP's advice, from C++, to turn off an option that onav needs.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with importing_libraries():
        from onav.training.rank import run_rank

    run_rank(request, placement)
