"""One rank of a training run, from its request to its last checkpoint."""

import atexit
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _destroy_dist_connection

from onav.encoders.devices import tf32
from onav.support import signals
from onav.support.errors import OnavError, is_out_of_memory, log
from onav.support.files import locked
from onav.support.hardware import keeping_freed_memory, usable_cores
from onav.training import checkpoints
from onav.training.bookkeeping import Bookkeeping
from onav.training.launch.placement import Placement
from onav.training.launch.trainer import device_for, make_trainer
from onav.training.launch.watchdog import Activity, mark, watching
from onav.training.module import ImitationModule
from onav.training.optimizer import resolve_precision
from onav.training.records import Records
from onav.training.request import Request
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
        # Or Lightning would choose again, as if for one rank.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    setup, device = Setup(request), device_for(placement)
    precision = resolve_precision(recipe.precision, device)
    with ExitStack() as stack:
        if leads:
            busy = f"Another job is training in {request.out}. Stop it, or choose another --out."
            stack.enter_context(locked(request.out / ".lock", busy))
        start = checkpoints.find(request.out, request.resume, setup.card)
        first_step = start.step if start else 0
        if start:
            setup.objective.load_state_dict(start.model)
        _announce(setup, first_step, placement, device, precision)
        records = Records(setup, start, precision, stack) if leads else None
        if first_step >= setup.last_step:
            if records:  # A kill may have come between the last checkpoint and its export.
                records.export(first_step, "policy")
            return
        if recipe.compile:
            setup.objective.policy.compile_for_training()
        loader = setup.loader(first_step, placement.rank, placement.ranks, device.type == "cuda")
        bookkeeping = Bookkeeping(setup, loader, records, first_step)
        module = ImitationModule(setup, precision, start.optimizer if start else None)
        del start
        with (
            _explaining_out_of_memory(recipe.step_budget),
            tf32(recipe.tf32),
            keeping_freed_memory(),
            _leaving_peers_on_error(),
        ):
            mark(Activity.MEETING_THE_OTHER_RANKS if placement.ranks > 1 else Activity.STARTING)
            make_trainer(placement, device, bookkeeping, request.timeout).fit(module, loader)
    if bookkeeping.signal:
        name = signal.Signals(bookkeeping.signal).name
        log.info(f"Saved step {bookkeeping.step} on {name}. The same command continues from it.")
        if leads and bookkeeping.signal == signal.SIGUSR1:
            signals.requeue()
    if placement.ranks > 1:
        mark(Activity.WAITING_FOR_THE_OTHER_RANKS_TO_END, bookkeeping.step + 1)
        dist.barrier()  # srun ends every rank once one exits, so none may before rank 0 is done.
        dist.destroy_process_group()
    if bookkeeping.signal:
        raise signals.Interrupted(128 + bookkeeping.signal)


def _announce(
    setup: Setup, first_step: int, placement: Placement, device: torch.device, precision: str
) -> None:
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


@contextmanager
def _leaving_peers_on_error() -> Iterator[None]:
    """At exit Lightning closes NCCL's group, which would wait for peers that wait for this rank."""
    try:
        yield
    except BaseException:
        atexit.unregister(_destroy_dist_connection)
        raise


@contextmanager
def _explaining_out_of_memory(budget: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OnavError(
            f"Out of memory. Lower step_budget, which is {budget}: try --step_budget "
            f"{max(1, budget // 2)}. That does not change what is learned, and the run resumes."
        ) from None
