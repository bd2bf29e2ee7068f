"""Reading onav_rim's LMDB feature store: a database for each scene and kind of feature."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.formats.shards import Sample, step_arrays
from onav.spec.actions import Action
from onav.support.errors import OnavError, did_you_mean
from onav.support.extras import missing_extra
from onav.support.json_files import explain


class _Meta(msgspec.Struct):
    object_category: str
    demonstration: list[Action]
    gps: list[tuple[float, float]]
    compass: list[tuple[float]]


class Store:
    """A feature store. Every episode in it must have features as wide as the first one's."""

    def __init__(self, root: Path, rgb: str | None) -> None:
        self.root = root
        self._meta = root / "meta_infos_lmdb"
        scenes = sorted(path.parent.name for path in self._meta.glob("[!.]*/data.mdb"))
        if not scenes:
            raise OnavError(
                f"{root} is not a feature store: it has no meta_infos_lmdb/SCENE/data.mdb."
            )
        self.rgb_kind = _rgb_kind(root / "rgb_fts", rgb)
        possible = {"depth": root / "depth_fts", "target_categories": root / "sem_fts"}
        if self.rgb_kind:
            possible["rgb"] = root / "rgb_fts" / self.rgb_kind
        self._folders = {name: folder for name, folder in possible.items() if folder.is_dir()}

        folders = (self._meta, *self._folders.values())
        self.databases = [folder / scene / "data.mdb" for folder in folders for scene in scenes]
        missing = [str(path) for path in self.databases if not path.is_file()]
        if missing:
            raise OnavError("The store lacks these files:\n  " + "\n  ".join(missing))

        self._ids: dict[str, list[bytes]] = {}
        for scene in scenes:
            with _opened(self._meta / scene) as database:
                self._ids[scene] = list(database.cursor().iternext(values=False))
        if not any(self._ids.values()):
            raise OnavError(f"{root} holds no demonstrations.")
        (first,) = self._read(*self.groups(1)[0])
        self.widths = self._widths_of(first)

    def groups(self, size: int) -> list[tuple[str, list[bytes]]]:
        """Cut each scene's episode ids into groups of at most `size`."""
        groups = []
        for scene, ids in self._ids.items():
            groups += [(scene, ids[start : start + size]) for start in range(0, len(ids), size)]
        return groups

    def samples(self, scene: str, episode_ids: list[bytes]) -> Iterator[Sample]:
        for sample in self._read(scene, episode_ids):
            if self._widths_of(sample) != self.widths:
                raise OnavError(
                    f"{self.root}: episode {sample.episode_id} of {scene} has features of widths "
                    f"{self._widths_of(sample)}, and the first episode {self.widths}."
                )
            yield sample

    def _widths_of(self, sample: Sample) -> dict[str, int]:
        return {kind: sample.arrays[kind].shape[1] for kind in sorted(self._folders)}

    def _read(self, scene: str, episode_ids: list[bytes]) -> Iterator[Sample]:
        with ExitStack() as stack:
            meta = stack.enter_context(_opened(self._meta / scene))
            databases = {}
            for kind, folder in self._folders.items():
                databases[kind] = stack.enter_context(_opened(folder / scene))
            for key in episode_ids:
                name = key.decode(errors="replace")
                place = f"{self._meta / scene}, episode {name}"
                features = {kind: database.get(key) for kind, database in databases.items()}
                try:
                    sample = _sample(scene, name, meta.get(key), features)
                except msgspec.ValidationError as error:
                    raise OnavError(f"{place}: {explain(error)}.") from None
                except ValueError as error:
                    raise OnavError(f"{place}: {error}.") from None
                yield sample


def _rgb_kind(folder: Path, asked: str | None) -> str | None:
    """Return the name of the one folder of RGB features to take, or None if there are none."""
    kinds = sorted(path.name for path in folder.glob("[!.]*") if path.is_dir())
    if asked in kinds:
        return asked
    if asked is None and len(kinds) <= 1:
        return next(iter(kinds), None)
    raise OnavError(f"Name a folder of {folder} with --rgb. {did_you_mean(asked or '', kinds)}")


def _sample(scene: str, name: str, meta: bytes, features: dict[str, bytes | None]) -> Sample:
    about = msgspec.msgpack.decode(meta, type=_Meta)
    actions = np.array(about.demonstration)
    compass = np.array(about.compass).reshape(-1)
    arrays = step_arrays(actions, actions, np.array(about.gps), compass)
    arrays |= {kind: _features(kind, packed) for kind, packed in features.items()}
    lengths = {kind: len(array) for kind, array in arrays.items()}
    if set(lengths.values()) != {len(actions)} or not len(actions):
        raise ValueError(f"its arrays must have one length above 0, unlike {lengths}")
    return Sample(scene, name, about.object_category, arrays)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import lmdb
    except ImportError:
        raise missing_extra("rim", "Reading a feature store with lmdb") from None
    try:
        with lmdb.open(str(path), readonly=True, lock=False) as environment:
            # LMDB maps its file, so reading past a truncated one would kill the process.
            pages = environment.info()["last_pgno"] + 1
            if (path / "data.mdb").stat().st_size < pages * environment.stat()["psize"]:
                raise OnavError(f"{path / 'data.mdb'} is cut short. Copy it again.")
            with environment.begin() as transaction:
                yield transaction
    except lmdb.Error as error:
        raise OnavError(f"{path} is not a readable LMDB database ({error}).") from None


def _features(kind: str, packed: bytes | None) -> np.ndarray:
    """Read an array in msgpack-numpy's layout. That library would unpickle object arrays."""
    if packed is None:
        raise ValueError(f"its {kind} features are missing")
    content = msgspec.msgpack.decode(packed, type=dict)
    if content.get(b"type") not in ("<f2", "<f4", "<f8") or content.get(b"kind"):
        raise ValueError(f"its {kind} features are not an array of floating-point numbers")
    array = np.frombuffer(content[b"data"], content[b"type"]).reshape(content[b"shape"])
    if array.ndim != 2:
        raise ValueError(
            f"its {kind} features have several views (num_ft_views), and onav takes one"
        )
    if not (np.abs(array) <= np.finfo(np.float16).max).all():  # NaN fails this too.
        raise ValueError(
            f"its {kind} features hold values that float16 cannot, or that are not finite"
        )
    return array.astype(np.float16)
