"""One rank of a training run, from its request to its last checkpoint."""

import logging
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from onav.encoders.devices import tf32
from onav.formats.checkpoint_shards import require_recent_torch
from onav.formats.run import LIVE_LOCK, checkpoints_of
from onav.policies.kernels.switch import plain_kernels
from onav.support import signals
from onav.support.errors import OnavError, is_out_of_memory, log
from onav.support.files import locked
from onav.support.hardware import keeping_freed_memory, usable_cores
from onav.training import checkpoints, lightning_internals
from onav.training.callbacks import Metrics, Preemption, StopOnSignal
from onav.training.checking import warn_of_batch_norm
from onav.training.data_module import ImitationData
from onav.training.extensions import (
    RestoreStates,
    require_fit_for_sharding,
    users_callbacks,
    users_loggers,
)
from onav.training.gpu_paths import FasterPaths, attention_without_plans
from onav.training.launch.placement import Placement
from onav.training.launch.trainer import (
    device_for,
    is_sharded,
    make_trainer,
    without_lightnings_advice,
)
from onav.training.launch.watchdog import Activity, mark, watching
from onav.training.module import ImitationModule
from onav.training.optimizer import resolve_precision
from onav.training.request import Request
from onav.training.run_folder import RunFolder
from onav.training.saving import Saving, ShardedSaving
from onav.training.scorer import Scorer
from onav.training.setup import Setup
from onav.training.setups import setup_for
from onav.training.tracing import Tracing


def run_rank(request: Request, placement: Placement) -> None:
    """Train as one rank. After a signal it saves, and raises `Interrupted`."""
    with watching(request.out, placement, request.timeout):
        if placement.rank != 0:
            log.setLevel(logging.ERROR)
        _share_cores(placement)
        _warn_of_few_cores(request.recipe.loader_workers)
        setup = setup_for(request)
        warn_of_batch_norm(setup.objective)
        with ExitStack() as stack:
            ending = _start_and_train(setup, placement, stack)
        if ending:
            _end(ending, setup, placement)


class _Ending(NamedTuple):
    """The step that training has reached, and any signal that stopped it."""

    step: int
    signal: int | None


def _share_cores(placement: Placement) -> None:
    """Give each of a node's ranks its part of the cores, unless the user has chosen."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    threads = usable_cores()
    if placement.local_ranks == 1:
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        return
    if "SLURM_CPUS_PER_TASK" not in os.environ:
        threads = max(1, threads // placement.local_ranks)
    # Without the variable, Lightning would set the threads again, as if for one rank.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def _warn_of_few_cores(loader_workers: int) -> None:
    """Warn a Slurm job whose loader's threads would take turns with the one that trains."""
    cores = os.environ.get("SLURM_CPUS_PER_TASK")
    if cores and loader_workers > int(cores):
        log.warning(
            f"loader_workers is {loader_workers}, and Slurm gave each rank {cores} core(s). Give "
            f"sbatch --cpus-per-task={loader_workers + 2}."
        )


def _start_and_train(setup: Setup, placement: Placement, stack: ExitStack) -> _Ending | None:
    """Return None if the run has nothing left to train."""
    request = setup.request
    recipe = request.recipe
    leads = placement.rank == 0
    device = device_for(placement)
    precision = resolve_precision(recipe.precision, device)
    stack.enter_context(without_lightnings_advice())
    users = users_callbacks(request, bool(setup.validation))
    loggers = users_loggers(request)
    if is_sharded(request, placement):
        require_recent_torch()
        require_fit_for_sharding(users)

    start = _load_weights(setup, leads, stack)
    first_step = start.step if start else 0
    stays_stopped = bool(start and start.stopped_early and request.resume is None)
    _announce(setup, first_step, stays_stopped, placement, device, precision)
    folder = RunFolder(setup, first_step, precision, stack) if leads else None
    if first_step >= setup.last_step or stays_stopped:
        if folder:  # A kill may have come before its export.
            folder.export_result(first_step, stays_stopped, setup.policy.state_dict())
        return None

    moments = start.optimizer if start else None
    loader = setup.loader(first_step, placement.rank, placement.ranks, device)
    module = ImitationModule(
        setup.objective, recipe, setup.schedule_steps, precision, loader.sample, moments
    )
    module.is_watched = bool(users or loggers)
    validation = setup.validation_loader(loader) if setup.validation else None
    data = stack.enter_context(closing(ImitationData(loader, validation, setup.last_step)))
    preemption = Preemption(setup, is_monitored=bool(users))
    faster_paths = FasterPaths(setup.policy, recipe, precision == "bf16", bool(users), stack)
    saving = ShardedSaving if is_sharded(request, placement) else Saving
    callbacks: list[Callback] = [faster_paths]
    callbacks += _with_own_callbacks(users, preemption, saving, setup, start, folder)
    if recipe.profile_steps:
        tracing = stack.enter_context(closing(Tracing(preemption, setup, placement.rank)))
        callbacks.insert(-1, tracing)  # The last one restarts the clock.
    del start, moments  # They are as large as the model and its optimizer.

    with (
        _explaining_errors(recipe.step_budget),
        tf32(recipe.tf32),
        plain_kernels(recipe.kernels == "plain"),
        keeping_freed_memory(),
        attention_without_plans(),
    ):
        mark(Activity.MEETING_THE_OTHER_RANKS if placement.ranks > 1 else Activity.STARTING)
        trainer = make_trainer(
            request, placement, device, setup.last_step, bool(validation), callbacks, loggers
        )
        lightning_internals.start_at(trainer, first_step, *loader.plan.locate(first_step))
        lightning_internals.validate_when(trainer, lambda: preemption.validates)
        trainer.fit(module, datamodule=data)
    return _Ending(trainer.global_step, preemption.signal)


def _load_weights(setup: Setup, leads: bool, stack: ExitStack) -> checkpoints.Checkpoint | None:
    """Lock the run, and load its checkpoint or else any pretrained weights."""
    run = setup.request.out
    if leads:
        busy = f"Another job is training in {run}. Stop it, or choose another --out."
        stack.enter_context(locked(run / ".lock", busy))
    start = checkpoints.find(setup.request, setup.card)
    if leads:  # This comes only now, so that a folder that is refused stays as it was.
        stack.enter_context(locked(run / LIVE_LOCK))
    if start:
        checkpoints.require_same_rounds(start, setup.card, run)
        start.load_model(setup.objective)
    else:
        setup.load_pretrained()
    return start


def _end(ending: _Ending, setup: Setup, placement: Placement) -> None:
    """Say why training ended early, if it did, and leave together with the other ranks."""
    if ending.signal:
        name = signal.Signals(ending.signal).name
        log.info(f"Saved step {ending.step} on {name}. The same command continues from it.")
        if placement.rank == 0 and ending.signal == signal.SIGUSR1:
            signals.requeue()
    elif ending.step < setup.last_step:
        log.info(f"A callback stopped the run at step {ending.step}.")
    if placement.ranks > 1:
        mark(Activity.WAITING_FOR_THE_OTHER_RANKS_TO_END, ending.step + 1)
        dist.barrier()  # srun ends every rank once one exits, so none may before rank 0 is done.
        dist.destroy_process_group()
    if ending.signal:
        raise signals.Interrupted(128 + ending.signal)


def _with_own_callbacks(
    users: list[Callback],
    preemption: Preemption,
    saving: type[Saving],
    setup: Setup,
    start: checkpoints.Checkpoint | None,
    folder: RunFolder | None,
) -> list[Callback]:
    """Return all the callbacks, in the order in which they must run."""
    callbacks = [*users, preemption]
    if start:
        callbacks.insert(0, RestoreStates(users, start.callbacks, start.from_callbacks))
    metrics = None
    if folder:
        metrics = Metrics(preemption, folder)
        callbacks.append(metrics)
    if folder or saving is ShardedSaving:
        best_loss = start.best_loss if start else None
        callbacks.append(saving(preemption, folder, setup, best_loss, users))
    if folder and setup.recipe.scoring:
        callbacks.append(Scorer(preemption, setup))
    return [*callbacks, StopOnSignal(preemption, metrics)]


def _announce(
    setup: Setup,
    first_step: int,
    stays_stopped: bool,
    placement: Placement,
    device: torch.device,
    precision: str,
) -> None:
    if stays_stopped and first_step < setup.last_step:
        _, newest = checkpoints_of(setup.request.out)[0]
        log.info(
            f"A callback stopped {setup.request.out} at step {first_step}. To train on all the "
            f"same, add --resume {newest}."
        )
        return
    if first_step > setup.last_step:
        log.warning(
            f"{setup.request.out} is already past step {setup.last_step}, so its policy is that of "
            f"step {first_step}. To stop earlier, choose another --out."
        )
        return
    if first_step == setup.last_step:
        log.info(f"{setup.request.out} has already reached step {first_step}.")
        return
    warmup = setup.recipe.schedule.warmup_steps
    if warmup > setup.schedule_steps:
        log.warning(
            f"The warm-up of {warmup} steps is longer than the schedule of {setup.schedule_steps}, "
            "so the learning rate never reaches its peak. Lower schedule.warmup_steps."
        )
    verb = "Resuming" if first_step else "Training"
    weights = list(setup.policy.parameters())
    size = f"{sum(weight.numel() for weight in weights):,} parameters"
    if not all(weight.requires_grad for weight in weights):
        size += f", of which {sum(each.numel() for each in weights if each.requires_grad):,} learn"
    sharing = " with a sharded model" if is_sharded(setup.request, placement) else ""
    log.info(
        f"{verb} {type(setup.policy).__name__} ({size}) on "
        f"{len(setup.training):,} demonstrations: steps {first_step + 1} to {setup.last_step}, "
        f"{placement.ranks} {device.type} rank(s){sharing}, {precision}."
    )


def _is_lightnings_refusal(error: BaseException) -> bool:
    """Return True if Lightning found its settings unworkable. Callbacks raise a RuntimeError."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_callback = frame.f_globals.get("__name__", "").startswith("lightning.pytorch.callbacks")
    return isinstance(error, MisconfigurationException) or (
        in_callback and type(error) is RuntimeError
    )


@contextmanager
def _explaining_errors(budget: int) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        lightning_internals.skip_closing_the_group()
        if is_out_of_memory(error):
            raise OnavError(
                f"Out of memory. Lower step_budget, which is {budget}: try --step_budget "
                f"{max(1, budget // 2)}. That does not change what is learned, and the run resumes."
            ) from None
        if _is_lightnings_refusal(error):
            raise OnavError(" ".join(str(error).split())) from None
        raise
