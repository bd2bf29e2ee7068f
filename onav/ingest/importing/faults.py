"""Telling a fault of one episode from one of the machine, which must not cost an episode."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import UnidentifiedImageError

from onav.ingest.importing.source import Unusable
from onav.support.errors import reason_of
from onav.support.storage import Unreachable

_OF_THE_MACHINE = (
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN),
    *(errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE),
)


@contextmanager
def unusable_if_failing(reason: str = "unreadable") -> Iterator[None]:
    """Turn whatever a library raises about its input into Unusable."""
    try:
        yield
    except (Unusable, Unreachable, MemoryError):
        raise
    except FileNotFoundError as error:
        raise Unusable("missing file", f"there is no {error.filename or error}") from None
    except UnidentifiedImageError:
        raise Unusable(reason, "a frame is not an image") from None
    except Exception as error:  # Each format's library has errors of its own.
        _raise_any_fault_of_the_machine(error)
        problem = f"it lacks {error}" if isinstance(error, KeyError) else reason_of(error)
        raise Unusable(reason, problem) from None


def _raise_any_fault_of_the_machine(error: BaseException | None) -> None:
    """Look behind a library's own error. FFmpeg uses these numbers for damaged files too."""
    while error is not None:
        is_from_system = type(error).__module__ == "builtins"
        if isinstance(error, OSError) and is_from_system and error.errno in _OF_THE_MACHINE:
            raise error
        error = error.__context__
