"""What jobs need to know of the output folders of earlier releases."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from onav.support.errors import OnavError, log
from onav.support.settings import merge

_COMMANDS_BY_SETTING = {
    "generator": "houses",
    "scripted_demonstrator": "record",
    "rules": "pack",
    "onav_rim_features": "import-rim features",
    "heuristics": "eval",
}


def command_of_older_job(job: Mapping[str, Any]) -> str | None:
    """Return the command that wrote a job.json of release 1, which only its settings tell."""
    if job.keys() & {"simulator", "rooms", "rgb_fts"}:
        for setting, command in _COMMANDS_BY_SETTING.items():
            if setting in job:
                return command
    return None


def is_older_run(folder: Path) -> bool:
    """Return True for a run of release 1, which has no job.json.

    A copy of a run's config.yaml is not enough, since that is how people start another.
    """
    config = folder / "config.yaml"
    has_metrics = (folder / "metrics.jsonl").is_file()
    if any(folder.glob(f"checkpoints/step-{'[0-9]' * 8}.ckpt")):
        return has_metrics or not config.exists()
    return has_metrics and config.is_file() and config.read_bytes().startswith(b"# Data: ")


def with_later_defaults(job: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored job with the default of each of `settings` that did not exist yet."""
    filled = dict(job)
    for name, value in settings.items():
        if isinstance(value, msgspec.Struct):
            with suppress(msgspec.ValidationError):
                whole = msgspec.to_builtins(msgspec.convert(job.get(name), type(value)))
                filled[name] = merge(whole, job[name])
    return filled


def warn_if_sources_are_unknown(job: Mapping[str, Any], folder: Path) -> None:
    """Warn that a job of release 1, which has no digests of its inputs, is taken on trust."""
    if job.get("sources") is None:
        log.warning(
            f"{folder} is from release 1, which recorded less about its inputs. It is "
            "taken to be made from these; if any was edited since, choose another --out."
        )


def is_bare_result(receipt: bytes) -> bool:
    """Return True for a receipt of release 1, which is a piece's result and nothing more."""
    return b'"checksum"' not in receipt and b'"files"' not in receipt


def black_frames_refusal(folder: Path, mesh: Path) -> OnavError:
    """Return the error for a folder that has work in a mesh with no material, and no lighting."""
    return OnavError(
        f"{folder} was made by release 2, which drew {mesh} black since it has no material. "
        "Choose another --out, or delete it."
    )
