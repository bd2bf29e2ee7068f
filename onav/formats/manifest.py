"""The manifest and the index, which describe a dataset without opening a shard."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from onav.formats.inputs import Inputs
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.streams import Stream
from onav.support.errors import OnavError
from onav.support.files import write_json, write_json_lines
from onav.support.fingerprints import file_sha256, fingerprint, stored_form
from onav.support.json_files import read_json
from onav.support.settings import Count
from onav.support.sharing import shareable

FORMAT = "onav-dataset"
VERSION = 2
"""A dataset that version 1 can hold is written as that. See docs/formats.md."""
MANIFEST_FILE = "manifest.json"
INDEX_FILE = "index.jsonl"
DEMONSTRATIONS_PER_SHARD = 64
TABLE = ".files"
"""Ends the name of an array [T, 3] with the offset, size and CRC-32 of each step's file."""
CONTEXT = "context"
"""The array that is stored beside frames. Each row begins with the step's position in the scene."""


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A line of the index: one demonstration. Its bytes hold all but the files of single steps."""

    always_stored = ("success", "drift")

    key: str
    shard: str
    offset: Count
    size: Count
    crc32: int
    steps: Annotated[int, msgspec.Meta(ge=1, le=MAX_DEMONSTRATION_STEPS)]
    scene: str
    episode_id: str
    goal: str
    label_counts: tuple[int, int, int, int, int, int]
    inflections: int
    success: bool | None = None
    drift: float | None = None
    has_poses: bool = True
    changes_floor: bool = False
    """Whether it is known to. Only then are its heights stored."""
    unread_steps: Count = 0
    """Further steps that the shard holds, and that training leaves out. No index has any."""


class ShardCard(msgspec.Struct, frozen=True):
    size: Count
    sha256: str


class WrittenShard(msgspec.Struct):
    cards: dict[str, ShardCard]
    """Empty if there was no sample to write."""
    entries: list[Entry]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    always_stored = ("format", "version")

    format: str = FORMAT
    version: int = 1
    inputs: Inputs
    targets: dict[str, Stream]
    categories: list[str]
    """The last axis of target_categories and target_segmentation."""
    shards: dict[str, ShardCard]
    index_sha256: str
    made_by: dict[str, Any]
    fingerprint: str = ""

    @property
    def arrays(self) -> dict[str, Stream]:
        """The streams and the targets."""
        return self.inputs.streams | self.targets


def shard_name(number: str) -> str:
    return f"shards/{number}.tar"


def fingerprint_of(stored_manifest: dict[str, Any]) -> str:
    """Of the file's content, so that fields added by later releases do not change it."""
    return fingerprint({**stored_manifest, "fingerprint": ""})


def listed_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 that a dataset's manifest gives each file. A damaged one fits no file."""
    if not (folder / MANIFEST_FILE).exists():
        return {}
    with suppress(OnavError, msgspec.ValidationError):
        content = read_json(folder / MANIFEST_FILE, dict)
        manifest = msgspec.convert(content, Manifest)
        if fingerprint_of(content) == manifest.fingerprint:
            shards = {name: card.sha256 for name, card in manifest.shards.items()}
            return shards | {INDEX_FILE: manifest.index_sha256}
    return {MANIFEST_FILE: "damaged"}


def complete_dataset(
    folder: Path,
    inputs: Inputs,
    targets: dict[str, Stream],
    categories: list[str],
    shards: list[WrittenShard],
    made_by: dict[str, Any],
) -> None:
    """Write the index and then the manifest, which makes the folder a dataset."""
    entries = [entry for shard in shards for entry in shard.entries]
    write_json_lines(folder / INDEX_FILE, map(stored_form, entries))
    is_new = "losses" in made_by or not all(entry.has_poses for entry in entries)
    manifest = Manifest(
        version=2 if is_new else inputs.format_version,
        inputs=inputs,
        targets=targets,
        categories=categories,
        shards={name: card for shard in shards for name, card in shard.cards.items()},
        index_sha256=file_sha256(folder / INDEX_FILE),
        made_by=shareable(stored_form(made_by)),
    )
    content = stored_form(manifest)
    write_json(folder / MANIFEST_FILE, {**content, "fingerprint": fingerprint_of(content)})
