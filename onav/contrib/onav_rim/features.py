"""`onav import-rim features`."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from onav.contrib.onav_rim.assumptions import MP3D_GOALS, PROTOCOL, assumed_inputs
from onav.contrib.onav_rim.store import Store
from onav.encoders.perception import Perception
from onav.formats.manifest import (
    DEMONSTRATIONS_PER_SHARD,
    INDEX_FILE,
    MANIFEST_FILE,
    WrittenShard,
    complete_dataset,
    listed_digests,
    shard_name,
)
from onav.formats.shards import Sample, write_shard
from onav.ingest.template import template_of
from onav.jobs.ledger import Ledger
from onav.jobs.outputs import Output, code_sources
from onav.spec.protocol import load_protocol
from onav.spec.streams import Stream
from onav.support.digests import file_digests
from onav.support.errors import OnavError, log
from onav.support.files import locked
from onav.support.fingerprints import fingerprint
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress
from onav.support.trust import honours_trust_code


@restores_process_state
@honours_trust_code
def import_rim_features(
    source: str | Path,
    out: str | Path,
    *,
    like: str | Path | None = None,
    rgb: str | None = None,
    trust_code: bool = False,
) -> None:
    """Turn onav_rim's feature store into a packed dataset.

    Args:
        source: The feature store's folder.
        out: The dataset's folder.
        like: A policy or a recipe, for the encoders and protocol that onav_rim does not record.
        rgb: Which of the store's folders under rgb_fts/, if there are several.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    output = Output(out, "import-rim features", [source, like])
    store, folder = Store(Path(source), rgb), output.folder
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
        perception = Perception({}, load_protocol(PROTOCOL))
    else:
        perception = template_of(like).perception
    visual: dict[str, int] = {s: widths[s] for s in ("rgb", "depth") if s in widths}
    inputs = assumed_inputs(visual, perception, Path(source))
    categories = list(MP3D_GOALS) if "target_categories" in widths else []
    if widths.get("target_categories", 0) != len(categories):
        raise OnavError(f"{source}: sem_fts must have MP3D's {len(categories)} categories.")
    targets = {"target_categories": Stream("float16", (len(categories),))} if categories else {}
    kind = store.folders["rgb"].name if "rgb" in widths else None
    made_by = {"onav_rim_features": fingerprint(groups), "rgb_fts": kind}

    pieces = {f"{number:06d}": group for number, group in enumerate(groups)}
    final_files = (INDEX_FILE, MANIFEST_FILE)
    files = {name: [shard_name(name)] for name in pieces}
    ledger = Ledger(output, files, WrittenShard, final_files, listed_digests)

    def checked(samples: Iterator[Sample]) -> Iterator[Sample]:
        for sample in samples:
            if _widths(sample) != widths:
                raise OnavError(
                    f"{source}: episode {sample.episode_id} of {sample.scene} has features of "
                    f"widths {_widths(sample)}, and the first episode {widths}."
                )
            yield sample

    def write(names: list[str]) -> None:
        total, left = (sum(len(pieces[name][1]) for name in each) for each in (pieces, names))
        with Progress("import", total, total - left) as progress:
            for name in names:
                shard = write_shard(folder, name, checked(store.samples(*pieces[name])))
                ledger.keep(name, msgspec.json.encode(shard))
                progress.advance(len(shard.entries))

    def complete() -> None:
        complete_dataset(folder, inputs, targets, categories, list(ledger.results()), made_by)

    databases = {f"features: {file.relative_to(source)}": (s, file) for s, file in store.databases}
    digests = file_digests((file for _, file in databases.values()), "the feature store")
    sources = {label: digests[file][:16] for label, (_, file) in databases.items()}
    with locked(folder / ".locks" / "import", f"Another process is importing into {folder}."):
        read = {scene for name, (scene, _) in pieces.items() if ledger.is_begun(name)}
        unread = [label for label, (scene, _) in databases.items() if scene not in read]
        settings = {**made_by, "inputs": inputs}
        output.claim(settings, sources | code_sources(inputs.code()), unread, output.is_blank)
        perception.save_weights(folder)
        ledger.carry_out(write, complete)


def _widths(sample: Sample) -> dict[str, int]:
    kinds = sample.arrays.keys() & {"rgb", "depth", "target_categories"}
    return {kind: sample.arrays[kind].shape[1] for kind in sorted(kinds)}
