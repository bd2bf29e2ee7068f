"""The pieces of a job that are done. A piece counts only while its files are as it wrote them."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from onav.formats.migrate import is_bare_result
from onav.jobs.outputs import WORK_FOLDER, Output
from onav.support.digests import file_digest
from onav.support.errors import OnavError, log
from onav.support.files import locked, write_bytes
from onav.support.fingerprints import fingerprint
from onav.support.progress import waiting_for

T = TypeVar("T")
_WHOLE = "whole"
"""The final files have a receipt under this name. Its result identifies all the other receipts."""


class _Receipt(msgspec.Struct):
    """A piece's result as JSON, the SHA-256 of each of its files, and a checksum of both."""

    result: msgspec.Raw
    files: dict[str, str | None]
    checksum: str | None

    @property
    def expected_checksum(self) -> str:
        return hashlib.sha256(bytes(self.result) + fingerprint(self.files).encode()).hexdigest()


class Ledger(Generic[T]):
    """Keeps a receipt for each finished piece of a job, so that a rerun does only the others.

    Args:
        output: The job's folder.
        pieces: The name of each piece, with the files that it may write.
        shape: The type of a piece's result.
        final_files: The files that are written from all the results. The last of them marks the
            folder as complete.
        listed_digests: Reads any digests that a folder's final files hold. A folder that has no
            receipts is checked against those.
    """

    def __init__(
        self,
        output: Output,
        pieces: Mapping[str, Sequence[str]],
        shape: type[T],
        final_files: Sequence[str],
        listed_digests: Callable[[Path], Mapping[str, str]] = lambda folder: {},
    ) -> None:
        self._output = output
        self._folder = output.folder
        self._pieces = pieces
        self._shape = shape
        self._final_files = final_files
        self._marker = self._folder / final_files[-1]
        self._listed = cache(lambda: listed_digests(self._folder))

    def keep(self, piece: str, result: bytes) -> None:
        """Record that a piece is done, with its result as JSON."""
        self._write_receipt(piece, result, self._pieces[piece])

    def restate(self, piece: str, result: bytes) -> None:
        """Replace the result of a piece that was kept. Its files must stay as they were then."""
        receipt = self._receipt(piece)
        assert receipt is not None
        receipt.result = msgspec.Raw(result)
        receipt.checksum = receipt.expected_checksum
        write_bytes(self._path(piece), msgspec.json.encode(receipt))

    def results(self) -> Iterator[T]:
        """Yield every piece's result in order. All must have been kept."""
        for piece in self._pieces:
            receipt = self._receipt(piece)
            assert receipt is not None
            yield msgspec.json.decode(receipt.result, type=self._shape)

    def kept_result(self, piece: str) -> T | None:
        receipt = self._receipt(piece)
        if receipt is None:
            return None
        return msgspec.json.decode(receipt.result, type=self._shape)

    def is_begun(self, piece: str) -> bool:
        """Return True if the piece was ever finished, even if its files were damaged since."""
        return self._path(piece).exists() or self._marker.exists()

    def carry_out(
        self,
        do: Callable[[list[str]], None],
        write_final_files: Callable[[], None],
        share: Collection[str] | None = None,
        again: Collection[str] = (),
    ) -> bool:
        """Do what is left to do, and return True if the folder is then complete.

        Args:
            do: It does the named pieces, and calls `keep` for each.
            write_final_files: It is called once every piece is done.
            share: The pieces that this process is to do. By default it does all.
            again: Pieces to do once more, although they have been kept.
        """
        own = self._pieces if share is None else share
        has_worked = False
        while True:
            waiting = self._undone(own, warn=True)
            waiting += [piece for piece in again if piece not in waiting]
            again = ()
            if waiting:
                do(waiting)
                has_worked = True
            with locked(self._folder / ".lock"):
                self._listed.cache_clear()
                if not all(map(self.is_begun, self._pieces)) or self._undone(self._pieces):
                    if share is None or self._undone(share):
                        raise OnavError(f"Files in {self._folder} changed while they were written.")
                    return False
                if self._is_complete():
                    if not has_worked:
                        log.info(f"{self._folder} was already complete, so nothing is done again.")
                    self._output.remove_drafts()
                    return True
                self._complete(write_final_files)
                has_worked = True

    def _complete(self, write_final_files: Callable[[], None]) -> None:
        if self._is_finished_without_receipts:
            # This completes nothing, and only keeps the digests of the files that are replaced.
            self._write_receipt(_WHOLE, b"null", self._final_files)
        self._marker.unlink(missing_ok=True)
        if all(map(self._receipt, self._pieces)):
            write_final_files()
            self._write_receipt(_WHOLE, self._digest_of_receipts(), self._final_files)
            self._listed.cache_clear()
        else:
            log.warning(f"{self._folder} cannot be mended piece by piece, so all is done again.")

    def _is_complete(self) -> bool:
        if self._is_finished_without_receipts:
            return not self._damaged(self._as_listed([*self._final_files, *self._listed()]))
        whole = self._receipt(_WHOLE)
        if whole is None or bytes(whole.result) != self._digest_of_receipts():
            return False
        damaged = self._damaged(whole.files)
        for path in damaged:
            log.warning(f"{path} is missing or altered, so it is made again.")
        return not damaged

    def _undone(self, pieces: Iterable[str], warn: bool = False) -> list[str]:
        """Return the pieces that were never finished, or whose files are damaged."""
        undone = []
        with waiting_for(f"checksums of the files in {self._folder}, which are then remembered"):
            for piece in pieces:
                files = self._expected_files(piece)
                damaged = self._damaged(files or {})
                if damaged and warn:
                    log.warning(f"{damaged[0]} is missing or altered, so it is made again.")
                if damaged or files is None:
                    undone.append(piece)
        return undone

    def _expected_files(self, piece: str) -> dict[str, str | None] | None:
        """Return a finished piece's files with any known digests, or None for another piece."""
        receipt = self._receipt(piece)
        if receipt:
            return receipt.files
        if self._is_finished_without_receipts:
            return self._as_listed(self._pieces[piece])
        return None

    @property
    def _is_finished_without_receipts(self) -> bool:
        """Return True for a finished folder such as a copy that left out the hidden files."""
        return self._marker.exists() and not self._path(_WHOLE).exists()

    def _as_listed(self, names: Sequence[str]) -> dict[str, str | None]:
        return {name: self._listed().get(name) for name in names}

    def _damaged(self, files: Mapping[str, str | None]) -> list[Path]:
        damaged = []
        for name, expected in files.items():
            path = self._folder / name
            if not path.is_file() or (expected is not None and file_digest(path) != expected):
                damaged.append(path)
        return damaged

    def _path(self, piece: str) -> Path:
        return self._folder / WORK_FOLDER / f"{piece}.json"

    def _write_receipt(self, piece: str, result: bytes, names: Sequence[str]) -> None:
        receipt = _Receipt(msgspec.Raw(result), files={}, checksum=None)
        for name in names:
            if (self._folder / name).is_file():
                receipt.files[name] = file_digest(self._folder / name)
        receipt.checksum = receipt.expected_checksum
        write_bytes(self._path(piece), msgspec.json.encode(receipt))

    def _receipt(self, piece: str) -> _Receipt | None:
        """Return a piece's receipt, or None if that is missing or damaged."""
        try:
            data = self._path(piece).read_bytes()
            if piece != _WHOLE and is_bare_result(data):
                msgspec.json.decode(data, type=self._shape)
                return _Receipt(msgspec.Raw(data), self._as_listed(self._pieces[piece]), None)
            receipt = msgspec.json.decode(data, type=_Receipt)
        except (OSError, ValueError):
            return None
        return receipt if receipt.checksum == receipt.expected_checksum else None

    def _digest_of_receipts(self) -> bytes:
        receipts = map(self._receipt, self._pieces)
        checksums = [receipt.checksum if receipt else None for receipt in receipts]
        return msgspec.json.encode(fingerprint(checksums))
