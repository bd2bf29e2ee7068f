"""Reading a packed dataset, and verifying it against its manifest."""

import io
import math
import tarfile
import zlib
from pathlib import Path

import numpy as np

from onav.data.inputs import has_weights, weights_path
from onav.data.manifest import (
    FORMAT,
    INDEX_FILE,
    MANIFEST_FILE,
    VERSION,
    Entry,
    Manifest,
    ShardCard,
    fingerprint_of,
)
from onav.spec.actions import Action
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.files import inside, local_path, refuse_lfs_pointer
from onav.support.fingerprints import file_sha256
from onav.support.json_files import check_versioned, read_json, read_json_lines
from onav.support.outputs import JOB_FILE
from onav.support.parallel import prefetched
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress

_NPY_HEADER_BYTES = 1024
_CURE = "Copy the dataset again, or run `onav verify` and then the command that made it."


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST_FILE
        if not path.is_file():
            raise OnavError(_why_no_dataset(folder))
        content = read_json(path, dict)
        self.manifest = check_versioned(content, Manifest, FORMAT, VERSION, path)
        self._streams = self.manifest.arrays
        self.shard_paths = {name: inside(folder, name, path) for name in self.manifest.shards}
        if fingerprint_of(content) != self.manifest.fingerprint:
            raise OnavError(f"{path} was altered after packing. {_CURE}")
        index = folder / INDEX_FILE
        if not index.is_file() or file_sha256(index) != self.manifest.index_sha256:
            raise OnavError(f"{index} is missing or altered. {_CURE}")
        self.entries = read_json_lines(index, Entry)
        for entry in self.entries:
            card = self.manifest.shards.get(entry.shard)
            if card is None or entry.offset + entry.size > card.size:
                raise OnavError(f"{index}: sample {entry.key} lies in no shard of the manifest.")
        if not self.entries:
            raise OnavError(f"{folder} holds no demonstrations.")

    def read(self, entry: Entry) -> dict[str, np.ndarray]:
        """A sample's arrays, checked against its CRC. They are read-only views of one buffer.

        A demonstration without poses gets NaN for GPS and compass. A stream that is stored once
        for the episode is repeated for each step.
        """
        path = self.shard_paths[entry.shard]
        try:
            with path.open("rb") as stream:
                stream.seek(entry.offset)
                data = stream.read(entry.size)
        except FileNotFoundError:
            raise OnavError(f"The shard {path} is missing. {_CURE}") from None
        try:
            if len(data) != entry.size or zlib.crc32(data) != entry.crc32:
                raise ValueError("it is cut short" if len(data) < entry.size else "wrong checksum")
            arrays = _decode(data)
            if not entry.has_poses:
                unknown = np.full((entry.steps, 2), np.nan, np.float32)
                arrays |= {"gps": unknown, "compass": unknown[:, 0]}
            for name, declared in self._streams.items():
                if declared.per == "episode" and name in arrays:
                    arrays[name] = np.broadcast_to(arrays[name], (entry.steps, *declared.shape))
            self._check(arrays, entry.steps)
        except (ValueError, tarfile.TarError) as error:
            raise OnavError(
                f"The shard {path} is damaged at sample {entry.key} ({error}). {_CURE}"
            ) from None
        return arrays

    def _check(self, arrays: dict[str, np.ndarray], steps: int) -> None:
        shapes = {"actions": (), "labels": (), "gps": (2,), "compass": ()}
        for name, shape in (
            shapes | {k: stream.shape for k, stream in self._streams.items()}
        ).items():
            if name not in arrays or arrays[name].shape != (steps, *shape):
                raise ValueError(f"{name} does not have the shape {(steps, *shape)}")
        for name in ("actions", "labels"):
            if arrays[name].min() < 0 or arrays[name].max() >= len(Action):
                raise ValueError(f"{name} holds an unknown action")


def _why_no_dataset(folder: Path) -> str:
    job = read_json(folder / JOB_FILE, dict) if (folder / JOB_FILE).is_file() else {}
    if job.get("command") == "DemonstrationWriter":
        return f"{folder} was cut off. Open a DemonstrationWriter on it again to complete it."
    if "inputs" in job:
        return f"{folder} is not completely packed. Run its command again, with all its parts."
    if (folder.absolute().parent / MANIFEST_FILE).is_file():
        return f"There is no packed dataset at {folder}. Name the folder that holds it."
    return f"There is no packed dataset at {folder}. Make one with `onav pack`."


def _decode(data: bytes) -> dict[str, np.ndarray]:
    """What webdataset would decode, without its three copies of every byte."""
    arrays = {}
    with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
        for member in tar:
            if not member.name.endswith(".npy"):
                continue
            start = member.offset_data
            header = io.BytesIO(data[start : start + _NPY_HEADER_BYTES])
            np.lib.format.read_magic(header)
            shape, transposed, dtype = np.lib.format.read_array_header_1_0(header)
            if transposed or dtype.kind not in "uif":
                raise ValueError(f"{member.name} is not a plain array of numbers")
            flat = np.frombuffer(data, dtype, math.prod(shape), start + header.tell())
            arrays[member.name.split(".")[1]] = flat.reshape(shape)
    return arrays


_READERS = 4


def _size_problem(path: Path, card: ShardCard) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    size = path.stat().st_size
    if size != card.size:
        refuse_lfs_pointer(path)
        fault = "truncated" if size < card.size else "altered"
        return f"{path} is {fault}: it has {size:,} bytes and should have {card.size:,}"
    return None


def _refuse(dataset: Dataset, problems: list[str | None]) -> None:
    if any(problems):
        raise OnavError(
            f"{dataset.folder} is damaged. Copy these files again, or run the command that made it "
            "again, which remakes only them:"
            + "".join(f"\n  {problem}" for problem in problems if problem)
        )


def verify_sizes(dataset: Dataset) -> None:
    """The check that is quick enough to make before every run."""
    shards = dataset.manifest.shards.items()
    _refuse(dataset, [_size_problem(dataset.shard_paths[name], card) for name, card in shards])


@restores_process_state
def verify(folder: str | Path) -> None:
    """Check every byte of a packed dataset.

    Raises OnavError, naming each damaged file, if there is one.

    Args:
        folder: A packed dataset.
    """
    dataset = Dataset(local_path(folder))

    def shard_problem(name: str) -> str | None:
        path, card = dataset.shard_paths[name], dataset.manifest.shards[name]
        return _size_problem(path, card) or (
            f"{path} is altered" if file_digest(path, reread=True) != card.sha256 else None
        )

    problems = []
    with Progress("verify", len(dataset.shard_paths)) as progress:
        for problem in prefetched(shard_problem, dataset.shard_paths, _READERS):
            problems.append(problem)
            progress.advance()
    for card in dataset.manifest.inputs.encoders.values():
        path = weights_path(dataset.folder, card)
        if card.weights and not has_weights(dataset.folder, card, reread=True):
            problems.append(f"{path} is missing or altered")
    _refuse(dataset, problems)
