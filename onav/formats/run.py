"""The files of a run that others read, even while it trains. This module needs no torch."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from onav.support.errors import OnavError
from onav.support.json_files import read_json, read_json_lines
from onav.support.settings import shipped_folder

LIVE_LOCK = ".locks/training"
"""Training holds it. Unlike the run's own lock, others may look at it without keeping a job out."""
EXTENT_FILE = "extent.json"
SCORES_FOLDER = "scores"
SCORES_FILE = "scores.jsonl"


def find_policy(path: Path) -> Path:
    """Return the folder of a shipped policy for its name, unless the user has one so named."""
    shipped = shipped_folder("configs") / "policies" / path.name
    is_users = any((path / name).exists() for name in ("config.json", "policy", "checkpoints"))
    is_name = len(path.parts) == 1 and not path.is_file() and not is_users
    if is_name and (shipped / "config.json").is_file():
        return shipped
    return path


class Choice(msgspec.Struct, frozen=True, kw_only=True):
    """The record of how a snapshot came to be the best of its run."""

    by: str
    among: list[int]
    """The steps of the snapshots."""
    episodes: list[str]
    """The identities of the episodes that they were scored on."""


class SnapshotScores(msgspec.Struct, frozen=True, kw_only=True):
    """A line of scores.jsonl."""

    step: int
    success: float
    spl: float
    soft_spl: float
    episodes: int
    policy: str
    """The snapshot's fingerprint."""
    best: bool = False


class Extent(msgspec.Struct, frozen=True, kw_only=True):
    """What a run trains on, and for how long, as of its latest start."""

    data: list[str]
    demonstrations: int
    held_out: int
    last_step: int
    """Its schedule ends at this step, although `--steps` or a callback may stop it earlier."""


class _Origin(msgspec.Struct):
    step: int | None


class _Card(msgspec.Struct):
    training: _Origin


def _by_step(folder: Path, suffix: str) -> list[tuple[int, Path]]:
    found = []
    for path in folder.glob("*"):
        match = re.fullmatch(rf"step-(\d+){suffix}", path.name)
        if match:
            found.append((int(match[1]), path))
    return sorted(found)


def checkpoints_of(run: Path) -> list[tuple[int, Path]]:
    """Return a run's checkpoints with their steps, newest first."""
    return _by_step(run / "checkpoints", r"\.ckpt")[::-1]


def step_reached(run: Path) -> int:
    return max((step for step, _ in checkpoints_of(run)), default=0)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def snapshot_name(step: int) -> str:
    return f"snapshots/{step_name(step)}"


def snapshots_of(run: Path) -> dict[int, Path]:
    """Return a run's snapshots by step, oldest first."""
    return dict(_by_step(run / "snapshots", ""))


def policies_in(run: Path) -> list[Path]:
    """Return every policy folder that training and scoring have left in a run."""
    folders = [run / "policy", run / "best", run / SCORES_FOLDER / "best"]
    folders += snapshots_of(run).values()
    return [folder for folder in folders if (folder / "config.json").is_file()]


def run_of(policy_folder: Path) -> Path:
    if policy_folder.parent.name in ("snapshots", SCORES_FOLDER):
        return policy_folder.parent.parent
    if policy_folder.name in ("policy", "best"):
        return policy_folder.parent
    return policy_folder  # A checkpoint's folder is the run itself.


def final_step(run: Path) -> int | None:
    """Return the step of the run's policy/, if it has one."""
    with suppress(OnavError, FileNotFoundError):
        return read_json(run / "policy" / "config.json", _Card).training.step
    return None


def has_finished(run: Path) -> bool:
    """Return True if a run has a policy that no checkpoint is ahead of."""
    step = final_step(run)
    return step is not None and step >= step_reached(run)


def scoring_lock(scores: Path, part: tuple[int, int] = (0, 1)) -> Path:
    """Return the lock that `onav eval --snapshots` holds from its first snapshot on."""
    return scores / ".locks" / "{}-of-{}".format(*part)


def scores_in(folder: Path) -> list[SnapshotScores]:
    """Return the scores that `onav eval --snapshots` has written there, if any."""
    with suppress(OnavError, OSError):
        return read_json_lines(folder / SCORES_FILE, SnapshotScores)
    return []
