"""The tensors of a distributed checkpoint, of which each rank writes its own slices.

They lie in a folder beside the checkpoint's file, which lists their digests and is written last.
The format is that of torch's distributed checkpoints with safetensors files, so no pickle is read.
"""

import importlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onav.support.errors import OnavError
from onav.support.fingerprints import file_sha256
from onav.support.parallel import prefetched

_READERS = 4
_OLDEST_TORCH = "2.9"


def require_recent_torch() -> None:
    if torch.__version__ < _OLDEST_TORCH:  # torch compares its version by its numbers.
        raise OnavError(
            f"--strategy fsdp and its checkpoints need torch {_OLDEST_TORCH} or later, and this is "
            f"{torch.__version__}. Upgrade torch and torchvision."
        )


def _library() -> Any:
    """Return torch's package, which takes a second to import, and which few commands need."""
    require_recent_torch()
    return importlib.import_module("torch.distributed.checkpoint")


def shards_beside(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".shards")


def write_shards(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Write this rank's slices, and return the digests of all ranks' files once all have."""
    dcp = _library()
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer)
    except dcp.CheckpointException as error:  # It wraps whatever went wrong on any rank.
        cause, _ = error.failures[min(error.failures)]
        raise cause from None
    own_files = folder.glob(f"shard-{dist.get_rank() + 1:05d}-*")
    own = {path.name: file_sha256(path) for path in own_files}
    of_ranks = [own] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    return {name: digest for digests in of_ranks for name, digest in digests.items()}


def damaged_shard(folder: Path, digests: Mapping[str, str]) -> Path | None:
    """Return a file that is missing, altered or not the checkpoint's, if there is one."""
    found = {path.name: path for path in folder.glob("*.safetensors")}
    for name in sorted(found.keys() ^ digests.keys()):
        return folder / name
    computed = prefetched(file_sha256, list(found.values()), _READERS)
    for path, digest in zip(found.values(), computed, strict=True):
        if digest != digests[path.name]:
            return path
    return None


def blanks_for(folder: Path, prefix: str) -> dict[str, Tensor]:
    """Return a tensor without values for each stored one whose name has a prefix."""
    dcp = _library()
    stored = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {
        name: torch.empty(each.size, dtype=each.properties.dtype, device="meta")
        for name, each in stored.items()
        if name.startswith(prefix)
    }


def read_shards_into(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Fill tensors that are whole, or sharded in any way. Only what they hold is read."""
    dcp = _library()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
