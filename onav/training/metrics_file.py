"""metrics.jsonl: a line for each optimizer step, once, however often the run was resumed."""

import os
from pathlib import Path
from typing import Any

import msgspec

from onav.support.files import write_bytes


class _Line(msgspec.Struct):
    step: int


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Drops the lines of later steps, which will be trained again."""
        kept = []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                if msgspec.json.decode(line, type=_Line).step <= resumed_step:
                    kept.append(line + b"\n")
            except ValueError:
                continue  # A kill cut it short.
        write_bytes(path, b"".join(kept))
        self._path = path

    def append(self, metrics: dict[str, Any]) -> None:
        with self._path.open("ab") as stream:
            stream.write(msgspec.json.encode(metrics) + b"\n")

    def sync(self) -> None:
        """Before a checkpoint, so that none is ever ahead of its lines."""
        with self._path.open("ab") as stream:
            os.fsync(stream.fileno())
