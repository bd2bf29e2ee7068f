"""Reading a checkpoint, which both resuming and acting do."""

import zipfile
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.formats.policy import PolicyCard
from onav.support.errors import OnavError, is_out_of_memory
from onav.support.files import refuse_lfs_pointer
from onav.support.json_files import check_versioned

CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "onav-checkpoint", 3
"""A checkpoint has the version of its policy."""
_FOLDER_FLAG = 0x10


class DamagedCheckpoint(OnavError):
    pass


class _Header(msgspec.Struct):
    card: PolicyCard
    step: int


def read_checkpoint(path: Path) -> tuple[PolicyCard, dict[str, Any]]:
    """A checkpoint's card and its whole content, after checking every byte."""
    refuse_lfs_pointer(path)
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the archive's checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
            # torch would take such a member for a folder, and leave its tensor unwritten.
            if any(member.external_attr & _FOLDER_FLAG for member in archive.infolist()):
                raise zipfile.BadZipFile("its directory is damaged")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive can raise nearly anything.
        if isinstance(error, PermissionError | FileNotFoundError) or is_out_of_memory(error):
            raise
        reason = str(error).partition(". ")[0]
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({reason}).") from None
    if not isinstance(content, dict) or "format" not in content:
        raise OnavError(f"{path} is not onav's. If it is onav_rim's, use `onav import-rim`.")
    card = check_versioned(content, _Header, CHECKPOINT_FORMAT, CHECKPOINT_VERSION, path).card
    card.require_own_code(path, path)
    return card, content
