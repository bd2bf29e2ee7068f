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

from onav.formats.migrate import (
    command_of_older_job,
    is_older_run,
    warn_if_sources_are_unknown,
    with_later_defaults,
)
from onav.support.errors import OnavError
from onav.support.files import local_path, locked, remove_drafts, write_json
from onav.support.fingerprints import list_differences
from onav.support.json_files import read_json
from onav.support.sharing import shareable

JOB_FILE = "job.json"
WORK_FOLDER = ".work"
_DATASET = ("shards", "encoders", "index.jsonl", "manifest.json")
_RUN = (
    *("config.yaml", "protocol.yaml", "metrics.jsonl", "wandb_id", "scoring.log", "extent.json"),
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
    "import": (*_DATASET, "account.json"),
    "import-rim features": _DATASET,
    "import-rim checkpoint": ("config.json", "model.safetensors", "encoders"),
    "DemonstrationWriter": _DATASET,
    "train": _RUN,
    "dagger": _RUN,  # Each of its rounds is the output of `record`.
    "reinforce": _RUN,
    "eval": (
        *("episodes.jsonl", "paths.json", "training_curve.json", "videos", "summary.json"),
        *("predictions.json", "predictions.jsonl"),
    ),
    "export": ("policy.onnx", "agent.json", "onav_agent.py"),
    "merge": (
        *("config.json", "generation_config.json", "model.safetensors", "chat_template.jinja"),
        *("processor_config.json", "tokenizer.json", "tokenizer_config.json"),
    ),
    "eval --snapshots": ("scores.jsonl", "best", "superseded"),  # And an `eval` for each.
    "eval of several policies": (),
    "sweep": ("sweep.json", "logs", "table.md", "table.tex", "report.html"),  # And its jobs'.
}
"""Each command writes these files and folders, beside JOB_FILE and WORK_FOLDER."""
_FORMATS = {
    "manifest.json": ("onav-dataset", "DemonstrationWriter"),
    "config.json": ("onav-policy", "import-rim checkpoint"),
    "summary.json": ("onav-evaluation", "an earlier eval"),
}
"""A folder with no JOB_FILE is known by the format that one of these files declares."""
_KINDS = {"DemonstrationWriter": "a dataset", "import-rim checkpoint": "a policy"}
_MOST_NAMED = 20


def _json_or_nothing(path: Path) -> dict[str, Any]:
    with suppress(OnavError, OSError):
        return read_json(path, dict)
    return {}


def command_that_wrote(folder: Path) -> str | None:
    """Return the command whose output `folder` is, or None if it is nobody's."""
    job = _json_or_nothing(folder / JOB_FILE)
    if job.get("format") == "onav-job":
        return str(job.get("command"))
    older = command_of_older_job(job)
    if older:
        return older
    for name, (kind, command) in _FORMATS.items():
        if _json_or_nothing(folder / name).get("format") == kind:
            return command
    return "train" if is_older_run(folder) else None


def _holds_something(path: Path) -> bool:
    if path.is_dir():
        return any(map(_holds_something, path.iterdir()))
    return path.exists() or path.is_symlink()


def _listed(items: Iterable[object]) -> str:
    lines = [f"\n  {item}" for item in items]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"\n  and {len(lines) - _MOST_NAMED} more"]
    return "".join(lines)


def _lies_under(path: Path, folder: Path, names: Iterable[str]) -> bool:
    return any(path.is_relative_to(folder / name) for name in names)


class Output:
    """A folder that a command may write in. Making one refuses any other, and writes nothing.

    Args:
        out: The folder.
        command: The command, which decides the names that are written.
        inputs: The files and folders that the command reads.
        unused: The names that it will not write this time.
    """

    def __init__(
        self,
        out: str | Path,
        command: str,
        inputs: Iterable[str | Path | None] = (),
        unused: Collection[str] = (),
    ) -> None:
        self.folder = local_path(out)
        self._command = command
        self._names = [n for n in (JOB_FILE, WORK_FOLDER, *_WRITES[command]) if n not in unused]
        folder = self.folder.resolve()
        read = [local_path(each) for each in inputs if each]
        if folder.exists() and not folder.is_dir():
            raise self._refusal("is a file, and not a folder")
        if any(path.resolve() == folder for path in read):
            raise self._refusal("is one of this command's inputs")
        self._require_outside_other_outputs(folder)
        self._require_free_names(folder, read)

    def _require_outside_other_outputs(self, folder: Path) -> None:
        any_commands = {name for names in _WRITES.values() for name in names}
        for parent in folder.parents:
            if _lies_under(folder, parent, any_commands):
                owner = command_that_wrote(parent)
                if _lies_under(folder, parent, _WRITES.get(owner or "", ())):
                    raise self._refusal(f"is part of the output of `{owner}` in {parent}")

    def _require_free_names(self, folder: Path, inputs: list[Path]) -> None:
        # Files are looked for before the owner, which another part of this job may be setting now.
        taken = [self.folder / name for name in self._names if _holds_something(folder / name)]
        owner = command_that_wrote(folder)
        if owner == self._command:
            taken = []
        elif owner:
            contents = _KINDS.get(owner, f"the output of `{owner}`")
            raise self._refusal(f"already holds {contents}")
        taken += [path for path in inputs if _lies_under(path.resolve(), folder, self._names)]
        if taken:
            listing = _listed(dict.fromkeys(taken))
            raise self._refusal("holds files that onav would overwrite or add to", listing)

    def _refusal(self, problem: str, details: str = "") -> OnavError:
        return OnavError(f"{self.folder} {problem}. Choose another --out.{details}")

    @property
    def is_blank(self) -> bool:
        """Return True if no work has been kept here."""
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
        may have changed, since no finished work used them. `starts_anew` forgets any earlier claim.
        """
        path = self.folder / JOB_FILE
        with locked(self.folder / ".locks" / "claiming"):
            stored = None
            if path.exists() and not starts_anew:
                stored = read_json(path, dict)
                read = {name: digest for name, digest in sources.items() if name not in unread}
                self._require_same(stored, settings, read)
            shared = shareable(dict(settings))  # The job's file travels with its folder.
            job = {"format": "onav-job", "command": self._command, **shared, "sources": sources}
            if stored != msgspec.json.decode(msgspec.json.encode(job)):
                write_json(path, job)

    def require_same(self, settings: Mapping[str, Any], sources: Mapping[str, str]) -> None:
        """Refuse the folder as `claim` would, and write nothing."""
        if not self.is_blank:
            self._require_same(read_json(self.folder / JOB_FILE, dict), settings, sources)

    def _require_same(
        self, stored: dict[str, Any], settings: Mapping[str, Any], sources: Mapping[str, str]
    ) -> None:
        then = with_later_defaults(stored, settings)
        now = dict(settings)
        known = then.pop("sources", None) or {}
        ignored = ["format", "command"]
        if known:
            ignored.append("scenes")  # The sources say more, and allow a scene to be mended.
        for name in ignored:
            then.pop(name, None)
            now.pop(name, None)
        changed = [name for name in sources if name in known and known[name] != sources[name]]
        changes = list_differences(shareable(then), shareable(now), "there", "now")
        changes += _listed(f"{name} changed" for name in changed)
        if then.get("episodes") != now.get("episodes"):
            changes += "\n  These are other episodes, as after a change of --limit or --spread."
        if changes:
            raise OnavError(
                f"{self.folder} was made with other settings or inputs. Choose another --out, or "
                f"delete it.{changes}"
            )
        if sources:
            warn_if_sources_are_unknown(stored, self.folder)

    def remove_drafts(self) -> None:
        """Delete what a killed run of this command left half written, and nothing else."""
        for name in self._names:
            remove_drafts(self.folder / name)


def code_sources(digests: Mapping[str, str]) -> dict[str, str]:
    return {f"code: the module {module}": digest for module, digest in digests.items()}


def require_own_file(out: str | Path, own: bytes) -> Path:
    """Return the path of an output that is one file. If it exists, it must match `own`."""
    path = local_path(out)
    if path.exists() and not (path.is_file() and re.fullmatch(own, path.read_bytes(), re.DOTALL)):
        raise OnavError(f"{path} exists, and is not as onav wrote it. Choose another --out.")
    return path
