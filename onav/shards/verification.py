"""`onav verify`: every file of a dataset against its manifest."""

from pathlib import Path

from onav.shards.dataset import Dataset
from onav.shards.inputs import has_weights, weights_path
from onav.shards.manifest import ShardCard
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.files import local_path, refuse_lfs_pointer
from onav.support.prefetch import prefetched
from onav.support.progress import Progress

_READERS = 4


def _size_problem(path: Path, card: ShardCard) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    size = path.stat().st_size
    if size != card.size:
        refuse_lfs_pointer(path)
        fault = "truncated" if size < card.size else "altered"
        return f"{path} is {fault}: it has {size:,} bytes and should have {card.size:,}"
    return None


def _refuse(dataset: Dataset, problems: list[str | None]) -> None:
    if any(problems):
        raise OnavError(
            f"{dataset.folder} is damaged. Copy these files again, or run the command that made it "
            "again, which remakes only them:"
            + "".join(f"\n  {problem}" for problem in problems if problem)
        )


def verify_sizes(dataset: Dataset) -> None:
    """The check that is quick enough to make before every run."""
    shards = dataset.manifest.shards.items()
    _refuse(dataset, [_size_problem(dataset.shard_paths[name], card) for name, card in shards])


def verify(folder: str | Path) -> None:
    """Read every byte of a dataset. Raises OnavError, naming each damaged file, if there is one."""
    dataset = Dataset(local_path(folder))

    def shard_problem(name: str) -> str | None:
        path, card = dataset.shard_paths[name], dataset.manifest.shards[name]
        return _size_problem(path, card) or (
            f"{path} is altered" if file_digest(path, reread=True) != card.sha256 else None
        )

    problems = []
    with Progress("verify", len(dataset.shard_paths)) as progress:
        for problem in prefetched(shard_problem, dataset.shard_paths, _READERS):
            problems.append(problem)
            progress.advance()
    for card in dataset.manifest.inputs.encoders.values():
        path = weights_path(dataset.folder, card)
        if card.weights and not has_weights(dataset.folder, card, reread=True):
            problems.append(f"{path} is missing or altered")
    _refuse(dataset, problems)
