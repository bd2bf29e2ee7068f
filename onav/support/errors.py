"""The error that users see, and the logger for everything short of an error."""

import difflib
import logging
import re
import sys
from collections.abc import Iterable

log = logging.getLogger("onav")


class OnavError(Exception):
    """A problem that the user can cure. The message names the cause and the cure."""


def one_line(text: str) -> str:
    """With control characters spelt out, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" * bool(re.match(r"\s*([=+@]|-.)", one_line(text))) + one_line(text)


def as_markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~!])", r"\\\1", one_line(text))


def printable(message: str) -> str:
    """The same for a message. It may go on in indented lines, which cannot pass for new ones."""
    return "\n  ".join(map(one_line, message.split("\n  ")))


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_make_printable)


def reason_of(error: BaseException) -> str:
    """The first line of a library's message, to go inside a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or else lists them all."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU torch raises a plain RuntimeError, and this module must not import torch."""
    is_named_so = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError) or is_named_so or "can't allocate memory" in str(error)


class _StandardError(logging.Handler):
    """Looks sys.stderr up at each message, since a progress bar replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def log_to_stderr(level: int = logging.INFO) -> None:
    log.setLevel(level)
    if not any(isinstance(handler, _StandardError) for handler in log.handlers):
        log.addHandler(_StandardError())
