"""The reader of packed datasets, and their checks against the manifest."""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from onav.formats.cache import ShardCache
from onav.formats.deferred import Deferred
from onav.formats.inputs import EncoderCard, has_weights, weights_name, weights_path
from onav.formats.manifest import (
    DISTANCES,
    FORMAT,
    INDEX_FILE,
    MANIFEST_FILE,
    PROBABILITIES,
    TABLE,
    VERSION,
    Entry,
    Manifest,
    fingerprint_of,
)
from onav.formats.npy import view_npy
from onav.jobs.outputs import JOB_FILE
from onav.spec.action_space import DiscreteActions
from onav.spec.actions import Action
from onav.spec.goal_names import NO_GOAL
from onav.spec.recipe import Cache
from onav.spec.streams import HEIGHT, LABEL_STREAMS, VELOCITIES, Arrays
from onav.support.components import require_only_onavs_classes
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.files import inside, is_on_hub, refuse_lfs_pointer, write_bytes
from onav.support.json_files import check_versioned, parse_json, read_json
from onav.support.parallel import prefetched
from onav.support.process_state import public_function
from onav.support.progress import Progress
from onav.support.storage import Place, open_storage, place_of
from onav.support.stored_code import require_own_code

_CURE = "Copy the dataset again, or run `onav verify` and then the command that made it."
_OPTIONAL: dict[str, tuple[int, ...]] = {
    HEIGHT: (),
    VELOCITIES: (3,),
    PROBABILITIES: (len(Action),),
    DISTANCES: (),
}
"""The shape of a step in each of the arrays that only some samples have."""
_READERS = 4
_SIZE_REQUESTS = 16
_BYTES_PER_REQUEST = 32 << 20


class Dataset:
    """A packed dataset, in a folder or at a URL. Any number of threads may read it at once."""

    def __init__(self, folder: Place, cache: Cache | None = None, builds: bool = True) -> None:
        """Read the manifest and the index.

        With `builds` False, the classes that the dataset names are not vetted. The caller must then
        build nothing from its inputs, and pass them on to nobody.
        """
        self.folder = folder
        self.storage = open_storage(folder)
        self.is_remote = not isinstance(folder, Path)
        self.manifest = self._read_manifest(builds)
        self.entries = self._read_index()
        self.codecs = self.manifest.inputs.stored_codecs()
        self._streams = self.manifest.arrays
        self._action = DiscreteActions.stream
        self._cache = None
        if self.is_remote and cache and cache.folder:
            self._cache = ShardCache(cache, self.manifest, self.storage)

    def _whole(self, name: str) -> bytes | None:
        try:
            return self.storage.whole(name)
        except FileNotFoundError:
            return None

    def _read_manifest(self, builds: bool) -> Manifest:
        path = self.storage.path(MANIFEST_FILE)
        data = self._whole(MANIFEST_FILE)
        if data is None:
            raise OnavError(_why_no_dataset(self.folder))
        content = parse_json(data, dict, path)
        if builds:
            _require_own_code(content.get("inputs"), path, self.folder)
        manifest = check_versioned(content, Manifest, FORMAT, VERSION, path)
        for name in manifest.shards:
            inside(Path(self.folder), name, path)
        if fingerprint_of(content) != manifest.fingerprint:
            raise OnavError(f"{path} was altered after packing. {_CURE}")
        return manifest

    def _read_index(self) -> list[Entry]:
        path = self.storage.path(INDEX_FILE)
        data = self._whole(INDEX_FILE)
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
        """Return a sample's arrays, checked against its CRC, as read-only views of one buffer.

        A demonstration without poses gets NaN for GPS and compass. One without actions gets
        MOVE_FORWARD for them, and last a STOP if it has a goal. A stream that is stored once for
        the episode is repeated for each step, and one with a file for each step is `Deferred`.
        """

        def is_sound(data: bytes) -> bool:
            return zlib.crc32(data) == entry.crc32

        data = self._read_range(entry, entry.offset, entry.size, is_sound)
        steps = entry.steps + entry.unread_steps
        try:
            arrays = _decode(data)
            self._expand(arrays, entry, steps)
            self._check(arrays, steps)
        except (ValueError, tarfile.TarError) as error:
            raise self._damage(entry, error) from None
        if entry.unread_steps:
            return {name: array[: entry.steps] for name, array in arrays.items()}
        return arrays

    def _expand(self, arrays: Arrays, entry: Entry, steps: int) -> None:
        """Give every stream a row for each step, however it is stored."""
        if not entry.has_poses:
            arrays["gps"] = np.full((steps, 2), np.nan, np.float32)
            arrays["compass"] = np.full(steps, np.nan, np.float32)
        if not entry.has_actions:
            going_on = np.full(steps, Action.MOVE_FORWARD, np.int8)
            if entry.goal != NO_GOAL:
                going_on[-1] = Action.STOP
            arrays |= dict.fromkeys(LABEL_STREAMS, going_on)
        for name, stream in self._streams.items():
            table = arrays.get(name + TABLE)
            if table is not None:
                fill = partial(self._fill, entry, name, table)
                arrays[name] = Deferred.of(fill, len(table), stream)
            elif stream.per == "episode" and name in arrays:
                arrays[name] = np.broadcast_to(arrays[name], (steps, *stream.shape))

    def read_files(self, entry: Entry, table: np.ndarray) -> list[bytes]:
        """Read, in one request, the files that some rows of one of a sample's tables list."""
        offsets, sizes, checksums = table.T.tolist()
        first = offsets[0]
        spans = [
            slice(offset - first, offset - first + size)
            for offset, size in zip(offsets, sizes, strict=True)
        ]

        def is_sound(data: bytes) -> bool:
            view = memoryview(data)
            return [zlib.crc32(view[span]) for span in spans] == checksums

        data = self._read_range(entry, first, spans[-1].stop, is_sound)
        return [data[span] for span in spans]

    def _fill(
        self, entry: Entry, name: str, table: np.ndarray, first: int, out: np.ndarray
    ) -> None:
        """Decode the files of a stream's steps, from the step `first` on, into `out`."""
        codec = self.codecs.get(name)
        files = self.read_files(entry, table[first : first + len(out)])
        for step, file in enumerate(files):
            if codec:
                codec.write_step(file, out[step])
            else:
                out[step] = view_npy(file)

    def _read_range(
        self, entry: Entry, offset: int, size: int, is_sound: Callable[[bytes], bool]
    ) -> bytes:
        """Read and check bytes of a shard. A remote one gets a second try, past the cache."""
        for attempt in range(2 if self.is_remote else 1):
            try:
                if self._cache:
                    data = self._cache.read(entry.shard, offset, size, afresh=attempt > 0)
                else:
                    data = self.storage.read(entry.shard, offset, size)
            except FileNotFoundError:
                path = self.storage.path(entry.shard)
                raise OnavError(f"The shard {path} is missing. {_CURE}") from None
            if len(data) == size and is_sound(data):
                return data
        if len(data) < size:
            raise self._damage(entry, "it is cut short")
        raise self._damage(entry, "wrong checksum")

    def _damage(self, entry: Entry, cause: object) -> OnavError:
        fault = "has changed or is damaged" if self.is_remote else "is damaged"
        path = self.storage.path(entry.shard)
        return OnavError(f"The shard {path} {fault} at sample {entry.key} ({cause}). {_CURE}")

    def _check(self, arrays: Arrays, steps: int) -> None:
        shapes = dict.fromkeys(LABEL_STREAMS, self._action.shape) | {"gps": (2,), "compass": ()}
        shapes |= {name: shape for name, shape in _OPTIONAL.items() if name in arrays}
        shapes |= {name: stream.shape for name, stream in self._streams.items()}
        for name, shape in shapes.items():
            if name not in arrays or arrays[name].shape != (steps, *shape):
                raise ValueError(f"{name} does not have the shape {(steps, *shape)}")
        classes = self._action.classes
        for name in LABEL_STREAMS:
            if classes and not 0 <= arrays[name].min() <= arrays[name].max() < classes:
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
    elif isinstance(folder, Path):
        require_own_code(inputs, manifest, folder)
    else:
        require_own_code(inputs, manifest, None)


def _why_no_dataset(folder: Place) -> str:
    if not isinstance(folder, Path):
        return (
            f"There is no packed dataset at {folder}: it has no {MANIFEST_FILE}. If `onav record` "
            f"wrote it, its dataset is {folder}/rendered."
        )
    job = {}
    if (folder / JOB_FILE).is_file():
        job = read_json(folder / JOB_FILE, dict)
    if job.get("command") == "DemonstrationWriter":
        return f"{folder} was cut off. Open a DemonstrationWriter on it again to complete it."
    if (folder / "rendered" / MANIFEST_FILE).is_file():
        return f"{folder} holds demonstrations. Their dataset is {folder / 'rendered'}."
    if "inputs" in job:
        return f"{folder} is not completely packed. Run its command again, with all its parts."
    if (folder.absolute().parent / MANIFEST_FILE).is_file():
        return f"There is no packed dataset at {folder}. Name the folder that holds it."
    return f"There is no packed dataset at {folder}. Make one with `onav pack` or `onav import`."


def _decode(data: bytes) -> Arrays:
    """Return the arrays among a sample's members, as views of `data`."""
    arrays = {}
    with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
        for member in tar:
            if member.name.endswith(".npy"):
                name = member.name.partition(".")[2].removesuffix(".npy")
                arrays[name] = view_npy(data, member.offset_data)
    return arrays


def _size_problem(dataset: Dataset, shard: str) -> str | None:
    path = dataset.storage.path(shard)
    expected = dataset.manifest.shards[shard].size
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
    problem = _size_problem(dataset, shard)
    if problem:
        return problem
    path = dataset.storage.path(shard)
    card = dataset.manifest.shards[shard]
    if dataset.is_remote:
        running = hashlib.sha256()
        for offset in range(0, card.size, _BYTES_PER_REQUEST):
            running.update(dataset.storage.read(shard, offset, _BYTES_PER_REQUEST))
        digest = running.hexdigest()
    else:
        digest = file_digest(Path(path), reread=True)
    if digest != card.sha256:
        return f"{path} is altered"
    return None


def _refuse(dataset: Dataset, problems: Iterable[str | None]) -> None:
    listed = "".join(f"\n  {problem}" for problem in problems if problem)
    if listed:
        raise OnavError(
            f"{dataset.folder} is damaged. Copy these files again, or run the command that made it "
            f"again, which remakes only them:{listed}"
        )


def verify_sizes(dataset: Dataset) -> None:
    """Check the size of each shard, which is quick enough to do before every run."""
    threads = _SIZE_REQUESTS if dataset.is_remote else 0
    problems = prefetched(partial(_size_problem, dataset), dataset.manifest.shards, threads)
    _refuse(dataset, problems)


@public_function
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
    for card in dataset.manifest.inputs.encoders.values():
        if not card.weights:
            continue
        if isinstance(dataset.folder, str):
            dataset.encoder_weights(card)
        elif not has_weights(dataset.folder, card, reread=True):
            problems.append(f"{weights_path(dataset.folder, card)} is missing or altered")
    _refuse(dataset, problems)
