"""The error that users see, and the logger for everything short of an error."""

import difflib
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("onav")


class OnavError(Exception):
    """A problem that the user can cure. The message names the cause and the cure."""


def one_line(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_spreadsheet_text(text: str) -> str:
    """Return text that a spreadsheet will not run, even if it begins like a formula."""
    text = one_line(text)
    if re.match(r"\s*([=+@]|-.)", text):
        return f"'{text}"
    return text


def as_markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~!])", r"\\\1", one_line(text))


def printable(message: str) -> str:
    """Spell out control characters, but keep indented lines, which cannot pass for new messages."""
    return "\n  ".join(map(one_line, message.split("\n  ")))


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


log.addFilter(_make_printable)


def reason_of(error: BaseException) -> str:
    """Return the first line of a library's message, to go inside a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest known word, or else lists them all."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    if not choices:
        return "There is none to choose from."
    return f"Choose from: {', '.join(choices)}."


def is_out_of_memory(error: BaseException) -> bool:
    """Return True for Python's error and for torch's, which on the CPU is a plain RuntimeError."""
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


@contextmanager
def showing_progress() -> Iterator[None]:
    """Log as the commands do during the block, but keep to any level or handler of the caller's."""
    level = log.level
    handler = _StandardError()
    if level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
