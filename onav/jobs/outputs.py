"""Every command's `--out`: whose folder it is, and which inputs it answers for.

onav overwrites and deletes only what it wrote. So a command takes a folder only if that is already
its own, or holds nothing under the names that it writes.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from onav.support.errors import OnavError, log
from onav.support.files import local_path, locked, remove_drafts, write_json
from onav.support.fingerprints import list_differences
from onav.support.json_files import read_json
from onav.support.settings import merge
from onav.support.sharing import shareable

JOB_FILE, WORK_FOLDER = "job.json", ".work"
_DATASET = ("shards", "encoders", "index.jsonl", "manifest.json")
_RUN = (
    *("config.yaml", "protocol.yaml", "metrics.jsonl", "wandb_id", "scoring.log"),
    *("checkpoints", "policy", "best", "snapshots", "encoders"),
)
_WRITES = {
    "houses": (
        *("scenes/houses", "train", "val", "test", "val_synonyms", "test_synonyms"),
        *("furniture", "train_hm3d", "val_hm3d", "test_hm3d"),
    ),
    "episodes": ("content", "tally.json", "episodes.json.gz"),
    "record": ("content", "tally.json", "demos.json.gz", "rendered"),
    "pack": (*_DATASET, "account.json"),
    "encode": (*_DATASET, "account.json"),
    "import-rim features": _DATASET,
    "import-rim checkpoint": ("config.json", "model.safetensors", "encoders"),
    "DemonstrationWriter": _DATASET,
    "train": _RUN,
    "dagger": _RUN,  # Each of its rounds is the output of `record`.
    "eval": (
        *("episodes.jsonl", "paths.json", "training_curve.json", "videos", "summary.json"),
        "predictions.json",
    ),
    "export": ("policy.onnx", "agent.json", "onav_agent.py"),
    "eval --snapshots": ("scores.jsonl", "best", "superseded"),  # And an `eval` for each.
    "eval of several policies": (),
}
"""The files and folders that each command writes, beside JOB_FILE and WORK_FOLDER."""
_RELEASE_1_SETTINGS = {
    "generator": "houses",
    "scripted_demonstrator": "record",
    "rules": "pack",
    "onav_rim_features": "import-rim features",
    "heuristics": "eval",
}
"""Release 1's job files name no command, but each has a setting of its own."""
_FORMATS = {
    "manifest.json": ("onav-dataset", "DemonstrationWriter"),
    "config.json": ("onav-policy", "import-rim checkpoint"),
    "summary.json": ("onav-evaluation", "an earlier eval"),
}
_KINDS = {"DemonstrationWriter": "a dataset", "import-rim checkpoint": "a policy"}
_MOST_NAMED = 20


def _content(path: Path) -> dict[str, Any]:
    with suppress(OnavError, OSError):
        return read_json(path, dict)
    return {}


def command_that_wrote(folder: Path) -> str | None:
    """The command whose output `folder` is."""
    job = _content(folder / JOB_FILE)
    if job.get("format") == "onav-job":
        return str(job.get("command"))
    for setting, command in _RELEASE_1_SETTINGS.items():
        if setting in job and job.keys() & {"simulator", "rooms", "rgb_fts"}:
            return command
    for name, (kind, command) in _FORMATS.items():
        if _content(folder / name).get("format") == kind:
            return command
    return "train" if _is_run_of_release_1(folder) else None


def _is_run_of_release_1(folder: Path) -> bool:
    """A copy of a run's config.yaml is not enough: that is how people start another."""
    config, has_metrics = folder / "config.yaml", (folder / "metrics.jsonl").is_file()
    has_header = config.is_file() and config.read_bytes().startswith(b"# Data: ")
    if any(folder.glob(f"checkpoints/step-{'[0-9]' * 8}.ckpt")):
        return has_metrics or not config.exists()
    return has_header and has_metrics


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return any(map(_holds_something, path.iterdir()))
    return path.exists() or path.is_symlink()


def _listed(items: Iterable[object]) -> str:
    lines = [f"\n  {item}" for item in items]
    return "".join(lines[:_MOST_NAMED]) + f"\n  and {len(lines) - _MOST_NAMED} more" * (
        len(lines) > _MOST_NAMED
    )


class Output:
    def __init__(
        self,
        out: str | Path,
        command: str,
        inputs: Iterable[str | Path | None] = (),
        unused: Collection[str] = (),
    ) -> None:
        """Refuses a folder that `command` may not write in. Writes nothing.

        `inputs` are the files and folders that it reads. It will not write the names in `unused`.
        """
        self.folder, self._command = local_path(out), command
        self._names = [n for n in (JOB_FILE, WORK_FOLDER, *_WRITES[command]) if n not in unused]
        folder, read = self.folder.resolve(), [local_path(each) for each in inputs if each]
        if folder.exists() and not folder.is_dir():
            raise self._refusal("is a file, and not a folder")
        if any(path.resolve() == folder for path in read):
            raise self._refusal("is one of this command's inputs")
        for parent in folder.parents:
            name = folder.relative_to(parent).as_posix() + "/"
            if any(name.startswith(n + "/") for names in _WRITES.values() for n in names):
                owner = command_that_wrote(parent)
                if any(name.startswith(n + "/") for n in _WRITES.get(owner or "", ())):
                    raise self._refusal(f"is part of the output of `{owner}` in {parent}")
        # Looked at before the owner, which another part of this job may be setting right now.
        taken = [self.folder / name for name in self._names if _holds_something(folder / name)]
        owner = command_that_wrote(folder)
        if owner == command:
            taken = []
        elif owner:
            raise self._refusal(f"already holds {_KINDS.get(owner, f'the output of `{owner}`')}")
        taken += [
            p for p in read if any(p.resolve().is_relative_to(folder / n) for n in self._names)
        ]
        if taken := list(dict.fromkeys(taken)):
            raise self._refusal("holds files that onav would overwrite or add to", _listed(taken))

    def _refusal(self, problem: str, details: str = "") -> OnavError:
        return OnavError(f"{self.folder} {problem}. Choose another --out.{details}")

    @property
    def is_blank(self) -> bool:
        """Whether no work has been kept here."""
        kept = (name for name in self._names if name not in (JOB_FILE, "encoders"))
        return not any(_holds_something(self.folder / name) for name in kept)

    def claim(
        self,
        settings: Mapping[str, Any],
        sources: Mapping[str, str],
        unread: Collection[str] = (),
        starts_anew: bool = False,
    ) -> None:
        """Mark the folder as made with `settings` from `sources`, or refuse it if it was not.

        `sources` has a digest of each input under a name that users recognise. Those in `unread`
        may have changed, since no finished work used them.
        """
        path = self.folder / JOB_FILE
        with locked(self.folder / ".locks" / "claiming"):
            stored = read_json(path, dict) if path.exists() and not starts_anew else None
            if stored is not None:
                self._require_same(
                    stored, settings, {k: sources[k] for k in sources if k not in unread}
                )
            shared = shareable(dict(settings))  # The job's file travels with its folder.
            job = {"format": "onav-job", "command": self._command, **shared, "sources": sources}
            if stored != msgspec.json.decode(msgspec.json.encode(job)):
                write_json(path, job)

    def _require_same(
        self, stored: dict[str, Any], settings: Mapping[str, Any], sources: Mapping[str, str]
    ) -> None:
        then, now = _with_later_defaults(stored, settings), dict(settings)
        known = then.pop("sources", None)
        for name in ("format", "command", *(["scenes"] if known else [])):  # Sources say more.
            then.pop(name, None)
            now.pop(name, None)
        changed = (
            name for name in sources if (known or {}).get(name, sources[name]) != sources[name]
        )
        changes = list_differences(shareable(then), shareable(now), "there", "now")
        if changes := changes + _listed(f"{name} changed" for name in changed):
            raise OnavError(
                f"{self.folder} was made with other settings or inputs. Choose another --out, or "
                f"delete it.{changes}"
            )
        if known is None and sources:
            log.warning(
                f"{self.folder} is from release 1, which recorded less about its inputs. It is "
                "taken to be made from these; if any was edited since, choose another --out."
            )

    def remove_drafts(self) -> None:
        """Delete what a killed run of this command left half written, and nothing else."""
        for name in self._names:
            remove_drafts(self.folder / name)


def _with_later_defaults(stored: dict[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that did not yet exist when a folder was made has its default there."""
    filled = dict(stored)
    for name, value in like.items():
        if isinstance(value, msgspec.Struct):
            with suppress(msgspec.ValidationError):
                whole = msgspec.to_builtins(msgspec.convert(stored.get(name), type(value)))
                filled[name] = merge(whole, stored[name])
    return filled


def code_sources(digests: Mapping[str, str]) -> dict[str, str]:
    return {f"code: the module {module}": digest for module, digest in digests.items()}


def require_own_file(out: str | Path, own: bytes) -> Path:
    """The path of an output that is one file. If it exists, it must match the pattern `own`."""
    path = local_path(out)
    if path.exists() and not (path.is_file() and re.fullmatch(own, path.read_bytes(), re.DOTALL)):
        raise OnavError(f"{path} exists, and is not as onav wrote it. Choose another --out.")
    return path
