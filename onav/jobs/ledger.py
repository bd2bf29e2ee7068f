"""The pieces of a job that are done. A piece counts only while its files are as it wrote them."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from onav.jobs.outputs import WORK_FOLDER, Output
from onav.support.digests import file_digest
from onav.support.errors import OnavError, log
from onav.support.files import locked, write_bytes
from onav.support.fingerprints import fingerprint
from onav.support.progress import waiting_for

T = TypeVar("T")
_WHOLE = "whole"


class _Receipt(msgspec.Struct):
    result: msgspec.Raw
    files: dict[str, str | None]
    """Each file's SHA-256. Release 1 kept the result alone."""
    checksum: str | None

    @property
    def expected_checksum(self) -> str:
        return hashlib.sha256(bytes(self.result) + fingerprint(self.files).encode()).hexdigest()


class Ledger(Generic[T]):
    def __init__(
        self,
        output: Output,
        pieces: Mapping[str, Sequence[str]],
        shape: type[T],
        final_files: Sequence[str],
        listed_digests: Callable[[Path], Mapping[str, str]] = lambda folder: {},
    ) -> None:
        """Each piece may write the files that `pieces` has for it, and has a result of `shape`.

        The last of `final_files` marks the folder as complete. `listed_digests` reads those that
        the final files hold, which is all there is to check a folder of release 1 against.
        """
        self._output, self._folder, self._shape = output, output.folder, shape
        self._pieces, self._final_files = pieces, final_files
        self._listed = cache(lambda: listed_digests(self._folder))

    def keep(self, piece: str, result: bytes) -> None:
        names = self._final_files if piece == _WHOLE else self._pieces[piece]
        written = (name for name in names if (self._folder / name).is_file())
        receipt = _Receipt(
            msgspec.Raw(result), {n: file_digest(self._folder / n) for n in written}, None
        )
        receipt.checksum = receipt.expected_checksum
        write_bytes(self._path(piece), msgspec.json.encode(receipt))

    def results(self) -> Iterator[T]:
        for piece in self._pieces:
            receipt = self._receipt(piece)
            assert receipt is not None
            yield msgspec.json.decode(receipt.result, type=self._shape)

    def kept_result(self, piece: str) -> T | None:
        receipt = self._receipt(piece)
        return msgspec.json.decode(receipt.result, type=self._shape) if receipt else None

    def is_begun(self, piece: str) -> bool:
        return self._path(piece).exists() or (self._folder / self._final_files[-1]).exists()

    def carry_out(
        self,
        do: Callable[[list[str]], None],
        write_final_files: Callable[[], None],
        share: Collection[str] | None = None,
        again: Collection[str] = (),
    ) -> bool:
        """Have `do` keep the pieces of `share` that are not done. Returns whether all now are.

        The pieces in `again` are done once more, although they have been kept.
        """
        worked = False
        while True:
            waiting = self._waiting(self._pieces if share is None else share, announce=True)
            if not worked:
                waiting += [piece for piece in again if piece not in waiting]
            if waiting:
                do(waiting)
            with locked(self._folder / ".lock"):
                self._listed.cache_clear()
                if not all(map(self.is_begun, self._pieces)) or self._waiting(self._pieces):
                    if share is None or self._waiting(share):
                        raise OnavError(f"Files in {self._folder} changed while they were written.")
                    return False
                if self._is_complete():
                    if not (worked or waiting):
                        log.info(f"{self._folder} was already complete, so nothing is done again.")
                    self._output.remove_drafts()
                    return True
                self._complete(write_final_files)
                worked = True

    def _complete(self, write_final_files: Callable[[], None]) -> None:
        (self._folder / self._final_files[-1]).unlink(missing_ok=True)
        if all(map(self._receipt, self._pieces)):
            write_final_files()
            self.keep(_WHOLE, self._state())
            self._listed.cache_clear()
        else:
            log.warning(f"{self._folder} cannot be mended piece by piece, so all is done again.")

    def _path(self, piece: str) -> Path:
        return self._folder / WORK_FOLDER / f"{piece}.json"

    def _receipt(self, piece: str) -> _Receipt | None:
        with suppress(OSError, ValueError):
            data = self._path(piece).read_bytes()
            with suppress(msgspec.ValidationError):
                receipt = msgspec.json.decode(data, type=_Receipt)
                return receipt if receipt.checksum == receipt.expected_checksum else None
            if piece != _WHOLE and b'"checksum"' not in data and b'"files"' not in data:
                msgspec.json.decode(data, type=self._shape)
                return _Receipt(msgspec.Raw(data), self._as_listed(self._pieces[piece]), None)
        return None

    def _as_listed(self, names: Sequence[str]) -> dict[str, str | None]:
        return {name: self._listed().get(name) for name in names}

    def _damaged(self, files: Mapping[str, str | None]) -> list[Path]:
        paths = {self._folder / name: digest for name, digest in files.items()}
        return [
            p
            for p, was in paths.items()
            if not p.is_file() or was not in (None, was and file_digest(p))
        ]

    @property
    def _is_finished_without_receipts(self) -> bool:
        """Release 1 deleted them at the end, and so does a copy that leaves out hidden files."""
        return (self._folder / self._final_files[-1]).exists() and not self._path(_WHOLE).exists()

    def _waiting(self, pieces: Collection[str], announce: bool = False) -> list[str]:
        waiting = []
        with waiting_for(f"checksums of the files in {self._folder}, which are then remembered"):
            for piece in pieces:
                receipt = self._receipt(piece)
                if receipt or self._is_finished_without_receipts:
                    files = receipt.files if receipt else self._as_listed(self._pieces[piece])
                    if not (damaged := self._damaged(files)):
                        continue
                    if announce:
                        log.warning(f"{damaged[0]} is missing or altered, so it is made again.")
                waiting.append(piece)
        return waiting

    def _state(self) -> bytes:
        receipts = map(self._receipt, self._pieces)
        return msgspec.json.encode(fingerprint([r and r.checksum for r in receipts]))

    def _is_complete(self) -> bool:
        if self._is_finished_without_receipts:
            return not self._damaged(self._as_listed([*self._final_files, *self._listed()]))
        whole = self._receipt(_WHOLE)
        if whole is None or bytes(whole.result) != self._state():
            return False
        for path in (damaged := self._damaged(whole.files)):
            log.warning(f"{path} is missing or altered, so it is made again.")
        return not damaged
