"""A folder to read byte ranges from: on a disk, or wherever an fsspec URL leads."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

from onav.support.errors import OnavError, log
from onav.support.extras import missing_extra
from onav.support.files import inside, is_on_hub, is_url, refuse_lfs_pointer, without_credentials

T = TypeVar("T")
Place = Path | str
"""A place is a local folder, or a URL."""

_PAUSES = (0.25, 1.0, 2.0, 4.0, 8.0, 16.0)
"""These are the seconds before each further try."""
_BYTES_PER_DOWNLOAD = 32 << 20


class Unreachable(OnavError):
    """A server does not answer, or does not let this user in. That says nothing of its files."""


def place_of(given: str | Path) -> Place:
    if not is_url(given):
        return Path(given)
    if isinstance(given, Path):
        raise OnavError(f"Give {without_credentials(str(given))} as a string: a Path spoils a URL.")
    shown = without_credentials(given)
    if shown != given:
        raise OnavError(
            f"{shown} holds credentials or a query. A URL is written to logs and to a run's files, "
            "so put them in the environment, such as AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return given.rstrip("/")


def places_of(given: str | Path | Sequence[str | Path]) -> tuple[Place, ...]:
    if isinstance(given, str | Path):
        given = [given]
    return tuple(map(place_of, given))


class Storage:
    """A local folder. Each method raises FileNotFoundError for a file that is missing."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def path(self, name: str) -> str:
        return str(inside(Path(self.place), name, self.place))

    def size(self, name: str) -> int:
        return Path(self.path(name)).stat().st_size

    def whole(self, name: str) -> bytes:
        path = Path(self.path(name))
        refuse_lfs_pointer(path)
        if not path.is_file():
            raise FileNotFoundError(path)
        return path.read_bytes()

    def open(self, name: str) -> IO[bytes]:
        path = Path(self.path(name))
        refuse_lfs_pointer(path)
        return path.open("rb")

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the file ends sooner."""
        with open(self.path(name), "rb") as stream:
            stream.seek(offset)
            return stream.read(size)


class RemoteStorage(Storage):
    """A folder at a URL. A request that fails is tried again for half a minute."""

    _range_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, url: str) -> None:
        import fsspec

        super().__init__(url)
        try:
            self._system, self._root = fsspec.url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            if url.startswith("s3"):
                raise missing_extra("s3", f"Reading {url}") from None
            raise OnavError(f"The library that reads {url} is not installed. {error}") from None
        except ValueError as error:
            raise OnavError(f"Cannot read {url}: {_reason(error)}.") from None

    def path(self, name: str) -> str:
        inside(Path(), name, self.place)
        return f"{self.place}/{name}"

    def size(self, name: str) -> int:
        return int(self._persist(name, self._system.size))

    def whole(self, name: str) -> bytes:
        return bytes(self._persist(name, self._system.cat_file))

    def open(self, name: str) -> IO[bytes]:
        """Download a file. The copy has no name, so that not even a kill leaves it behind."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        for offset in range(0, self.size(name), _BYTES_PER_DOWNLOAD):
            copy.write(self.read(name, offset, _BYTES_PER_DOWNLOAD))
        copy.seek(0)
        return copy

    def read(self, name: str, offset: int, size: int) -> bytes:
        options = {"start": offset, "end": offset + size, **self._range_options}
        return bytes(self._persist(name, self._system.cat_file, **options))

    def _persist(self, name: str, request: Callable[..., T], **options: Any) -> T:
        url = self.path(name)
        pauses = list(_PAUSES)
        while True:
            try:
                return request(f"{self._root}/{name}", **options)
            except Exception as error:  # Each protocol's library has errors of its own.
                _raise_if_lasting(error, url)
                problem = f"Cannot read {url}: {_reason(error)}."
            if not pauses:
                raise Unreachable(f"{problem} Once it answers, the same command continues.")
            log.warning(f"{problem} Trying again in {pauses[0]:g} s.")
            time.sleep(pauses.pop(0))


def _raise_if_lasting(error: Exception, url: str) -> None:
    """Raise the error for a failure that another try would not cure."""
    if isinstance(error, FileNotFoundError):
        if "bucket does not exist" in str(error):
            raise OnavError(f"The bucket of {url} does not exist. Check its name.") from None
        raise FileNotFoundError(url) from None
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        raise Unreachable(
            f"Cannot read {url}: {_reason(error)}. Check the credentials in the environment."
        ) from None
    if "range is not satisfiable" in str(error):
        raise OnavError(f"{url} is shorter than its manifest says.") from None


class HubStorage(RemoteStorage):
    """A dataset on the Hugging Face Hub. It never comes from the Hub's cache, which may be old."""

    _range_options: ClassVar[dict[str, Any]] = {"cache_type": "none"}
    """Without this, the Hub's files read 5 MiB ahead of every range."""

    def __init__(self, url: str) -> None:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            raise OnavError(
                f"{url} is read over the network, and HF_HUB_OFFLINE is set. Unset it, or name a "
                "local dataset."
            )
        super().__init__(url)


def _reason(error: Exception) -> str:
    """Return an error's text without secrets, since servers quote what they were sent."""
    text = without_credentials(" ".join(str(error).split())) or type(error).__name__
    for name, value in os.environ.items():
        if re.search("SECRET|TOKEN|PASSWORD|KEY", name) and len(value) > 7:
            text = text.replace(value, "***")
    return text.rstrip(".")


def open_storage(place: Place) -> Storage:
    if isinstance(place, Path):
        return Storage(place)
    if is_on_hub(place):
        return HubStorage(place)
    return RemoteStorage(place)
