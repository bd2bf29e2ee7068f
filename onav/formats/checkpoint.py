"""The reader of checkpoints, which both resuming and acting use."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.formats.checkpoint_shards import (
    blanks_for,
    damaged_shard,
    read_shards_into,
    shards_beside,
)
from onav.formats.policy import POLICY_VERSION, PolicyCard
from onav.support.errors import OnavError, is_out_of_memory
from onav.support.files import refuse_lfs_pointer
from onav.support.json_files import check_versioned

CHECKPOINT_FORMAT = "onav-checkpoint"
"""A checkpoint has the version of the policies' format."""
MODEL_PREFIX = "model."
"""In a distributed checkpoint, the names of weights begin with this."""
_FOLDER_FLAG = 0x10


class DamagedCheckpoint(OnavError):
    """A checkpoint cannot be read, so a run may fall back on the one before it."""


class _Header(msgspec.Struct):
    card: PolicyCard
    step: int
    shards: dict[str, str] = {}
    """The digests of the files that hold the weights and the optimizer, if ranks shared them."""


def read_checkpoint(path: Path, lazily: bool = False) -> tuple[PolicyCard, dict[str, Any]]:
    """Check every byte of a checkpoint, and return its card and its whole content.

    If it is distributed, its `optimizer` is the folder to read that from, and with `lazily` so is
    its `model`. The tensors in its own file then take no memory until they are read.
    """
    header, content = _read_file(path, mapped=lazily)
    if not header.shards:
        return header.card, content
    folder = shards_beside(path)
    if damaged := damaged_shard(folder, header.shards):
        raise DamagedCheckpoint(f"{path} is damaged: {damaged} is missing or is not its own.")
    content["model"] = content["optimizer"] = folder
    if not lazily:
        blanks = blanks_for(folder, MODEL_PREFIX)
        weights = {name: torch.empty_like(blank, device="cpu") for name, blank in blanks.items()}
        read_shards_into(folder, weights)
        content["model"] = {name.removeprefix(MODEL_PREFIX): weights[name] for name in weights}
    return header.card, content


def card_of_checkpoint(path: Path) -> PolicyCard:
    header, _ = _read_file(path, mapped=True)
    return header.card


def outline_of_checkpoint(path: Path) -> tuple[PolicyCard, list[Sequence[int]]]:
    """Return a checkpoint's card, from which nothing may be built, and its policy's shapes."""
    header, content = _read_file(path, mapped=True, builds=False)
    weights = content["model"]
    if header.shards:
        weights = blanks_for(shards_beside(path), MODEL_PREFIX)
    names = [name for name in weights if name.removeprefix(MODEL_PREFIX).startswith("policy.")]
    return header.card, [weights[name].shape for name in names]


def _read_file(path: Path, mapped: bool, builds: bool = True) -> tuple[_Header, dict[str, Any]]:
    refuse_lfs_pointer(path)
    try:
        _check_archive(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # A damaged archive can raise nearly anything.
        if isinstance(error, PermissionError | FileNotFoundError) or is_out_of_memory(error):
            raise
        reason = str(error).partition(". ")[0]
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({reason}).") from None
    if not isinstance(content, dict) or "format" not in content:
        raise OnavError(f"{path} is not onav's. If it is onav_rim's, use `onav import-rim`.")
    header = check_versioned(content, _Header, CHECKPOINT_FORMAT, POLICY_VERSION, path)
    if builds:
        header.card.require_own_code(path, path)
    return header, content


def _check_archive(path: Path) -> None:
    """Find the damage that torch.load would not notice, since it ignores the checksums."""
    with zipfile.ZipFile(path) as archive:
        damaged = archive.testzip()
        if damaged:
            raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        # torch would take such a member for a folder, and leave its tensor unwritten.
        if any(member.external_attr & _FOLDER_FLAG for member in archive.infolist()):
            raise zipfile.BadZipFile("its directory is damaged")
