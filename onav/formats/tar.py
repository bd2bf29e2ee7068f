"""A tar file as it is written, with its SHA-256. The bytes are those that tarfile would write.

tarfile takes longer to make a header than it takes to copy a frame, so its header is made once
here, and then only filled in.
"""

import hashlib
import os
import sys
import tarfile
from collections.abc import Iterable
from typing import IO

_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_LARGEST_SIZE = 8**11 - 1
_BYTES_PER_WRITE = 1 << 18
"""Small pieces are joined up to this size, which still fits a processor's cache."""
_BYTES_PER_WRITEBACK = 1 << 22


def _header_by_tarfile(name: str, size: int) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = size
    header.mode = 0o444
    header.uname = header.gname = "onav"
    return header.tobuf(tarfile.PAX_FORMAT)


_BLANK = _header_by_tarfile("", 0)
_AFTER_NAME = _BLANK[_NAME.stop : _SIZE.start]
_AFTER_SIZE = _BLANK[_SIZE.stop : _CHECKSUM.start]
_AFTER_CHECKSUM = _BLANK[_CHECKSUM.stop :]
_FIXED_SUM = sum(_AFTER_NAME + _AFTER_SIZE + b" " * 8 + _AFTER_CHECKSUM)


def header_of(name: str, size: int) -> bytes:
    if len(name) > _NAME.stop or not name.isascii() or size > _LARGEST_SIZE:
        return _header_by_tarfile(name, size)
    named = name.encode()
    sized = b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(named + sized))
    padded = named.ljust(_NAME.stop, b"\0")
    return b"".join((padded, _AFTER_NAME, sized, _AFTER_SIZE, checksum, _AFTER_CHECKSUM))


def pieces_of(name: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    """Return a member's header, its content and its padding."""
    return header_of(name, len(data)), data, bytes(-len(data) % tarfile.BLOCKSIZE)


class Tar:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._waiting: list[bytes] = []
        self._written = 0
        self._sha256 = hashlib.sha256()
        self.size = 0

    def write(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._waiting.append(piece)
            self.size += len(piece)
        if self.size - self._written >= _BYTES_PER_WRITE:
            self._flush()

    def _flush(self) -> None:
        data = b"".join(self._waiting)
        self._sha256.update(data)
        self._stream.write(data)
        self._waiting.clear()
        if self._written // _BYTES_PER_WRITEBACK < self.size // _BYTES_PER_WRITEBACK:
            self._begin_writeback()
        self._written = self.size

    def _begin_writeback(self) -> None:
        """Have the disk work while the next samples are made, and not only at the final sync."""
        if sys.platform != "linux":  # macOS has no such call.
            return
        start = (self.size // _BYTES_PER_WRITEBACK - 1) * _BYTES_PER_WRITEBACK
        os.posix_fadvise(self._stream.fileno(), start, _BYTES_PER_WRITEBACK, os.POSIX_FADV_DONTNEED)

    def finish(self) -> str:
        """Write the end of the archive, and return the digest of all of it."""
        end = 2 * tarfile.BLOCKSIZE
        self.write([bytes(end + -(self.size + end) % tarfile.RECORDSIZE)])
        self._flush()
        return self._sha256.hexdigest()
