"""The Lightning data module. Each item is this rank's part of one global batch."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from onav.data.loader import Loader, RankBatch
from onav.support.parallel import prefetched


class _Epoch:
    """The rest of the current epoch. Batches are loaded ahead across the ends of epochs."""

    def __init__(self, loader: Loader, last_step: int, global_step: Callable[[], int]) -> None:
        self._loader = loader
        self._last_step = last_step
        self._global_step = global_step
        self._ahead: Generator[RankBatch, None, None] | None = None
        self._next_step = 0

    def __len__(self) -> int:
        return self._loader.plan.steps_per_epoch

    def __iter__(self) -> Iterator[RankBatch]:
        first = self._global_step()
        _, done_in_epoch = self._loader.plan.locate(first)
        end = first - done_in_epoch + len(self)
        for step in range(first, min(end, self._last_step)):
            if self._ahead is None or step != self._next_step:  # A callback may iterate too.
                self.close()
                steps = range(step, self._last_step)
                self._ahead = prefetched(self._loader.load, steps, self._loader.ahead)
            self._next_step = step + 1
            yield next(self._ahead)

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()


class ImitationData(LightningDataModule):
    """Gives Lightning this rank's loaders, which move their batches by themselves."""

    def __init__(self, training: Loader, validation: Loader | None, last_step: int) -> None:
        super().__init__()
        self._epoch = _Epoch(training, last_step, self._global_step)
        self._validation = validation

    def _global_step(self) -> int:
        assert self.trainer is not None
        return int(self.trainer.global_step)

    def train_dataloader(self) -> _Epoch:
        return self._epoch

    def val_dataloader(self) -> Loader | None:
        return self._validation

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Leave it where it is. `RankBatch.finish` puts one micro-batch at a time on the device."""
        return batch

    def close(self) -> None:
        self._epoch.close()
