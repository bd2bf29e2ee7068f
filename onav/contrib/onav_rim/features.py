"""`onav import-rim features`."""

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
from onav.formats.shards import write_shard
from onav.ingest.template import template_of
from onav.jobs.ledger import Ledger
from onav.jobs.outputs import Output, code_sources
from onav.spec.protocol import load_protocol
from onav.spec.streams import Stream
from onav.support.digests import file_digests
from onav.support.errors import OnavError, log
from onav.support.files import locked
from onav.support.fingerprints import fingerprint
from onav.support.process_state import public_function
from onav.support.progress import Progress
from onav.support.trust import honours_trust_code


@public_function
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
        rgb: The folder under the store's rgb_fts/ to take, if there are several.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    output = Output(out, "import-rim features", [source, like])
    folder = output.folder
    store = Store(Path(source), rgb)
    groups = store.groups(DEMONSTRATIONS_PER_SHARD)
    if like is None:
        log.warning("Without --like, a policy trained on this can be validated, but cannot act.")
        perception = Perception({}, load_protocol(PROTOCOL))
    else:
        perception = template_of(like).perception
    visual = {kind: width for kind, width in store.widths.items() if kind in ("rgb", "depth")}
    inputs = assumed_inputs(visual, perception, Path(source))
    targets, categories = _targets_in(store)
    made_by = {"onav_rim_features": fingerprint(groups), "rgb_fts": store.rgb_kind}

    pieces = {f"{number:06d}": group for number, group in enumerate(groups)}
    files = {name: [shard_name(name)] for name in pieces}
    ledger = Ledger(output, files, WrittenShard, (INDEX_FILE, MANIFEST_FILE), listed_digests)

    def write(names: list[str]) -> None:
        total = sum(len(ids) for _, ids in groups)
        left = sum(len(pieces[name][1]) for name in names)
        with Progress("import", total, total - left) as progress:
            for name in names:
                shard = write_shard(folder, name, store.samples(*pieces[name]))
                ledger.keep(name, msgspec.json.encode(shard))
                progress.advance(len(shard.entries))

    def complete() -> None:
        shards = list(ledger.results())
        complete_dataset(folder, inputs, targets, categories, shards, made_by)

    labels = {file: f"features: {file.relative_to(source)}" for file in store.databases}
    digests = file_digests(store.databases, "the feature store")
    sources = {label: digests[file][:16] for file, label in labels.items()}
    with locked(folder / ".locks" / "import", f"Another process is importing into {folder}."):
        scenes_read = {scene for name, (scene, _) in pieces.items() if ledger.is_begun(name)}
        unread = [label for file, label in labels.items() if file.parent.name not in scenes_read]
        settings = {**made_by, "inputs": inputs}
        output.claim(settings, sources | code_sources(inputs.code()), unread, output.is_blank)
        perception.save_weights(folder)
        ledger.carry_out(write, complete)


def _targets_in(store: Store) -> tuple[dict[str, Stream], list[str]]:
    """Return the streams of the auxiliary targets, and the categories that they count."""
    if "target_categories" not in store.widths:
        return {}, []
    if store.widths["target_categories"] != len(MP3D_GOALS):
        raise OnavError(f"{store.root}: sem_fts must have MP3D's {len(MP3D_GOALS)} categories.")
    return {"target_categories": Stream("float16", (len(MP3D_GOALS),))}, list(MP3D_GOALS)
