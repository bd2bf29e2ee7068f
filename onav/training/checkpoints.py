"""Checkpoints. Data order and randomness follow from the step, so neither is stored."""

import io
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn

from onav.formats.checkpoint import (
    CHECKPOINT_FORMAT,
    MODEL_PREFIX,
    DamagedCheckpoint,
    card_of_checkpoint,
    read_checkpoint,
)
from onav.formats.checkpoint_shards import read_shards_into, shards_beside, write_shards
from onav.formats.migrate import DAGGER_OF_RELEASE_2
from onav.formats.policy import POLICY_VERSION, PolicyCard
from onav.formats.run import checkpoints_of, step_name
from onav.policies.options import spelt_out
from onav.spec.learned import learned_by_default
from onav.support.errors import OnavError, log
from onav.support.files import write_bytes
from onav.support.fingerprints import list_differences
from onav.support.settings import merge
from onav.support.sharing import shareable
from onav.training.moments import State, named_moments
from onav.training.request import Request


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to continue after a step."""

    card: PolicyCard
    step: int
    model: dict[str, Tensor] | Path
    optimizer: State | Path
    """Of a distributed checkpoint, this and the model may be the folder that holds them."""
    best_loss: float | None
    callbacks: dict[str, Any] = field(default_factory=dict)
    """The states of the user's callbacks, as Lightning stores them."""
    from_callbacks: dict[str, Any] = field(default_factory=dict)
    """What those callbacks added in `on_save_checkpoint`."""
    stopped_early: bool = False

    def load_model(self, objective: nn.Module) -> None:
        """Load its weights. Those in shards are read straight into the module's own."""
        if isinstance(self.model, Path):
            read_shards_into(self.model, objective.state_dict(prefix=MODEL_PREFIX))
        else:
            objective.load_state_dict(self.model)

    def content(self) -> dict[str, Any]:
        """Return it as it is stored."""
        header = {"format": CHECKPOINT_FORMAT, "version": POLICY_VERSION}
        return {**header, **vars(self), "card": msgspec.to_builtins(self.card.shared())}


def save(run: Path, checkpoint: Checkpoint, keep: int) -> None:
    _write_file(run, checkpoint.step, checkpoint.content(), keep)


def save_shards(run: Path, step: int, model: dict[str, Tensor], optimizer: State) -> dict[str, str]:
    """Write every rank's slices, and return the files' digests. All ranks call this together."""
    path = _path_of(run, step)
    if dist.get_rank() == 0:  # What is there was cut short, or found damaged.
        _remove(path)
    dist.barrier()
    weights = {MODEL_PREFIX + name: weight for name, weight in model.items()}
    return write_shards(shards_beside(path), weights | named_moments(optimizer))


def complete_shards(run: Path, checkpoint: Checkpoint, shards: dict[str, str], keep: int) -> None:
    """Write the file without which the shards of a step count for nothing."""
    content = checkpoint.content() | {"model": {}, "optimizer": {}, "shards": shards}
    _write_file(run, checkpoint.step, content, keep)


def _path_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"{step_name(step)}.ckpt"


def _write_file(run: Path, step: int, content: dict[str, Any], keep: int) -> None:
    # torch.save reports a full disk as an obscure RuntimeError, so it only writes to memory.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(_path_of(run, step), buffer.getvalue())
    # Any file of a later step was found damaged. It does not count among those that are kept.
    sound = [path for each, path in checkpoints_of(run) if each <= step]
    for path in sound[keep:]:
        _remove(path)
    for folder in (run / "checkpoints").glob(f"step-{'[0-9]' * 8}.shards"):
        if not folder.with_suffix(".ckpt").exists():  # A kill left it.
            shutil.rmtree(folder)


def _remove(checkpoint: Path) -> None:
    checkpoint.unlink(missing_ok=True)
    if shards_beside(checkpoint).exists():
        shutil.rmtree(shards_beside(checkpoint))


def _settings(card: PolicyCard) -> dict[str, Any]:
    """Return what must not change on a resume. A setting that the card lacks has its default."""
    # The checkpoint holds digests of private settings, so digests are what is compared.
    settings = shareable(card.training.settings)
    settings.pop("callbacks", None)
    settings["seed"] = card.training.seed
    settings["policy"] = spelt_out(card.policy)
    if "dagger" in settings:
        settings["dagger"] = DAGGER_OF_RELEASE_2 | settings["dagger"]
    settings["trail_by_floor"] = bool(card.height)
    return merge(learned_by_default(), settings)


def _read(path: Path, wanted: PolicyCard, request: Request) -> Checkpoint:
    """Read a checkpoint, and refuse it if the run that is `wanted` would not have written it."""
    card, content = read_checkpoint(path, lazily=request.strategy == "fsdp")
    then = _settings(card)
    now = _settings(wanted)
    code_then = then.pop("code", {})
    code_now = now.pop("code", {})
    if not card.training.rounds:  # So a first collection that fails can be mended.
        then["dagger"] = now["dagger"] = None
    changes = list_differences(then, now, "in the checkpoint", "now")
    if changes:
        raise OnavError(
            f"{path} was trained with other data or settings, so this run cannot continue it. "
            f"Restore them, or choose another --out. There --init keeps the weights, and with "
            f"--init_parts those that still fit.{changes}"
        )

    edited = [name for name, digest in code_then.items() if code_now.get(name, digest) != digest]
    if edited:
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
    """Return the card of a sound checkpoint to continue from. `find` reports on the others."""
    paths = [path for _, path in checkpoints_of(run)]
    if named:
        paths.insert(0, named)
    for path in paths:
        with suppress(OnavError, FileNotFoundError):
            return card_of_checkpoint(path)
    return None


def find(request: Request, wanted: PolicyCard) -> Checkpoint | None:
    """Return the newest sound checkpoint, or the one that --resume names if that is further."""
    run = request.out
    named = request.resume
    given = None
    if named:
        if not named.is_file():
            raise OnavError(f"There is no checkpoint at {named}. Check the path given to --resume.")
        given = _read(named, wanted, request)

    own = checkpoints_of(run)
    for _, path in own:
        if named and path.samefile(named):
            return given
        try:
            newest = _read(path, wanted, request)
        except DamagedCheckpoint as damage:
            log.warning(f"{damage} Trying the checkpoint before it.")
            continue
        if given and given.step >= newest.step:
            return given
        if given:
            log.warning(f"{run} is already past {named}. To go back to it, choose another --out.")
        return newest
    if given is None and (own or (run / "policy").exists()):
        raise OnavError(
            f"{run} has been trained before, but has no sound checkpoint. To start again, choose "
            "another --out or delete it."
        )
    return given


def require_same_rounds(start: Checkpoint, wanted: PolicyCard, run: Path) -> None:
    """Refuse rounds that have changed since they were trained on. More may have been added."""
    then = start.card.training.rounds or []
    now = wanted.training.rounds or []
    if then != now[: len(then)]:
        raise OnavError(
            f"The datasets in {run / 'rounds'} are not those that step {start.step} was trained "
            "on. Restore them, or choose another --out."
        )
