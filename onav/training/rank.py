"""One rank of a training run, from its request to its last checkpoint."""

import logging
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from onav.encoders.devices import tf32
from onav.formats.run import LIVE_LOCK, checkpoints_of
from onav.policies.kernels.switch import plain_kernels
from onav.support import signals
from onav.support.errors import OnavError, is_out_of_memory, log
from onav.support.files import locked
from onav.support.hardware import keeping_freed_memory, usable_cores
from onav.training import checkpoints, lightning_internals
from onav.training.callbacks import Checkpoints, Metrics, Preemption, StopOnSignal
from onav.training.data_module import ImitationData
from onav.training.extensions import RestoreStates, users_callbacks, users_loggers
from onav.training.gpu_paths import gpu_paths
from onav.training.launch.placement import Placement
from onav.training.launch.trainer import device_for, make_trainer, without_lightnings_advice
from onav.training.launch.watchdog import Activity, mark, watching
from onav.training.module import ImitationModule
from onav.training.optimizer import resolve_precision
from onav.training.request import Request
from onav.training.run_folder import RunFolder
from onav.training.scorer import Scorer
from onav.training.setup import Setup


def run_rank(request: Request, placement: Placement) -> None:
    with watching(request.out, placement, request.timeout):
        _run_rank(request, placement)


def _run_rank(request: Request, placement: Placement) -> None:
    recipe, leads = request.recipe, placement.rank == 0
    if not leads:
        log.setLevel(logging.ERROR)
    if placement.local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        own = int(os.environ.get("SLURM_CPUS_PER_TASK", usable_cores() // placement.local_ranks))
        threads = max(1, min(own, usable_cores()))
        # Without the variable, Lightning would set the threads again, as if for one rank.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    setup, device = Setup(request), device_for(placement)
    precision = resolve_precision(recipe.precision, device)
    with ExitStack() as stack:
        stack.enter_context(without_lightnings_advice())
        callbacks, loggers = (
            users_callbacks(request, bool(setup.validation)),
            users_loggers(request),
        )
        if leads:
            busy = f"Another job is training in {request.out}. Stop it, or choose another --out."
            stack.enter_context(locked(request.out / ".lock", busy))
        start = checkpoints.find(request, setup.card)
        if leads:  # Only now, so that a folder that is refused stays as it was.
            stack.enter_context(locked(request.out / LIVE_LOCK))
        first_step = start.step if start else 0
        if start:
            checkpoints.require_same_rounds(start, setup.card, request.out)
            setup.objective.load_state_dict(start.model)
        else:
            setup.load_pretrained()
        stays_stopped = bool(start and start.stopped_early and request.resume is None)
        _announce(setup, first_step, stays_stopped, placement, device, precision)
        folder = RunFolder(setup, first_step, precision, stack) if leads else None
        if first_step >= setup.last_step or stays_stopped:
            if folder:  # A kill may have come before its export.
                folder.export_result(first_step, stays_stopped)
            return
        if recipe.compile:
            setup.objective.policy.compile_for_training()
        module = ImitationModule(
            setup.objective,
            recipe,
            setup.schedule_steps,
            precision,
            start.optimizer if start else None,
        )
        module.is_watched = bool(callbacks or loggers)
        loader = setup.loader(first_step, placement.rank, placement.ranks, device.type == "cuda")
        validation = setup.validation_loader(loader) if setup.validation else None
        data = stack.enter_context(closing(ImitationData(loader, validation, setup.last_step)))
        preemption = Preemption(setup, is_monitored=bool(callbacks))
        callbacks = _with_own_callbacks(callbacks, preemption, setup, start, folder)
        del start
        with (
            _explaining_errors(recipe.step_budget),
            tf32(recipe.tf32),
            plain_kernels(recipe.kernels == "plain"),
            keeping_freed_memory(),
            gpu_paths(setup.objective.policy, recipe, device, precision == "bf16"),
        ):
            mark(Activity.MEETING_THE_OTHER_RANKS if placement.ranks > 1 else Activity.STARTING)
            trainer = make_trainer(
                request, placement, device, setup.last_step, bool(validation), callbacks, loggers
            )
            lightning_internals.start_at(trainer, first_step, *loader.plan.locate(first_step))
            lightning_internals.validate_when(trainer, lambda: preemption.validates)
            trainer.fit(module, datamodule=data)

    step = trainer.global_step
    if preemption.signal:
        name = signal.Signals(preemption.signal).name
        log.info(f"Saved step {step} on {name}. The same command continues from it.")
        if leads and preemption.signal == signal.SIGUSR1:
            signals.requeue()
    elif step < setup.last_step:
        log.info(f"A callback stopped the run at step {step}.")
    if placement.ranks > 1:
        mark(Activity.WAITING_FOR_THE_OTHER_RANKS_TO_END, step + 1)
        dist.barrier()  # srun ends every rank once one exits, so none may before rank 0 is done.
        dist.destroy_process_group()
    if preemption.signal:
        raise signals.Interrupted(128 + preemption.signal)


def _with_own_callbacks(
    users: list[Callback],
    preemption: Preemption,
    setup: Setup,
    start: checkpoints.Checkpoint | None,
    folder: RunFolder | None,
) -> list[Callback]:
    """In the order in which they must run."""
    callbacks = [*users, preemption]
    if start:
        callbacks.insert(0, RestoreStates(users, start.callbacks, start.from_callbacks))
    metrics = None
    if folder:
        metrics, best_loss = Metrics(preemption, folder), start.best_loss if start else None
        callbacks += [metrics, Checkpoints(preemption, folder, setup, best_loss, users)]
        callbacks += [Scorer(preemption, setup)] if setup.recipe.scoring else []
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
    if (warmup := setup.recipe.schedule.warmup_steps) > setup.schedule_steps:
        log.warning(
            f"The warm-up of {warmup} steps is longer than the schedule of {setup.schedule_steps}, "
            "so the learning rate never reaches its peak. Lower schedule.warmup_steps."
        )
    policy = setup.objective.policy
    log.info(
        f"{'Resuming' if first_step else 'Training'} {type(policy).__name__} "
        f"({sum(p.numel() for p in policy.parameters()):,} parameters) on "
        f"{len(setup.training):,} demonstrations: steps {first_step + 1} to {setup.last_step}, "
        f"{placement.ranks} {device.type} rank(s), {precision}."
    )


def _is_lightnings_refusal(error: BaseException) -> bool:
    """Its callbacks raise a plain RuntimeError when their settings cannot work."""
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
