"""Writes that survive `kill -9`, locks that it frees, and paths that stay in their folder."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import msgspec

from onav.support.errors import OnavError
from onav.support.progress import waiting_for

_UNFINISHED = ".unfinished"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def draft_beside(target: Path) -> Path:
    """Return a name for an unfinished `target`, which `remove_drafts` recognises."""
    return target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}{_UNFINISHED}")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(target: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `target` only once it is whole and on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_beside(target)
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
        _sync_folder(target.parent)
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename = str(target)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a folder that takes the place of `target` only once it is whole.

    It begins with `target`'s files, so that any of the user's stay. Replace files in it, as
    `atomic_file` does, and never write into one: it is a link to the old file.
    """
    draft = draft_beside(target)
    previous = target.with_name(f".{target.name}.previous")
    if previous.exists() and not target.exists():  # A kill came between the two renames.
        previous.rename(target)
    shutil.rmtree(previous, ignore_errors=True)
    try:
        if target.exists():
            shutil.copytree(target, draft, symlinks=True, copy_function=link_file)
        draft.mkdir(parents=True, exist_ok=True)
        yield draft
        if target.exists():
            target.rename(previous)
        draft.rename(target)
        _sync_folder(target.parent)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(target: Path) -> None:
    """Delete the drafts of `target`, and those inside it, that a killed process left."""
    pattern = f"{'[0-9a-f]' * 8}{_UNFINISHED}"
    drafts = [*target.parent.glob(f".{target.name}.{pattern}"), *target.rglob(f".*.{pattern}")]
    for draft in drafts:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


def write_bytes(target: Path, data: bytes) -> None:
    with atomic_file(target) as stream:
        stream.write(data)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reader, atomic_file(target) as writer:
        shutil.copyfileobj(reader, writer)


def link_file(source: str | Path, target: str | Path) -> None:
    """Give a file a second name, or copy it where there are no hard links."""
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        copy_file(Path(source), target)
        shutil.copystat(source, target)


def pretty_json(value: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(target: Path, value: Any) -> None:
    write_bytes(target, pretty_json(value))


def write_json_lines(target: Path, rows: Iterable[Any]) -> None:
    with atomic_file(target) as stream:
        for row in rows:
            stream.write(msgspec.json.encode(row) + b"\n")


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock. If another process has it, fail with `busy`, or wait when that is None."""
    path.parent.mkdir(parents=True, exist_ok=True)
    operation = fcntl.LOCK_EX
    if busy:
        operation |= fcntl.LOCK_NB
    with path.open("a") as stream:
        try:
            with waiting_for(f"another process to let go of {path}"):
                fcntl.flock(stream, operation)
        except BlockingIOError:
            raise OnavError(busy) from None
        except OSError as error:
            raise OnavError(
                f"The file system of {path.parent} has no file locks ({error.strerror}). "
                "Write somewhere else, or have it mounted with flock."
            ) from None
        yield


def is_locked(path: Path) -> bool:
    with path.open("a") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def refuse_lfs_pointer(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as stream:
        beginning = stream.read(len(_LFS_POINTER))
    if beginning == _LFS_POINTER:
        raise OnavError(
            f"{path} is a Git LFS pointer, and not the file that it stands for. Run `git lfs "
            "install` and `git lfs pull` in its repository."
        )


def is_url(given: str | Path) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:/", str(given)) is not None


def is_on_hub(given: object) -> bool:
    return str(given).startswith("hf:/")


def without_credentials(text: str) -> str:
    """Hide the password and the query of any URL in `text`."""
    text = re.sub(r"(\w:/+)[^/\s:]*:\S*@", r"\1***@", text)
    text = re.sub(r"(https?:/+)[^/\s]*@", r"\1***@", text)  # A token may stand for the user.
    return re.sub(r"(\w:/[^\s?]*)\?\S+", r"\1?***", text)


def local_path(given: str | Path) -> Path:
    """Return a path, and refuse a URL, which Path() would turn into a folder such as `s3:`."""
    if given == "":
        raise OnavError("A path is empty. Write . for the working folder.")
    if is_url(given):
        raise OnavError(
            f"{without_credentials(str(given))} is a URL. This must be a local path. Only packed "
            "datasets, and policies that are just read, can be elsewhere."
        )
    return Path(given)


def as_paths(given: str | Path | Sequence[str | Path]) -> tuple[Path, ...]:
    if isinstance(given, str | Path):
        given = [given]
    return tuple(map(local_path, given))


def inside(folder: Path, name: str, source: object) -> Path:
    """Return the path of `name` under `folder`. It was read from `source`, and may not lead out."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\0" in name or not relative.parts:
        raise OnavError(f"{source}: {name!r} must be a relative path that stays inside {folder}.")
    return folder / relative
