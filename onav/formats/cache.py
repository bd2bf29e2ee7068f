"""A bounded copy, on a local disk, of what has been read from a remote dataset."""

import math
from itertools import groupby
from pathlib import Path

from onav.formats.manifest import Manifest
from onav.spec.recipe import Cache
from onav.support.errors import log
from onav.support.files import local_path
from onav.support.storage import Storage

_BLOCK = 256 << 10
_SLOT = _BLOCK + 4096  # A block and its label take this much of a file system with 4 kB pages.
_SLOTS_PER_FOLDER = 1024


class ShardCache:
    """Keeps blocks of shards, each in the one slot that it may be in.

    So the cache cannot outgrow its slots, and ranks share it with no lock and no bookkeeping. A
    torn or stale block fails the reader's checksum.
    """

    def __init__(self, settings: Cache, manifest: Manifest, storage: Storage) -> None:
        assert settings.folder
        self._folder = local_path(settings.folder).expanduser() / "onav-blocks"
        self._storage = storage
        self._shards = manifest.shards
        self._is_writable = True
        self._slots = max(1, int(settings.gigabytes * 1e9) // _SLOT)

        # A dataset's blocks take consecutive slots, so one that fits never displaces itself.
        self._first_slot = {}
        slot = int(manifest.fingerprint, 16)
        for name, card in self._shards.items():
            self._first_slot[name] = slot
            slot += math.ceil(card.size / _BLOCK)

        # The cache may have been larger before.
        for path in self._folder.glob("*/*.block"):
            if path.stem.isdecimal() and int(path.stem) >= self._slots:
                path.unlink(missing_ok=True)

    def read(self, shard: str, offset: int, size: int, afresh: bool = False) -> bytes:
        """Return a range of a shard. Missing blocks that adjoin are fetched in one request."""
        numbers = range(offset // _BLOCK, (offset + size - 1) // _BLOCK + 1)
        cached = {number: b"" if afresh else self._load(shard, number) for number in numbers}
        parts = []
        for is_cached, adjoining in groupby(numbers, lambda number: bool(cached[number])):
            if is_cached:
                parts += [cached[number] for number in adjoining]
            else:
                parts.append(self._fetch(shard, list(adjoining)))
        start = offset % _BLOCK
        return b"".join(parts)[start : start + size]

    def _fetch(self, shard: str, numbers: list[int]) -> bytes:
        data = self._storage.read(shard, numbers[0] * _BLOCK, len(numbers) * _BLOCK)
        for place, number in enumerate(numbers):
            self._keep(shard, number, data[place * _BLOCK : (place + 1) * _BLOCK])
        return data

    def _slot(self, shard: str, number: int) -> tuple[Path, bytes]:
        """Return a block's file, and the label that the file begins with."""
        slot = (self._first_slot[shard] + number) % self._slots
        path = self._folder / str(slot // _SLOTS_PER_FOLDER) / f"{slot}.block"
        return path, f"{self._shards[shard].sha256} {number}\n".encode()

    def _load(self, shard: str, number: int) -> bytes:
        """Return a block, or no bytes if its slot does not hold it."""
        path, label = self._slot(shard, number)
        try:
            data = path.read_bytes()
        except OSError:
            return b""
        if not data.startswith(label):
            return b""
        return data[len(label) :]

    def _keep(self, shard: str, number: int, block: bytes) -> None:
        if not self._is_writable:
            return
        path, label = self._slot(shard, number)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(label + block)
        except OSError as error:
            self._is_writable = False
            log.warning(f"Nothing more is cached in {self._folder}: {error.strerror}.")
