"""`onav inspect`, which tells what kind of thing it is given."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from onav.data.overview import overview_of_dataset, overview_of_split
from onav.formats.dataset import Dataset
from onav.formats.evaluation import EPISODES_FILE
from onav.formats.hub import local_policy
from onav.formats.manifest import MANIFEST_FILE
from onav.formats.run import find_policy, run_of
from onav.formats.sweep import RECORD_FILE
from onav.ingest.importing.formats import FORMATS, kind_at, open_source
from onav.ingest.importing.source import Choices
from onav.inspection.policy import overview_of_policy
from onav.inspection.run import overview_of_run, scores_at
from onav.jobs.outputs import JOB_FILE
from onav.support.errors import OnavError
from onav.support.files import is_on_hub, is_url
from onav.support.process_state import public_function
from onav.support.storage import Place, open_storage, place_of
from onav.support.trust import honours_trust_code

_OTHER_FOLDERS = {
    EPISODES_FILE: "an evaluation. `onav report` shows its scores",
    "meta_infos_lmdb": "a feature store of onav_rim's. `onav import-rim features` reads it",
    "policy.onnx": "an export. Its agent.json describes it, or name the policy that it came from",
    RECORD_FILE: "a sweep. Name one of its runs, or see what is left with `onav sweep --dry_run`",
}


@public_function
@honours_trust_code
def inspect(
    path: str | Path, *, protocol: str | Path | None = None, trust_code: bool = False
) -> dict[str, Any]:
    """Describe a run, a policy, a dataset, an episode file or a source for `import_dataset`.

    Of a run it returns the progress, the data and the best scores, and of a policy the size, the
    inputs and the task. Of data it returns counts, lengths and shares, and reads only the index. Of
    a bag or a LeRobot dataset it gives the topics or the features to choose from.

    Args:
        path: A run, a policy as `evaluate` takes it, a packed dataset or its URL, a Habitat split
            file, its folder or one content file, or what `import_dataset` reads.
        protocol: The protocol that names the task, if the episodes are of a task of your own.
        trust_code: Let that task's code run, although it came with a folder.
    """
    trained = _trained_at(path, trust_code)
    if trained:
        if protocol is not None:
            raise OnavError(f"--protocol is for episodes. {path} holds its own.")
        return _overview_of_trained(trained)
    place = place_of(path)
    if isinstance(place, Path):
        for name, description in _OTHER_FOLDERS.items():
            if (place / name).exists():
                raise OnavError(f"{place} is {description}.")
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


def _trained_at(given: str | Path, trust_code: bool) -> Path | None:
    """Return the run, the policy's folder or the checkpoint that is named, if it is one."""
    if is_on_hub(given) and "/datasets/" not in str(given):
        return local_policy(given, trust_code)
    if is_url(given):
        return None
    path = find_policy(local_policy(given))
    is_checkpoint = path.suffix == ".ckpt" and path.is_file()
    if is_checkpoint or _is_run(path) or (path / "model.safetensors").is_file():
        return path
    return None


def _is_run(path: Path) -> bool:
    return (path / "metrics.jsonl").is_file()


def _overview_of_trained(path: Path) -> dict[str, Any]:
    if _is_run(path):
        return overview_of_run(path)
    overview = overview_of_policy(path)
    run = run_of(path.resolve())
    if _is_run(run):
        overview |= scores_at(run, overview["step"])
    return overview


def _is_dataset(place: Place) -> bool:
    if isinstance(place, Path):
        return (place / MANIFEST_FILE).exists() or (place / "shards").is_dir()
    with suppress(FileNotFoundError):
        return open_storage(place).size(MANIFEST_FILE) >= 0
    return False


def _is_own_output(place: Place) -> bool:
    return isinstance(place, Path) and (place / JOB_FILE).is_file()
