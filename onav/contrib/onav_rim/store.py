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
    def __init__(self, root: Path, rgb: str | None) -> None:
        self._meta = root / "meta_infos_lmdb"
        self.scenes = sorted(path.parent.name for path in self._meta.glob("[!.]*/data.mdb"))
        if not self.scenes:
            raise OnavError(
                f"{root} is not a feature store: it has no meta_infos_lmdb/SCENE/data.mdb."
            )
        kinds = sorted(path.name for path in root.glob("rgb_fts/[!.]*") if path.is_dir())
        if (rgb is None and len(kinds) > 1) or (rgb is not None and rgb not in kinds):
            raise OnavError(
                f"Name a folder of {root / 'rgb_fts'} with --rgb. {did_you_mean(rgb or '', kinds)}"
            )
        possible = {"depth": root / "depth_fts", "target_categories": root / "sem_fts"}
        if kinds:
            possible["rgb"] = root / "rgb_fts" / (rgb or kinds[0])
        self.folders = {name: folder for name, folder in possible.items() if folder.is_dir()}
        folders = (self._meta, *self.folders.values())
        self.databases = [(s, folder / s / "data.mdb") for folder in folders for s in self.scenes]
        if missing := [str(path) for _, path in self.databases if not path.is_file()]:
            raise OnavError("The store lacks these files:\n  " + "\n  ".join(missing))

    def episode_ids(self, scene: str) -> list[bytes]:
        with _opened(self._meta / scene) as database:
            return list(database.cursor().iternext(values=False))

    def samples(self, scene: str, episode_ids: list[bytes]) -> Iterator[Sample]:
        with ExitStack() as stack:
            meta = stack.enter_context(_opened(self._meta / scene))
            features = {k: stack.enter_context(_opened(v / scene)) for k, v in self.folders.items()}
            for key in episode_ids:
                name = key.decode(errors="replace")
                try:
                    about = msgspec.msgpack.decode(meta.get(key), type=_Meta)
                    actions = np.array(about.demonstration)
                    compass = np.array(about.compass).reshape(-1)
                    arrays = step_arrays(actions, actions, np.array(about.gps), compass)
                    arrays |= {
                        k: _features(k, database.get(key)) for k, database in features.items()
                    }
                    lengths = {kind: len(array) for kind, array in arrays.items()}
                    if set(lengths.values()) != {len(actions)} or not len(actions):
                        raise ValueError(
                            f"its arrays must have one length above 0, unlike {lengths}"
                        )
                except ValueError as error:
                    reason = explain(error) if isinstance(error, msgspec.ValidationError) else error
                    raise OnavError(f"{self._meta / scene}, episode {name}: {reason}.") from None
                yield Sample(scene, name, about.object_category, arrays)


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
    """An array in msgpack-numpy's layout. That library would unpickle object arrays."""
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
    if not (np.abs(array) <= np.finfo(np.float16).max).all():
        raise ValueError(
            f"its {kind} features hold values that float16 cannot, or that are not finite"
        )
    return array.astype(np.float16)
