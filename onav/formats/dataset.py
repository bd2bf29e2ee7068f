"""Reading a packed dataset, and verifying it against its manifest."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from onav.formats.cache import ShardCache
from onav.formats.deferred import Deferred
from onav.formats.inputs import EncoderCard, has_weights, weights_name, weights_path
from onav.formats.manifest import (
    FORMAT,
    INDEX_FILE,
    MANIFEST_FILE,
    TABLE,
    VERSION,
    Entry,
    Manifest,
    fingerprint_of,
)
from onav.formats.npy import view_npy
from onav.jobs.outputs import JOB_FILE
from onav.spec.actions import Action
from onav.spec.recipe import Cache
from onav.spec.streams import HEIGHT, Arrays
from onav.support.components import require_only_onavs_classes
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.files import inside, is_on_hub, refuse_lfs_pointer, write_bytes
from onav.support.json_files import check_versioned, parse_json, read_json
from onav.support.parallel import prefetched
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress
from onav.support.storage import Place, open_storage, place_of
from onav.support.stored_code import require_own_code

_CURE = "Copy the dataset again, or run `onav verify` and then the command that made it."
_READERS = 4
_BYTES_PER_REQUEST = 32 << 20


class Dataset:
    def __init__(self, folder: Place, cache: Cache | None = None, builds: bool = True) -> None:
        """A caller that `builds` nothing from its inputs, and passes them on to nobody, says so."""
        self.folder, self.storage = folder, open_storage(folder)
        self.is_remote = not isinstance(folder, Path)
        path = self.storage.path(MANIFEST_FILE)
        if (data := self._whole(MANIFEST_FILE)) is None:
            raise OnavError(_why_no_dataset(folder))
        content = parse_json(data, dict, path)
        if builds:
            _require_own_code(content.get("inputs"), path, folder)
        self.manifest = check_versioned(content, Manifest, FORMAT, VERSION, path)
        self._streams, self.codecs = self.manifest.arrays, self.manifest.inputs.stored_codecs()
        for name in self.manifest.shards:
            inside(Path(folder), name, path)
        if fingerprint_of(content) != self.manifest.fingerprint:
            raise OnavError(f"{path} was altered after packing. {_CURE}")
        self.entries = self._read_index()
        is_cached = cache and cache.folder and self.is_remote
        self._cache = (
            ShardCache(cache, self.manifest, self.storage) if cache and is_cached else None
        )

    def _whole(self, name: str) -> bytes | None:
        try:
            return self.storage.whole(name)
        except FileNotFoundError:
            return None

    def _read_index(self) -> list[Entry]:
        path, data = self.storage.path(INDEX_FILE), self._whole(INDEX_FILE)
        if data is None or hashlib.sha256(data).hexdigest() != self.manifest.index_sha256:
            raise OnavError(f"{path} is missing or altered. {_CURE}")
        try:
            entries = msgspec.json.Decoder(Entry).decode_lines(data)
        except (ValueError, RecursionError) as error:
            raise OnavError(f"{path} is damaged: {error}.") from None
        for entry in entries:
            card = self.manifest.shards.get(entry.shard)
            if card is None or entry.offset + entry.size > card.size:
                raise OnavError(f"{path}: sample {entry.key} lies in no shard of the manifest.")
        if not entries:
            raise OnavError(f"{self.folder} holds no demonstrations.")
        return entries

    def read(self, entry: Entry) -> Arrays:
        """A sample's arrays, checked against its CRC. They are read-only views of one buffer.

        A demonstration without poses gets NaN for GPS and compass. A stream that is stored once
        for the episode is repeated for each step, and one with a file for each step is `Deferred`.
        """
        data = self._bytes(entry, entry.offset, entry.size, lambda b: zlib.crc32(b) == entry.crc32)
        steps = entry.steps + entry.unread_steps
        try:
            arrays = _decode(data)
            if not entry.has_poses:
                unknown = np.full((steps, 2), np.nan, np.float32)
                arrays |= {"gps": unknown, "compass": unknown[:, 0]}
            for name, declared in self._streams.items():
                if (table := arrays.get(name + TABLE)) is not None:
                    fill = partial(self._fill, entry, name, table)
                    arrays[name] = Deferred.of(fill, len(table), declared)
                elif declared.per == "episode" and name in arrays:
                    arrays[name] = np.broadcast_to(arrays[name], (steps, *declared.shape))
            self._check(arrays, steps)
        except (ValueError, tarfile.TarError) as error:
            raise self._damage(entry, error) from None
        if entry.unread_steps:
            return {name: array[: entry.steps] for name, array in arrays.items()}
        return arrays

    def read_files(self, entry: Entry, table: np.ndarray) -> list[bytes]:
        """Some rows of one of a sample's tables, in one request. Each is offset, size and CRC."""
        rows = table.tolist()
        first, end = rows[0][0], rows[-1][0] + rows[-1][1]
        files: list[bytes] = []

        def is_sound(data: bytes) -> bool:
            files[:] = [data[offset - first : offset - first + size] for offset, size, _ in rows]
            return all(zlib.crc32(file) == row[2] for file, row in zip(files, rows, strict=True))

        self._bytes(entry, first, end - first, is_sound)
        return files

    def _fill(
        self, entry: Entry, name: str, table: np.ndarray, first: int, out: np.ndarray
    ) -> None:
        codec = self.codecs.get(name)
        files = self.read_files(entry, table[first : first + len(out)])
        for step, file in zip(out[:, None], files, strict=True):
            if codec:
                codec.write_step(file, step[0])
            else:
                step[0] = view_npy(file)

    def _bytes(
        self, entry: Entry, offset: int, size: int, is_sound: Callable[[bytes], bool]
    ) -> bytes:
        """A remote read that fails its check is made once more, and past the cache."""
        for afresh in (False, True) if self.is_remote else (False,):
            try:
                if self._cache:
                    data = self._cache.read(entry.shard, offset, size, afresh)
                else:
                    data = self.storage.read(entry.shard, offset, size)
            except FileNotFoundError:
                path = self.storage.path(entry.shard)
                raise OnavError(f"The shard {path} is missing. {_CURE}") from None
            if len(data) == size and is_sound(data):
                return data
        raise self._damage(entry, "it is cut short" if len(data) < size else "wrong checksum")

    def _damage(self, entry: Entry, cause: object) -> OnavError:
        fault = "has changed or is damaged" if self.is_remote else "is damaged"
        path = self.storage.path(entry.shard)
        return OnavError(f"The shard {path} {fault} at sample {entry.key} ({cause}). {_CURE}")

    def _check(self, arrays: Arrays, steps: int) -> None:
        shapes = {"actions": (), "labels": (), "gps": (2,), "compass": ()}
        if HEIGHT in arrays:
            shapes[HEIGHT] = ()
        for name, shape in (
            shapes | {k: stream.shape for k, stream in self._streams.items()}
        ).items():
            if name not in arrays or arrays[name].shape != (steps, *shape):
                raise ValueError(f"{name} does not have the shape {(steps, *shape)}")
        for name in ("actions", "labels"):
            if arrays[name].min() < 0 or arrays[name].max() >= len(Action):
                raise ValueError(f"{name} holds an unknown action")

    def encoder_weights(self, card: EncoderCard) -> bytes:
        name = weights_name(card)
        data = self._whole(name) or b""
        if not hashlib.sha256(data).hexdigest().startswith(str(card.weights)):
            raise OnavError(f"{self.storage.path(name)} is missing or altered. Copy it again.")
        return data

    def copy_encoder_weights(self, target: Path) -> None:
        for card in self.manifest.inputs.encoders.values():
            if card.weights and not has_weights(target, card):
                write_bytes(weights_path(target, card), self.encoder_weights(card))


def _require_own_code(inputs: object, manifest: str, folder: Place) -> None:
    if is_on_hub(folder):
        require_only_onavs_classes(inputs, folder)
    else:
        require_own_code(inputs, manifest, folder if isinstance(folder, Path) else None)


def _why_no_dataset(folder: Place) -> str:
    if not isinstance(folder, Path):
        return (
            f"There is no packed dataset at {folder}: it has no {MANIFEST_FILE}. If `onav record` "
            f"wrote it, its dataset is {folder}/rendered."
        )
    job = read_json(folder / JOB_FILE, dict) if (folder / JOB_FILE).is_file() else {}
    if job.get("command") == "DemonstrationWriter":
        return f"{folder} was cut off. Open a DemonstrationWriter on it again to complete it."
    if (folder / "rendered" / MANIFEST_FILE).is_file():
        return f"{folder} holds demonstrations. Their dataset is {folder / 'rendered'}."
    if "inputs" in job:
        return f"{folder} is not completely packed. Run its command again, with all its parts."
    if (folder.absolute().parent / MANIFEST_FILE).is_file():
        return f"There is no packed dataset at {folder}. Name the folder that holds it."
    return f"There is no packed dataset at {folder}. Make one with `onav pack`."


def _decode(data: bytes) -> Arrays:
    """What webdataset would decode, without its three copies of every byte."""
    with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
        return {
            member.name.partition(".")[2].removesuffix(".npy"): view_npy(data, member.offset_data)
            for member in tar
            if member.name.endswith(".npy")
        }


def _size_problem(dataset: Dataset, shard: str) -> str | None:
    path, expected = dataset.storage.path(shard), dataset.manifest.shards[shard].size
    try:
        size = dataset.storage.size(shard)
    except FileNotFoundError:
        return f"{path} is missing"
    if size != expected:
        refuse_lfs_pointer(Path(path))
        fault = "truncated" if size < expected else "altered"
        return f"{path} is {fault}: it has {size:,} bytes and should have {expected:,}"
    return None


def _content_problem(dataset: Dataset, shard: str) -> str | None:
    path, card = dataset.storage.path(shard), dataset.manifest.shards[shard]
    if problem := _size_problem(dataset, shard):
        return problem
    if dataset.is_remote:
        running = hashlib.sha256()
        for offset in range(0, card.size, _BYTES_PER_REQUEST):
            running.update(dataset.storage.read(shard, offset, _BYTES_PER_REQUEST))
        digest = running.hexdigest()
    else:
        digest = file_digest(Path(path), reread=True)
    return f"{path} is altered" if digest != card.sha256 else None


def _refuse(dataset: Dataset, problems: list[str | None]) -> None:
    if any(problems):
        raise OnavError(
            f"{dataset.folder} is damaged. Copy these files again, or run the command that made it "
            "again, which remakes only them:"
            + "".join(f"\n  {problem}" for problem in problems if problem)
        )


def verify_sizes(dataset: Dataset) -> None:
    """The check that is quick enough to make before every run."""
    check, readers = partial(_size_problem, dataset), 4 * _READERS * dataset.is_remote
    _refuse(dataset, list(prefetched(check, dataset.manifest.shards, readers)))


@restores_process_state
def verify(folder: str | Path) -> None:
    """Check every byte of a packed dataset.

    Raises OnavError, naming each damaged file, if there is one.

    Args:
        folder: A packed dataset, or its URL.
    """
    dataset = Dataset(place_of(folder), builds=False)
    problems = []
    shards = dataset.manifest.shards
    with Progress("verify", len(shards)) as progress:
        for problem in prefetched(partial(_content_problem, dataset), shards, _READERS):
            problems.append(problem)
            progress.advance()
    for card in (card for card in dataset.manifest.inputs.encoders.values() if card.weights):
        if isinstance(dataset.folder, str):
            dataset.encoder_weights(card)
        elif not has_weights(dataset.folder, card, reread=True):
            problems.append(f"{weights_path(dataset.folder, card)} is missing or altered")
    _refuse(dataset, problems)
