"""Checkpoints. Data order and randomness follow from the step, so neither is stored."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from onav.inference.card import PolicyCard
from onav.inference.checkpoint_file import (
    CHECKPOINT_FORMAT,
    CHECKPOINT_VERSION,
    DamagedCheckpoint,
    checkpoints_of,
    read_checkpoint,
)
from onav.policies.policy import Policy
from onav.spec.recipe import learned_by_default
from onav.support.components import with_defaults
from onav.support.errors import OnavError, log
from onav.support.files import write_bytes
from onav.support.fingerprints import list_differences
from onav.support.settings import merge


@dataclass(frozen=True)
class Checkpoint:
    card: PolicyCard
    step: int
    model: dict[str, Tensor]
    optimizer: dict[int, Any]
    best_loss: float | None


def save(run: Path, checkpoint: Checkpoint, keep: int) -> None:
    content = {"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, **vars(checkpoint)}
    # torch.save reports a full disk as an obscure RuntimeError, so it only writes to memory.
    buffer = io.BytesIO()
    torch.save({**content, "card": msgspec.to_builtins(checkpoint.card)}, buffer)
    write_bytes(run / "checkpoints" / f"step-{checkpoint.step:08d}.ckpt", buffer.getvalue())
    # A file of a later step was found damaged, and must not push out a sound one.
    for path in [path for step, path in checkpoints_of(run) if step <= checkpoint.step][keep:]:
        path.unlink()


def _settings(card: PolicyCard) -> dict[str, Any]:
    """A setting that did not yet exist when a checkpoint was written has its default there."""
    spelt_out = {"seed": card.training.seed, "policy": with_defaults(card.policy, Policy)}
    return merge(learned_by_default(), card.training.settings | spelt_out)


def _read(path: Path, wanted: PolicyCard, is_named: bool) -> Checkpoint:
    card, content = read_checkpoint(path)
    then, now = _settings(card), _settings(wanted)
    code_then, code_now = then.pop("code", {}), now.pop("code", {})  # Release 1 recorded none.
    if changes := list_differences(then, now, "in the checkpoint", "now"):
        raise OnavError(
            f"{path} was trained with other data or settings, so this run cannot continue it. "
            f"Restore them, or choose another --out (with --init to keep the weights).{changes}"
        )
    if edited := [
        name for name, digest in code_then.items() if code_now.get(name, digest) != digest
    ]:
        problem = f"The module {', '.join(edited)} changed since {path} was trained"
        if not is_named:
            raise OnavError(
                f"{problem}. If that alters no result, continue with --resume {path}. Otherwise "
                "choose another --out."
            )
        log.warning(f"{problem}. Training goes on, as --resume asks.")
    return Checkpoint(card, *(content[k] for k in ("step", "model", "optimizer", "best_loss")))


def find(run: Path, named: Path | None, wanted: PolicyCard) -> Checkpoint | None:
    """Where to continue from: the run's newest sound checkpoint, or `named` if that is further."""
    if named is not None and not named.is_file():
        raise OnavError(f"There is no checkpoint at {named}. Check the path given to --resume.")
    given = None if named is None else _read(named, wanted, is_named=True)
    own = checkpoints_of(run)
    for _, path in own:
        if named is not None and path.samefile(named):
            return given
        try:
            newest = _read(path, wanted, is_named=False)
        except DamagedCheckpoint as damage:
            log.warning(f"{damage} Trying the checkpoint before it.")
            continue
        if given is not None and given.step < newest.step:
            log.warning(f"{run} is already past {named}. To go back to it, choose another --out.")
        return newest if given is None or given.step < newest.step else given
    if given is None and (own or (run / "policy").exists()):
        raise OnavError(
            f"{run} has been trained before, but has no sound checkpoint. To start again, choose "
            "another --out or delete it."
        )
    return given
