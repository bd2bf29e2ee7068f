"""Callbacks as a user would write them, in a module that other ranks can import."""

import json
import os
import signal
import time
from pathlib import Path

from lightning.pytorch import Callback


class Diary(Callback):
    """Writes what the Trainer says at each step, and counts steps in its state."""

    def __init__(self):
        self.seen = 0

    def _write(self, trainer, **entry):
        path = Path(trainer.default_root_dir, f"diary-{trainer.global_rank}.jsonl")
        with path.open("a") as stream:
            print(json.dumps({"step": trainer.global_step, **entry}), file=stream)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen += 1
        loss = trainer.callback_metrics["train_loss"].item()
        self._write(
            trainer, epoch=trainer.current_epoch, batch=batch_idx, seen=self.seen, loss=loss
        )

    def on_validation_end(self, trainer, module):
        self._write(trainer, val_loss=trainer.callback_metrics["val_loss"].item())

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Preempt(Callback):
    """The last rank gets SIGTERM during a step."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step + 1, trainer.global_rank + 1) == (self.step, trainer.world_size):
            os.kill(os.getpid(), signal.SIGTERM)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


class WaitForScores(Callback):
    """Holds training at a step until a snapshot has been scored, to be sure that it is live."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        scores = Path(trainer.default_root_dir, "scores", "scores.jsonl")
        while trainer.global_step == self.step and not scores.exists():
            time.sleep(0.1)


class KeepsAnObject(Callback):
    def state_dict(self):
        return {"itself": self}
