"""Checkpoints. Data order and randomness follow from the step, so neither is stored."""

import io
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from onav.formats.checkpoint import CHECKPOINT_FORMAT, DamagedCheckpoint, read_checkpoint
from onav.formats.policy import PolicyCard
from onav.formats.run import checkpoints_of
from onav.policies.options import spelt_out
from onav.spec.learned import learned_by_default
from onav.support.errors import OnavError, log
from onav.support.files import write_bytes
from onav.support.fingerprints import list_differences
from onav.support.settings import merge
from onav.support.sharing import shareable
from onav.training.request import Request

_STORED_IF_USED = ("callbacks", "from_callbacks", "stopped_early")


@dataclass(frozen=True)
class Checkpoint:
    card: PolicyCard
    step: int
    model: dict[str, Tensor]
    optimizer: dict[int, Any]
    best_loss: float | None
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The states of the user's callbacks, as Lightning stores them."""
    from_callbacks: dict[str, Any] = field(default_factory=dict)
    """What they added in `on_save_checkpoint`."""
    stopped_early: bool = False

    def content(self) -> dict[str, Any]:
        """As it is stored."""
        own = {k: v for k, v in vars(self).items() if v or k not in _STORED_IF_USED}
        header = {"format": CHECKPOINT_FORMAT, "version": self.card.version}
        return {**header, **own, "card": msgspec.to_builtins(self.card.shared())}


def save(run: Path, checkpoint: Checkpoint, keep: int) -> None:
    # torch.save reports a full disk as an obscure RuntimeError, so it only writes to memory.
    buffer = io.BytesIO()
    torch.save(checkpoint.content(), buffer)
    write_bytes(run / "checkpoints" / f"step-{checkpoint.step:08d}.ckpt", buffer.getvalue())
    # Any file of a later step was found damaged. It does not count among those that are kept.
    for path in [path for step, path in checkpoints_of(run) if step <= checkpoint.step][keep:]:
        path.unlink()


def _settings(card: PolicyCard) -> dict[str, Any]:
    """A setting that did not yet exist when a checkpoint was written has its default there."""
    own: dict[str, Any] = {"seed": card.training.seed, "policy": spelt_out(card.policy)}
    own["trail_by_floor"] = bool(card.height)
    settings = {k: v for k, v in card.training.settings.items() if k != "callbacks"}
    # The checkpoint holds digests of private settings, so digests are what is compared.
    return merge(learned_by_default(), shareable(settings) | own)


def _read(path: Path, wanted: PolicyCard, request: Request) -> Checkpoint:
    card, content = read_checkpoint(path)
    then, now = _settings(card), _settings(wanted)
    code_then, code_now = then.pop("code", {}), now.pop("code", {})  # Release 1 recorded none.
    if not card.training.rounds:  # So a first collection that fails can be mended.
        then["dagger"] = now["dagger"] = None
    if changes := list_differences(then, now, "in the checkpoint", "now"):
        raise OnavError(
            f"{path} was trained with other data or settings, so this run cannot continue it. "
            f"Restore them, or choose another --out (with --init to keep the weights).{changes}"
        )
    if edited := [
        name for name, digest in code_then.items() if code_now.get(name, digest) != digest
    ]:
        problem = f"The module {', '.join(edited)} changed since {path} was trained"
        if not (request.allows_edits or path == request.resume):
            raise OnavError(
                f"{problem}. If that alters no result, continue with --allow_edits. Otherwise "
                "choose another --out."
            )
        log.warning(f"{problem}. Training goes on, as you asked.")
    stored = {each.name: content[each.name] for each in fields(Checkpoint) if each.name in content}
    stored["card"] = card
    return Checkpoint(**stored)


def earlier_card(run: Path, named: Path | None) -> PolicyCard | None:
    """Of any sound checkpoint that the run may continue from. `find` reports on the others."""
    for path in [*([named] if named else []), *(path for _, path in checkpoints_of(run))]:
        with suppress(OnavError, FileNotFoundError):
            return read_checkpoint(path)[0]
    return None


def find(request: Request, wanted: PolicyCard) -> Checkpoint | None:
    """Where to continue from: the newest sound checkpoint, or `resume` if that is further."""
    run, named = request.out, request.resume
    if named is not None and not named.is_file():
        raise OnavError(f"There is no checkpoint at {named}. Check the path given to --resume.")
    given = None if named is None else _read(named, wanted, request)
    own = checkpoints_of(run)
    for _, path in own:
        if named is not None and path.samefile(named):
            return given
        try:
            newest = _read(path, wanted, request)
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


def require_same_rounds(start: Checkpoint, wanted: PolicyCard, run: Path) -> None:
    """DAgger may have collected more since, but what was trained on must not have changed."""
    then, now = start.card.training.rounds or [], wanted.training.rounds or []
    if then != now[: len(then)]:
        raise OnavError(
            f"The datasets in {run / 'rounds'} are not those that step {start.step} was trained "
            "on. Restore them, or choose another --out."
        )
