"""`onav inspect`: what a dataset, a split or a source for `onav import` holds."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from onav.data.overview import overview_of_dataset, overview_of_split
from onav.formats.dataset import Dataset
from onav.formats.manifest import MANIFEST_FILE
from onav.ingest.importing.formats import FORMATS, kind_at, open_source
from onav.ingest.importing.source import Choices
from onav.jobs.outputs import JOB_FILE
from onav.support.errors import OnavError
from onav.support.process_state import restores_process_state
from onav.support.storage import Place, open_storage, place_of
from onav.support.trust import honours_trust_code

_OTHER_FOLDERS = {
    "metrics.jsonl": "a run",
    "model.safetensors": "a policy",
    "episodes.jsonl": "an evaluation",
}


@restores_process_state
@honours_trust_code
def inspect(
    path: str | Path, *, protocol: str | Path | None = None, trust_code: bool = False
) -> dict[str, Any]:
    """Show what a dataset, an episode file or a source for `import_dataset` holds.

    Returns counts, lengths and shares. Of a dataset it reads only the index. Of a bag or a LeRobot
    dataset it gives the topics or the features to choose from.

    Args:
        path: A packed dataset or its URL, or a Habitat split file, its folder, or one content file,
            or what `import_dataset` reads.
        protocol: The protocol that names the task, if the episodes are of a task of your own.
        trust_code: Let that task's code run, although it came with a folder.
    """
    place = place_of(path)
    if isinstance(place, Path):
        for name, description in _OTHER_FOLDERS.items():
            if (place / name).is_file():
                raise OnavError(
                    f"{place} is {description}. Name a packed dataset, episodes or demonstrations."
                )
    is_dataset = _is_dataset(place)
    kind = None if is_dataset or _is_own_output(place) else kind_at(place)
    if isinstance(place, Path) and not (is_dataset or kind):
        return overview_of_split(place, protocol)
    if protocol is not None:
        raise OnavError(f"--protocol is for episodes. The dataset {place} holds its own.")
    if kind is None:
        return overview_of_dataset(Dataset(place, builds=False))
    with closing(open_source(kind, place, Choices())) as source:
        heading = {"kind": FORMATS[kind].description, "read_by": f"onav import {kind}"}
        return heading | source.overview()


def _is_dataset(place: Place) -> bool:
    if isinstance(place, Path):
        return (place / MANIFEST_FILE).exists() or (place / "shards").is_dir()
    with suppress(FileNotFoundError):
        return open_storage(place).size(MANIFEST_FILE) >= 0
    return False


def _is_own_output(place: Place) -> bool:
    return isinstance(place, Path) and (place / JOB_FILE).is_file()
