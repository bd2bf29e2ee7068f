"""What rank 0 writes into a run: its config, its metrics and its policies."""

import os
import uuid
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from torch import Tensor

from onav.data.agreement import common_rules
from onav.formats.dataset import Dataset
from onav.formats.inputs import copy_encoder_weights, has_weights, weights_path
from onav.formats.policy import PolicyCard
from onav.formats.run import EXTENT_FILE, Extent, policies_in, snapshot_name
from onav.jobs.outputs import Output
from onav.policies.saved import SavedPolicy, load_policy
from onav.spec.effects import idle_in_packing, settings_without_effect
from onav.spec.recipe import Recipe
from onav.spec.streams import goal_streams
from onav.spec.written import WITHOUT_EFFECT
from onav.support.errors import OnavError, log
from onav.support.files import link_file, write_bytes, write_json
from onav.support.progress import Progress
from onav.support.tracking import Tracker
from onav.support.yaml_text import as_yaml
from onav.training.setup import Setup


class _Line(msgspec.Struct):
    step: int


def _as_yaml(value: Any) -> bytes:
    plain = msgspec.json.decode(msgspec.json.encode(value))
    return as_yaml(plain).encode()


def store_encoder_weights(setup: Setup) -> None:
    """Copy them into the run, and mend any that are damaged there or in one of its policies."""
    run = setup.request.out
    encoders = [each for each in setup.card.inputs.encoders.values() if each.weights]
    # Reading the bytes again also finds damage that left a file's times alone.
    replaced = [each for each in encoders if not has_weights(run, each, reread=True)]
    for dataset in setup.corpus.datasets:
        dataset.copy_encoder_weights(run)
    initial = setup.initial
    if initial and not setup.request.takes_parts:
        inherited = initial.card.inputs
        if setup.request.data:
            inherited = inherited.only(goal_streams(setup.card.inputs.streams))
        copy_encoder_weights(inherited, initial.folder, run)
    for policy in policies_in(run):
        for encoder in encoders:
            # A policy links to the run's file, so it keeps a damaged one that is replaced.
            if not has_weights(policy, encoder, reread=encoder in replaced):
                link_file(weights_path(run, encoder), weights_path(policy, encoder))
                log.info(f"Mended {weights_path(policy, encoder)}, which was missing or damaged.")


class RunFolder:
    """The folder of a run while it trains. Only rank 0 has one."""

    def __init__(self, setup: Setup, step: int, precision: str, stack: ExitStack) -> None:
        """Prepare to go on after `step`. `stack` ends wandb's run and the progress bar."""
        self.path = setup.request.out
        self._setup = setup
        self._precision = precision
        output = Output(self.path, setup.request.command)
        output.claim({}, {})  # Checkpoints hold the settings, and are checked against them.
        output.remove_drafts()
        store_encoder_weights(setup)
        setup.spare_vectors.write(self.path)
        config = self._write_config()
        self._write_extent()
        self._metrics = self.path / "metrics.jsonl"
        self._drop_metrics_after(step)
        self._wandb = self._wandb_address()
        self._tracker = None
        if self._wandb:
            self._tracker = Tracker(self._wandb, self.path, setup.recipe.wandb.timeout, config)
            stack.enter_context(self._tracker)
        self._progress = stack.enter_context(Progress("train", setup.last_step, step))

    def _write_config(self) -> dict[str, Any]:
        """Write and return the recipe, with what packing fixed as the data has it."""
        corpus = self._setup.corpus
        inputs = corpus.packed_inputs
        encoders = {name: card.chosen for name, card in inputs.encoders.items()}
        as_packed = {
            "protocol": "protocol.yaml",
            "encoders": encoders | self._setup.recipe.encoders_inside,
            "frames": inputs.frames,
            "sensors": inputs.sensors,
            "packing": common_rules(corpus.datasets[: len(self._setup.request.data) or 1]),
        }
        config: dict[str, Any] = msgspec.to_builtins(self._setup.recipe)
        config |= msgspec.to_builtins(as_packed)
        notes = ""
        for dataset in corpus.datasets:
            notes += f"# Data: {self._place_of(dataset)} ({dataset.manifest.fingerprint})\n"
        notes += f"# Precision in use: {self._precision}\n"
        write_bytes(self.path / "protocol.yaml", _as_yaml(inputs.protocol))
        idle = [*self._setup.idle, *idle_in_packing(msgspec.convert(config, Recipe))]
        whole = config | {WITHOUT_EFFECT: settings_without_effect(config, idle)}
        write_bytes(self.path / "config.yaml", notes.encode() + _as_yaml(whole))
        return config

    def _write_extent(self) -> None:
        setup = self._setup
        extent = Extent(
            data=[self._place_of(dataset) for dataset in setup.corpus.datasets],
            demonstrations=len(setup.training),
            held_out=len(setup.validation),
            last_step=max(setup.schedule_steps, setup.last_step),
        )
        write_json(self.path / EXTENT_FILE, extent)

    def _place_of(self, dataset: Dataset) -> str:
        """Return where a dataset is. Any rounds are inside the run, and move with it."""
        return str(dataset.folder).removeprefix(f"{self.path}/")

    def _wandb_address(self) -> dict[str, str | None] | None:
        settings = self._setup.recipe.wandb
        path = self.path / "wandb_id"
        if settings.mode == "disabled":
            return None
        if not path.exists():
            write_bytes(path, uuid.uuid4().hex[:12].encode())
        return {
            "id": path.read_text().strip(),
            "name": self.path.resolve().name,
            "project": settings.project,
            "entity": settings.entity,
            "mode": settings.mode,
        }

    def card(self, step: int) -> PolicyCard:
        card = self._setup.card
        training = replace(card.training, step=step, precision=self._precision, wandb=self._wandb)
        return replace(card, training=training)

    def export(self, step: int, name: str, weights: dict[str, Tensor]) -> None:
        SavedPolicy(self.card(step), weights, self.path).save(self.path / name)

    def export_result(self, step: int, stopped_early: bool, weights: dict[str, Tensor]) -> None:
        """Export the policy, unless it is there. There is no policy/ before the last round."""
        request = self._setup.request
        policy = SavedPolicy(self.card(step), weights, self.path)
        names = []
        if request.rounds:
            names.append(snapshot_name(step))
        if request.is_last_round or stopped_early:
            names.append("policy")
        for name in names:
            with suppress(OnavError):
                there = load_policy(self.path / name)
                there.spare_vectors()  # A damaged file is refused, and the policy written again.
                if there.fingerprint == policy.fingerprint and there.card.training.step == step:
                    continue
            policy.save(self.path / name)

    def _drop_metrics_after(self, step: int) -> None:
        """Drop the lines of the steps that will be trained again, so that each has one."""
        self._metrics.touch()
        kept = []
        for line in self._metrics.read_bytes().splitlines():
            with suppress(ValueError):  # A kill cut it short.
                if msgspec.json.decode(line, type=_Line).step <= step:
                    kept.append(line + b"\n")
        write_bytes(self._metrics, b"".join(kept))

    def add_metrics(self, line: dict[str, Any]) -> None:
        with self._metrics.open("ab") as stream:
            stream.write(msgspec.json.encode(line) + b"\n")
        if self._tracker:
            self._tracker.log(line)
        rate = line["steps_per_second"]
        self._progress.advance(note=f"loss {line['loss']:.4f}, {rate:,.0f} demo steps/s")

    def sync_metrics(self) -> None:
        """Put the lines on the disk, so that no checkpoint is ever ahead of them."""
        with self._metrics.open("ab") as stream:
            os.fsync(stream.fileno())
