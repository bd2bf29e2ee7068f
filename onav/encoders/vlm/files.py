"""The files of a base model, which datasets and policies name and do not copy."""

import os
from pathlib import Path

from onav.support.components import Component
from onav.support.digests import cache_folder, file_digest
from onav.support.errors import OnavError, reason_of
from onav.support.extras import require_extra
from onav.support.files import refuse_lfs_pointer, without_credentials, write_bytes
from onav.support.fingerprints import fingerprint

_FILES = ("*.json", "*.jinja", "merges.txt", "model*.safetensors")
"""No code and no pickle is among these."""


def require_libraries() -> None:
    require_extra("vlm", "A vision-language model", "transformers", "peft", "num2words")


def pinned(options: Component, earlier: Component) -> Component:
    """Return options whose `commit` and `digest` say which files `model` and `revision` meant.

    A folder is known by its name and its digest, since its path is private. What was begun with
    `earlier` options goes on with their commit, even if the model's branch has moved.
    """
    require_libraries()  # The download may take long.
    model = options["model"]
    folder = Path(model).expanduser()
    if folder.is_dir():
        return options | _pinned_folder(folder, options, earlier)
    if options["digest"]:  # They have been stored before.
        return options
    if (earlier.get("model"), earlier.get("revision")) == (model, options["revision"]):
        return options | {"commit": earlier["commit"], "digest": earlier["digest"]}
    snapshot = _download(model, options["commit"] or options["revision"])
    return options | {"commit": snapshot.name, "digest": _checked_digest(snapshot, model, None)}


def _pinned_folder(folder: Path, options: Component, earlier: Component) -> Component:
    if options["revision"] or options["commit"]:
        raise OnavError(f"{folder} is a folder, so it has no `revision`. Set that to null.")
    name = Path(os.path.abspath(folder)).name
    expected = options["digest"]
    if earlier.get("model") == name:
        expected = expected or earlier.get("digest")
    digest = _checked_digest(folder, options["model"], expected)
    place = str(folder.resolve())
    write_bytes(_notes_of(name, digest) / fingerprint(place), place.encode())
    return {"model": name, "digest": digest}


def model_folder(model: str, revision: str | None, digest: str | None) -> Path:
    """Return the folder with a model's files, after checking that they have the `digest`."""
    if Path(model).expanduser().is_dir() and not revision:
        folder = Path(model).expanduser()
    elif digest and not revision:
        folder = _remembered_folder(model, digest)
    else:
        folder = _download(model, revision)
    _checked_digest(folder, model, digest)
    return folder


def _download(model: str, revision: str | None) -> Path:
    """Return a snapshot in the Hub's cache. One that is there for a commit needs no network."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            patterns = list(_FILES)
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub's client raises many kinds.
        raise OnavError(
            f"The model {without_credentials(model)} is no folder, and cannot be downloaded "
            f"({reason_of(error)}). Check its name and any revision. A node with no network needs "
            "the cache that `onav doctor --config RECIPE` fills on one that has."
        ) from None


def _notes_of(name: str, digest: str) -> Path:
    """Return the folder in the user's cache whose files say where such a model has been seen."""
    return cache_folder() / "models" / fingerprint([name, digest])


def _remembered_folder(name: str, digest: str) -> Path:
    """Return the folder that a run was most recently given, among those that are still there."""
    for note in sorted(_notes_of(name, digest).glob("[!.]*"), key=os.path.getmtime, reverse=True):
        if Path(note.read_text()).is_dir():
            return Path(note.read_text())
    raise OnavError(
        f"The base model was a folder named {name}, which is not where it was. Link it into the "
        f"working folder: ln -s PATH {name}"
    )


def _checked_digest(folder: Path, model: str, expected: str | None) -> str:
    files = sorted(path for pattern in _FILES for path in folder.glob(pattern))
    files = [path for path in files if not path.name.startswith(".")]
    for path in files:
        refuse_lfs_pointer(path)
    found = fingerprint({path.name: file_digest(path) for path in files})
    if expected not in (None, found):
        raise OnavError(
            f"The base model {model} has changed: the files in {folder} have the digest {found}, "
            f"and had {expected}. What was trained on them would not fit. Restore the files, or "
            "start again with another --out."
        )
    return found
