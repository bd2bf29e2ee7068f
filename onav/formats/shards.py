"""One demonstration as it is stored, and writing a shard of them."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
import webdataset

from onav.formats.manifest import TABLE, Entry, ShardCard, WrittenShard, shard_name
from onav.spec.actions import Action, inflections
from onav.spec.streams import HEIGHT
from onav.support.digests import remember_written
from onav.support.files import atomic_file

_OWNER = "onav"


@dataclass(frozen=True)
class Sample:
    scene: str
    episode_id: str
    goal: str
    arrays: dict[str, np.ndarray]
    """actions, labels, any gps and compass, then streams and targets: [T, ...], or [1, ...] if
    one is per episode."""
    success: bool | None = None
    drift: float | None = None
    files: Mapping[str, Sequence[bytes]] = field(default_factory=dict)
    """What is stored as a file for each step, by a name such as rgb.jpg."""


def step_arrays(
    actions: np.ndarray, labels: np.ndarray, gps: np.ndarray, compass: np.ndarray
) -> dict[str, np.ndarray]:
    """The arrays that every sample has, in their stored types."""
    arrays: dict[str, np.ndarray] = {
        "actions": actions.astype(np.int8),
        "labels": labels.astype(np.int8),
        "gps": gps.astype(np.float32),
        "compass": compass.astype(np.float32),
    }
    for name in ("gps", "compass"):
        if len(faults := np.argwhere(~np.isfinite(arrays[name]))):
            raise ValueError(f"its {name} is not finite at step {faults[0][0]}")
    return arrays


class _Checksums:
    """A file that keeps checksums of what passes through, so nothing is read back."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.sha256 = hashlib.sha256()
        self.crc32 = 0
        self.size = 0

    def write(self, data: bytes) -> None:
        self._stream.write(data)
        self.sha256.update(data)
        self.crc32 = zlib.crc32(data, self.crc32)
        self.size += len(data)

    def tell(self) -> int:
        return self.size


class _TarWriter(webdataset.TarWriter):
    @staticmethod
    def tarmode(fileobj: object, compress: object = None) -> str:
        """The default stream mode holds back part of each sample, which would blur checksums."""
        return "w"


def _write_files(
    tar: _TarWriter, checked: _Checksums, key: str, files: Mapping[str, Sequence[bytes]]
) -> dict[str, np.ndarray]:
    """One stream's files follow each other, so a window is one range. Returns their tables."""
    tables = {}
    for member, contents in files.items():
        (name, _, extension), rows = member.partition("."), []
        for step, data in enumerate(contents):
            header = tarfile.TarInfo(f"{key}.{name}.{step:05d}.{extension}")
            header.size, header.mode = len(data), tar.mode
            header.uname = header.gname = _OWNER
            tar.tarstream.addfile(header, io.BytesIO(data))  # `write` would gzip a .gz again.
            padded = len(data) + -len(data) % tarfile.BLOCKSIZE
            rows.append((checked.size - padded, len(data), zlib.crc32(data)))
        tables[name + TABLE] = np.array(rows, np.int64)
    return tables


def write_shard(folder: Path, number: str, samples: Iterable[Sample]) -> WrittenShard:
    name = shard_name(number)
    entries: list[Entry] = []
    with atomic_file(folder / name) as stream:
        checked = _Checksums(stream)
        with _TarWriter(checked, mtime=0, user=_OWNER, group=_OWNER) as tar:
            for sample in samples:
                # WebDataset ends a key at its first dot, so no name of the user's goes into it.
                key = f"{number}-{len(entries):05d}"
                tables = _write_files(tar, checked, key, sample.files)
                offset, checked.crc32 = checked.size, 0
                about = {
                    "scene": sample.scene,
                    "episode_id": sample.episode_id,
                    "goal": sample.goal,
                }
                arrays = {
                    f"{k}.npy": np.ascontiguousarray(v) for k, v in (sample.arrays | tables).items()
                }
                tar.write({"__key__": key, "json": about, **arrays})
                actions, labels = sample.arrays["actions"], sample.arrays["labels"]
                entries.append(
                    Entry(
                        key=key,
                        shard=name,
                        offset=offset,
                        size=checked.size - offset,
                        crc32=checked.crc32,
                        steps=len(actions),
                        label_counts=tuple(np.bincount(labels, minlength=len(Action)).tolist()),
                        inflections=int(inflections(actions, labels).sum()),
                        success=sample.success,
                        drift=sample.drift,
                        has_poses="gps" in sample.arrays,
                        changes_floor=HEIGHT in sample.arrays,
                        scene=sample.scene,
                        episode_id=sample.episode_id,
                        goal=sample.goal,
                    )
                )
    if not entries:
        (folder / name).unlink()
        return WrittenShard({}, [])
    remember_written(folder / name, checked.sha256.hexdigest())
    return WrittenShard({name: ShardCard(checked.size, checked.sha256.hexdigest())}, entries)
