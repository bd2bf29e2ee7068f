"""What may leave of a run's settings, in the files and the logs that users share.

`shareable` lists it. Everything else gives way to a digest, so that two runs whose settings differ
are still told apart, and a resume still notices a change.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec

_WITHHELD = re.compile(r"withheld:[0-9a-f]{16}")
_PLACE = re.compile(r"""(^|[\s=:,("'])(/|~\w*/|\.\./)\S""")
"""It finds a URL, or a path that does not stay below the working folder."""
_WORD = re.compile(r"[a-z][a-z0-9_.-]{0,23}")
_CREDENTIAL = re.compile(r"token$|key$|secret|passw|pwd|credential|auth|webhook", re.IGNORECASE)
_WATCHERS = ("callbacks", "loggers")
_OF_LIGHTNING = "lightning.pytorch.callbacks."
_LIGHTNINGS_WORDS = ("monitor", "mode", "logging_interval")

_Rule = Callable[[str, Any], bool]
"""Given the name and the value of a class's option, it returns True if the value may leave."""


def shareable(settings: Any) -> Any:
    """Return settings as plain values, without what is private. A second call changes nothing.

    These leave:

    - onav's own settings, unless they are paths or URLs;
    - every class path;
    - the options of a user's class that are numbers, switches or short words in lower case, unless
      they are named like credentials;
    - the numbers and switches of Lightning's own callbacks, and what they monitor.
    """
    return _shared(msgspec.to_builtins(settings), is_watcher=False)


def shareable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a user's method, by the rule for those of a user's class."""
    plain = msgspec.to_builtins(dict(options))
    return {name: _option(name, value, _is_plain) for name, value in plain.items()}


def _shared(value: Any, is_watcher: bool) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_shared(item, is_watcher) for item in value)
    if isinstance(value, str) and _PLACE.search(value):
        return _withheld(value)
    if not isinstance(value, dict):
        return value
    rule = _rule_for(value.get("class_path"), is_watcher)
    if rule:
        return {name: _option(name, option, rule) for name, option in value.items()}
    return {name: _shared(item, name in _WATCHERS) for name, item in value.items()}


def _rule_for(class_path: object, is_watcher: bool) -> _Rule | None:
    """Return the rule for a class's options, or None for settings that are onav's own."""
    if is_watcher and str(class_path).startswith(_OF_LIGHTNING):
        return _is_lightnings_setting
    if is_watcher:
        return _is_unset
    if class_path is None or str(class_path).startswith("onav."):
        return None
    return _is_plain


def _option(name: str, value: Any, may_leave: _Rule) -> Any:
    is_withheld = isinstance(value, str) and _WITHHELD.fullmatch(value)
    if name == "class_path" or is_withheld or may_leave(name, value):
        return value
    return _withheld(value)


def _is_unset(name: str, value: Any) -> bool:
    return value is None


def _is_lightnings_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | None) or name in _LIGHTNINGS_WORDS


def _is_plain(name: str, value: Any) -> bool:
    if isinstance(value, bool | None):
        return True
    if _CREDENTIAL.search(name):
        return False
    if isinstance(value, list | tuple):
        return all(_is_plain(name, item) for item in value)
    if isinstance(value, dict):
        return all(_is_plain_entry(str(key), item) for key, item in value.items())
    if isinstance(value, str):
        return _WORD.fullmatch(value) is not None
    return isinstance(value, int | float)


def _is_plain_entry(key: str, value: Any) -> bool:
    return key == "class_path" or (_is_plain("", key) and _is_plain(key, value))


def _withheld(value: Any) -> str:
    return f"withheld:{_slow_digest(msgspec.json.encode(value, order='sorted'))}"


@cache
def _slow_digest(data: bytes) -> str:
    """Hash slowly, since a fast digest would let a reader try every short password against it."""
    return hashlib.scrypt(data, salt=b"onav", n=2**14, r=8, p=1, dklen=8).hex()
