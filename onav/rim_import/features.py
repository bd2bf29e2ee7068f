"""`onav import-rim features`."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from onav.encoders.perception import Perception
from onav.jobs.job import claim_folder
from onav.recordings.template import template_of
from onav.rim_import.assumptions import MP3D_GOALS, PROTOCOL, assumed_inputs
from onav.rim_import.store import Store
from onav.shards.inputs import Stream
from onav.shards.manifest import MANIFEST_FILE, WrittenShard, complete_dataset
from onav.shards.sample import Sample
from onav.shards.writer import DEMONSTRATIONS_PER_SHARD, write_shard
from onav.support.errors import OnavError, log
from onav.support.files import locked, remove_unfinished, write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.progress import Progress
from onav.task.protocol import load_protocol
from onav.task.sensors import Sensor


def import_rim_features(
    source: str | Path, out: str | Path, *, like: str | Path | None = None, rgb: str | None = None
) -> None:
    """Turn onav_rim's feature store into a packed dataset.

    `like`, a policy or a recipe, supplies the encoders and protocol that the store does not record.
    `rgb` names a folder of rgb_fts/ if there are several.
    """
    store, folder = Store(Path(source), rgb), Path(out)
    groups = [
        (scene, ids[start : start + DEMONSTRATIONS_PER_SHARD])
        for scene in store.scenes
        for ids in [store.episode_ids(scene)]
        for start in range(0, len(ids), DEMONSTRATIONS_PER_SHARD)
    ]
    if not groups:
        raise OnavError(f"{source} holds no demonstrations.")
    with closing(store.samples(*groups[0])) as samples:  # type: ignore[type-var]
        widths = _widths(next(samples))
    if like is None:
        log.warning("Without --like, a policy trained on this can be validated, but cannot act.")
        protocol = load_protocol(PROTOCOL)
        perception = Perception({}, protocol.camera)
    else:
        perception, protocol, *_ = template_of(like)
    visual: dict[Sensor, int] = {s: widths[s] for s in ("rgb", "depth") if s in widths}
    inputs = assumed_inputs(visual, perception, protocol, Path(source))
    categories = list(MP3D_GOALS) if "target_categories" in widths else []
    if widths.get("target_categories", 0) != len(categories):
        raise OnavError(f"{source}: sem_fts must have MP3D's {len(categories)} categories.")
    targets = {"target_categories": Stream("float16", (len(categories),))} if categories else {}
    kind = store.folders["rgb"].name if "rgb" in widths else None
    made_by = {"onav_rim_features": fingerprint(groups), "rgb_fts": kind}

    def checked(samples: Iterator[Sample]) -> Iterator[Sample]:
        for sample in samples:
            if _widths(sample) != widths:
                raise OnavError(
                    f"{source}: episode {sample.episode_id} of {sample.scene} has features of "
                    f"widths {_widths(sample)}, and the first episode {widths}."
                )
            yield sample

    claim_folder(folder, {**made_by, "inputs": inputs}, MANIFEST_FILE)
    with locked(folder / ".lock", f"Another process is importing into {folder}."):
        if not (folder / MANIFEST_FILE).exists():
            shards = []
            with Progress("import", sum(len(ids) for _, ids in groups)) as progress:
                for number, (scene, ids) in enumerate(groups):
                    done = folder / ".work" / f"{number:06d}.json"
                    if not done.exists():
                        write_json(
                            done, write_shard(folder, done.stem, checked(store.samples(scene, ids)))
                        )
                    shards.append(read_json(done, WrittenShard))
                    progress.advance(len(ids))
            perception.save_weights(folder)
            complete_dataset(folder, inputs, targets, categories, shards, made_by)
        remove_unfinished(folder)
        shutil.rmtree(folder / ".work", ignore_errors=True)


def _widths(sample: Sample) -> dict[str, int]:
    kinds = sample.arrays.keys() & {"rgb", "depth", "target_categories"}
    return {kind: sample.arrays[kind].shape[1] for kind in sorted(kinds)}
