"""A Lightning Trainer for a rank that has already been placed."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

from onav.encoders.devices import usable_gpus, working_gpu
from onav.support.errors import OnavError, log
from onav.support.progress import START_ALLOWANCE
from onav.training.launch.placement import Placement
from onav.training.lightning_internals import leave_signals_alone
from onav.training.request import Request

_ADVICE = (
    *("srun", "broadcast_buffers", "LeafSpec", "GPU available but", "sync_dist=True"),
    *("ModelCheckpoint with manual optimization", "Checkpoint directory .* is not empty"),
    *("number of training batches", "in eval mode at the start"),
    # torch says the first when it captures a graph, and when Lightning builds DDP.
    *("AccumulateGrad node's stream", "TensorFloat32 tensor cores", "Profiler clears events"),
)
_ONE_BUCKET_MIB = 2047
_LONGEST_WAIT_SECONDS = 20 * 86_400  # In milliseconds it must fit 32 bits.


class _Placed(LightningEnvironment):
    """To Lightning each process looks like a node with one device, so it starts no others."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._placement.address

    @property
    def main_port(self) -> int:
        return self._placement.port

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._placement.rank


def device_for(placement: Placement) -> torch.device:
    """Return a rank's own GPU, or the CPU if there is none."""
    gpus = usable_gpus()
    ranks = placement.local_ranks
    if gpus == 0:
        return torch.device("cpu")
    # With --gpus-per-task, Slurm shows each rank only its own GPU.
    presumed = ranks if gpus == 1 else gpus
    on_node = max(gpus, int(os.environ.get("SLURM_GPUS_ON_NODE", presumed)))
    if ranks > on_node:
        raise OnavError(f"This node has {ranks} ranks and {on_node} GPU(s). Give each rank one.")
    if ranks < on_node and "SLURM_JOB_ID" in os.environ:
        log.warning(f"This node has {on_node} GPUs and only {ranks} rank(s), so some stand idle.")
    return working_gpu(placement.local_rank % gpus)


@contextmanager
def without_lightnings_advice() -> Iterator[None]:
    """Silence Lightning's and torch's advice about what onav chooses on purpose."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for advice in _ADVICE:
            warnings.filterwarnings("ignore", f".*{advice}")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def is_sharded(request: Request, placement: Placement) -> bool:
    """Return True if ranks share the model out. A single rank has nobody to share it with."""
    return request.strategy == "fsdp" and placement.ranks > 1


def _strategy(request: Request, placement: Placement, device: torch.device) -> Strategy:
    if placement.ranks == 1:
        return SingleDeviceStrategy(device)
    # Ranks wait longer than the watchdog, which can say who is to blame.
    seconds = min(2 * request.timeout + 2 * START_ALLOWANCE, _LONGEST_WAIT_SECONDS)
    patience = timedelta(seconds=seconds)
    if is_sharded(request, placement):
        strategy = ModelParallelStrategy(placement.ranks, tensor_parallel_size=1, timeout=patience)
        strategy.parallel_devices = [device]
        return strategy
    return DDPStrategy(
        parallel_devices=[device],
        # A rank with no demonstrations uses one parameter. This also stops DDP from
        # reordering its bucket after the first step, which would change a resumed run's bits.
        find_unused_parameters=True,
        bucket_cap_mb=_ONE_BUCKET_MIB,
        broadcast_buffers=False,
        timeout=patience,
    )


def make_trainer(
    request: Request,
    placement: Placement,
    device: torch.device,
    last_step: int,
    validates: bool,
    callbacks: list[Callback],
    loggers: list[Logger],
) -> Trainer:
    validation: dict[str, Any] = {"limit_val_batches": 0}
    if validates:
        validation = {
            "val_check_interval": request.recipe.validation.every_steps,
            "check_val_every_n_epoch": None,
        }
    trainer = Trainer(
        accelerator=device.type,
        strategy=_strategy(request, placement, device),
        num_nodes=placement.ranks,
        plugins=[_Placed(placement)],
        default_root_dir=request.out,
        callbacks=callbacks,
        logger=loggers or False,
        log_every_n_steps=request.recipe.log_every_n_steps,
        max_steps=last_step,
        max_epochs=-1,
        num_sanity_val_steps=0,
        inference_mode=False,
        use_distributed_sampler=False,
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=False,
        **validation,
    )
    leave_signals_alone(trainer)
    return trainer
