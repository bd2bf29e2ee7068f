"""The manifest and the index, which describe a dataset without opening a shard."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from onav.formats.inputs import Inputs
from onav.formats.migrate import manifest_as_before
from onav.spec.episode import MAX_DEMONSTRATION_STEPS, Outcome
from onav.spec.streams import Stream
from onav.support.errors import OnavError
from onav.support.files import write_json, write_json_lines
from onav.support.fingerprints import file_sha256, fingerprint, stored_form
from onav.support.json_files import read_json
from onav.support.settings import Count
from onav.support.sharing import shareable

FORMAT = "onav-dataset"
VERSION = 3
MANIFEST_FILE = "manifest.json"
INDEX_FILE = "index.jsonl"
DEMONSTRATIONS_PER_SHARD = 64
TABLE = ".files"
"""This ends the name of an array [T, 3] with the offset, size and CRC-32 of each step's file."""
PROBABILITIES = "probabilities"
"""A rollout's array [T, 6] of the chance that each action had. One that was ruled out has 0."""
DISTANCES = "distances"
"""A rollout's array [T] of the metres to the goal before each step."""
CONTEXT = "context"
"""The array that is stored beside frames. Each row begins with the step's position in the scene."""


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A demonstration's line in the index. Its range holds all but the files of single steps."""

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
    has_actions: bool = True
    changes_floor: bool = False
    """It is True if the demonstration is known to. Only then are its heights stored."""
    outcome: Outcome | None = None
    unread_steps: Count = 0
    """Further steps that the shard holds, and that training leaves out. No index has any."""


class ShardCard(msgspec.Struct, frozen=True):
    """The size and the digest of a shard's file."""

    size: Count
    sha256: str


class WrittenShard(msgspec.Struct):
    """What one shard adds to the manifest and to the index."""

    cards: dict[str, ShardCard]
    """It is empty if there was no sample to write."""
    entries: list[Entry]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A dataset's manifest.json: what it holds, and what made it."""

    always_stored = ("format", "version")

    format: str = FORMAT
    version: int = VERSION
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
        """Return the streams and the targets."""
        return self.inputs.streams | self.targets


def shard_name(number: str) -> str:
    return f"shards/{number}.tar"


def fingerprint_of(stored_manifest: dict[str, Any]) -> str:
    """Digest the file's own content, so that a field which is added later changes nothing."""
    return fingerprint({**stored_manifest, "fingerprint": ""})


def _sound_manifest(folder: Path) -> Manifest | None:
    """Return a folder's manifest, or None if that is missing or damaged."""
    try:
        content = read_json(folder / MANIFEST_FILE, dict)
        manifest = msgspec.convert(content, Manifest)
    except (OnavError, msgspec.ValidationError):
        return None
    if fingerprint_of(content) != manifest.fingerprint:
        return None
    return manifest


def listed_digests(folder: Path) -> dict[str, str]:
    """Return the SHA-256 that a dataset's manifest gives each file. A damaged one fits no file."""
    if not (folder / MANIFEST_FILE).exists():
        return {}
    manifest = _sound_manifest(folder)
    if manifest is None:
        return {MANIFEST_FILE: "damaged"}
    shards = {name: card.sha256 for name, card in manifest.shards.items()}
    return shards | {INDEX_FILE: manifest.index_sha256}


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
    manifest = Manifest(
        inputs=inputs,
        targets=targets,
        categories=categories,
        shards={name: card for shard in shards for name, card in shard.cards.items()},
        index_sha256=file_sha256(folder / INDEX_FILE),
        made_by=shareable(stored_form(made_by)),
    )
    content = manifest_as_before(stored_form(manifest), folder)
    write_json(folder / MANIFEST_FILE, {**content, "fingerprint": fingerprint_of(content)})
