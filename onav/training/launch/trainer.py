"""A Lightning Trainer for a rank that has already been placed."""

import logging
import os
import warnings
from datetime import timedelta

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from onav.encoders.devices import usable_gpus
from onav.support.errors import OnavError, log
from onav.support.progress import START_ALLOWANCE
from onav.training.launch.placement import Placement

_ONE_BUCKET_MIB = 2047
_LONGEST_WAIT = 20 * 86_400  # Seconds. In milliseconds it must fit 32 bits.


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
    gpus, ranks = usable_gpus(), placement.local_ranks
    if gpus == 0:
        return torch.device("cpu")
    # With --gpus-per-task, Slurm shows each rank only its own GPU.
    on_node = max(gpus, int(os.environ.get("SLURM_GPUS_ON_NODE", gpus if gpus > 1 else ranks)))
    if ranks > on_node:
        raise OnavError(f"This node has {ranks} ranks and {on_node} GPU(s). Give each rank one.")
    if ranks < on_node and "SLURM_JOB_ID" in os.environ:
        log.warning(f"This node has {on_node} GPUs and only {ranks} rank(s), so some stand idle.")
    return torch.device("cuda", placement.local_rank % gpus)


def make_trainer(
    placement: Placement, device: torch.device, callback: Callback, timeout: float
) -> Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for advice in (".*srun.*", ".*broadcast_buffers.*", ".*LeafSpec.*", "GPU available but"):
        warnings.filterwarnings("ignore", advice)
    environment = _Placed(placement)
    strategy: Strategy = SingleDeviceStrategy(device)
    if placement.ranks > 1:
        strategy = DDPStrategy(
            parallel_devices=[device],
            # A rank with no demonstrations uses one parameter. This also stops DDP from
            # reordering its bucket after the first step, which would change a resumed run's bits.
            find_unused_parameters=True,
            bucket_cap_mb=_ONE_BUCKET_MIB,
            broadcast_buffers=False,
            # Longer than the watchdog's, which can say who is to blame.
            timeout=timedelta(seconds=min(2 * timeout + 2 * START_ALLOWANCE, _LONGEST_WAIT)),
        )
    trainer = Trainer(
        accelerator=device.type,
        strategy=strategy,
        num_nodes=placement.ranks,
        plugins=[environment],
        callbacks=[callback],
        max_epochs=1,  # The loader spans all the steps that are left.
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Lightning's SIGTERM handler calls a collective from inside the handler, and saves nothing;
    # its check for that signal costs a broadcast and a wait for the GPU at every step.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
