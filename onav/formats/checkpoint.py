"""The reader of checkpoints, which both resuming and acting use."""

import zipfile
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.formats.policy import POLICY_VERSION, PolicyCard
from onav.support.errors import OnavError, is_out_of_memory
from onav.support.files import refuse_lfs_pointer
from onav.support.json_files import check_versioned

CHECKPOINT_FORMAT = "onav-checkpoint"
"""A checkpoint has the version of the policies' format."""
_FOLDER_FLAG = 0x10


class DamagedCheckpoint(OnavError):
    """A checkpoint cannot be read, so a run may fall back on the one before it."""


class _Header(msgspec.Struct):
    card: PolicyCard
    step: int


def read_checkpoint(path: Path) -> tuple[PolicyCard, dict[str, Any]]:
    """Check every byte of a checkpoint, and return its card and its whole content."""
    refuse_lfs_pointer(path)
    try:
        _check_archive(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive can raise nearly anything.
        if isinstance(error, PermissionError | FileNotFoundError) or is_out_of_memory(error):
            raise
        reason = str(error).partition(". ")[0]
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({reason}).") from None
    if not isinstance(content, dict) or "format" not in content:
        raise OnavError(f"{path} is not onav's. If it is onav_rim's, use `onav import-rim`.")
    card = check_versioned(content, _Header, CHECKPOINT_FORMAT, POLICY_VERSION, path).card
    card.require_own_code(path, path)
    return card, content


def _check_archive(path: Path) -> None:
    """Find the damage that torch.load would not notice, since it ignores the checksums."""
    with zipfile.ZipFile(path) as archive:
        damaged = archive.testzip()
        if damaged:
            raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        # torch would take such a member for a folder, and leave its tensor unwritten.
        if any(member.external_attr & _FOLDER_FLAG for member in archive.infolist()):
            raise zipfile.BadZipFile("its directory is damaged")
