"""A bounded copy, on a local disk, of what has been read from a remote dataset.

Each block of a shard has one slot that it may be in. So the cache cannot outgrow its slots, and
ranks share it with no lock and no bookkeeping. A torn or stale block fails the reader's checksum.
"""

from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path

from onav.formats.manifest import Manifest
from onav.spec.recipe import Cache
from onav.support.errors import log
from onav.support.files import local_path
from onav.support.storage import Storage

_BLOCK = 256 << 10
_SLOT = _BLOCK + 4096  # With its label, on a file system of 4 kB pages.
_SLOTS_PER_FOLDER = 1024


class ShardCache:
    def __init__(self, settings: Cache, manifest: Manifest, storage: Storage) -> None:
        assert settings.folder
        self._folder = local_path(settings.folder).expanduser() / "onav-blocks"
        self._storage, self._shards, self._is_writable = storage, manifest.shards, True
        self._slots = max(1, int(settings.gigabytes * 1e9) // _SLOT)
        # A dataset's blocks take consecutive slots, so one that fits never displaces itself.
        counts = (-(-card.size // _BLOCK) for card in self._shards.values())
        firsts = accumulate(counts, initial=int(manifest.fingerprint, 16))
        self._first_slot = dict(zip(self._shards, firsts, strict=False))
        for path in self._folder.glob("*/*.block"):
            if path.stem.isdecimal() and int(path.stem) >= self._slots:  # It was larger before.
                path.unlink(missing_ok=True)

    def read(self, shard: str, offset: int, size: int, afresh: bool = False) -> bytes:
        numbers = range(offset // _BLOCK, (offset + size - 1) // _BLOCK + 1)
        blocks = {number: None if afresh else self._load(shard, number) for number in numbers}
        for is_missing, together in groupby(numbers, lambda number: blocks[number] is None):
            if is_missing:
                run = list(together)
                fetched = self._storage.read(shard, run[0] * _BLOCK, len(run) * _BLOCK)
                for place, number in enumerate(run):
                    block = blocks[number] = fetched[place * _BLOCK : (place + 1) * _BLOCK]
                    self._keep(shard, number, block)
        start = offset % _BLOCK
        return b"".join(block or b"" for block in blocks.values())[start : start + size]

    def _slot(self, shard: str, number: int) -> tuple[Path, bytes]:
        """A block's file, and the label that it begins with."""
        slot = (self._first_slot[shard] + number) % self._slots
        path = self._folder / str(slot // _SLOTS_PER_FOLDER) / f"{slot}.block"
        return path, f"{self._shards[shard].sha256} {number}\n".encode()

    def _load(self, shard: str, number: int) -> bytes | None:
        path, label = self._slot(shard, number)
        with suppress(OSError):
            if (data := path.read_bytes()).startswith(label):
                return data[len(label) :]
        return None

    def _keep(self, shard: str, number: int, block: bytes) -> None:
        path, label = self._slot(shard, number)
        try:
            if self._is_writable:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(label + block)
        except OSError as error:
            self._is_writable = False
            log.warning(f"Nothing more is cached in {self._folder}: {error.strerror}.")
