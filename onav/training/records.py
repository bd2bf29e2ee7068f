"""What a run writes: its config, metrics, checkpoints and policies."""

import time
import uuid
from contextlib import ExitStack
from typing import Any

import msgspec
import yaml

from onav.data.inputs import copy_encoder_weights
from onav.inference.card import PolicyCard
from onav.inference.folder import SavedPolicy
from onav.support.errors import log
from onav.support.files import write_bytes
from onav.support.outputs import Output
from onav.support.progress import Progress
from onav.support.tracking import Tracker
from onav.training import checkpoints
from onav.training.metrics_file import MetricsFile
from onav.training.setup import Setup


def _as_yaml(value: Any) -> bytes:
    plain = msgspec.json.decode(msgspec.json.encode(value))
    return yaml.safe_dump(plain, sort_keys=False).encode()


class Records:
    """Only rank 0 has one of these."""

    def __init__(
        self, setup: Setup, start: checkpoints.Checkpoint | None, precision: str, stack: ExitStack
    ) -> None:
        self._setup, self._run, self._precision = setup, setup.request.out, precision
        self._best_loss = start.best_loss if start else None
        self._last_saved = time.monotonic()
        recipe, step = setup.recipe, start.step if start else 0
        output = Output(self._run, "train")
        output.claim({}, {})  # Checkpoints hold the settings, and are checked against them.
        output.remove_drafts()
        copy_encoder_weights(setup.corpus.inputs, setup.corpus.datasets[0].folder, self._run)
        config = self._write_config()
        self._metrics = MetricsFile(self._run / "metrics.jsonl", step)
        self._wandb, self._tracker = self._wandb_address(), None
        if self._wandb:
            self._tracker = Tracker(self._wandb, self._run, recipe.wandb.timeout, config)
            stack.callback(self._tracker.finish)
        self._progress = stack.enter_context(Progress("train", setup.last_step, step))

    def _write_config(self) -> dict[str, Any]:
        """The recipe, with what packing fixed as the data has it."""
        corpus = self._setup.corpus
        as_packed = {
            "protocol": "protocol.yaml",
            "encoders": {name: card.options for name, card in corpus.inputs.encoders.items()},
            "packing": corpus.datasets[0].manifest.made_by.get("rules")
            or {"blocked_steps": "drop" if corpus.inputs.blocked_steps_removed else "keep"},
        }
        config: dict[str, Any] = msgspec.to_builtins(self._setup.recipe) | as_packed
        notes = "".join(f"# Data: {d.folder} ({d.manifest.fingerprint})\n" for d in corpus.datasets)
        notes += f"# Precision in use: {self._precision}\n"
        write_bytes(self._run / "protocol.yaml", _as_yaml(corpus.inputs.protocol))
        write_bytes(self._run / "config.yaml", notes.encode() + _as_yaml(config))
        return config

    def _wandb_address(self) -> dict[str, str | None] | None:
        settings, path = self._setup.recipe.wandb, self._run / "wandb_id"
        if settings.mode == "disabled":
            return None
        if not path.exists():
            write_bytes(path, uuid.uuid4().hex[:12].encode())
        names = {"id": path.read_text().strip(), "name": self._run.resolve().name}
        return {
            **names,
            "project": settings.project,
            "entity": settings.entity,
            "mode": settings.mode,
        }

    def _card(self, step: int) -> PolicyCard:
        card, change = self._setup.card, msgspec.structs.replace
        training = change(card.training, step=step, precision=self._precision, wandb=self._wandb)
        return change(card, training=training)

    def export(self, step: int, name: str) -> None:
        weights = self._setup.objective.policy.state_dict()
        SavedPolicy(self._card(step), weights, self._run).save(self._run / name)

    def note(self, metrics: dict[str, Any], optimizer: Any, is_last: bool) -> None:
        step, settings = metrics["step"], self._setup.recipe.checkpoints
        self._metrics.append(metrics)
        if self._tracker:
            self._tracker.log(metrics)
        scores = metrics.get("validation", {})
        if (loss := scores.get("action_loss")) is not None:
            log.info(
                f"Validation at step {step}: loss {loss:.4f}, accuracy {scores['accuracy']:.3f}"
            )
        if loss is not None and (self._best_loss is None or loss < self._best_loss):
            self._best_loss = loss
            self.export(step, "best")
        if settings.snapshot_every_steps and step % settings.snapshot_every_steps == 0:
            self.export(step, f"snapshots/step-{step:08d}")
        overdue = time.monotonic() - self._last_saved >= 60 * settings.every_minutes
        if is_last or overdue or step % settings.every_steps == 0:
            self._metrics.sync()
            model, moments = self._setup.objective.state_dict(), optimizer.state_dict()["state"]
            state = checkpoints.Checkpoint(self._card(step), step, model, moments, self._best_loss)
            checkpoints.save(self._run, state, settings.keep)
            self._last_saved = time.monotonic()
        if step == self._setup.last_step:  # An interrupted run must not look finished.
            self.export(step, "policy")
        rate = metrics["steps_per_second"]
        self._progress.advance(note=f"loss {metrics['loss']:.4f}, {rate:,.0f} demo steps/s")
