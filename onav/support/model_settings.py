"""The settings of a transformers model that would make that library fetch code and run it."""

from collections.abc import Iterator
from typing import Any

from onav.support.errors import OnavError
from onav.support.trust import ONLY_IF_TRUSTED, is_trusting

_OWN_IMPLEMENTATIONS = ("eager", "sdpa")
"""Any other is a kernel on the Hub, or falls back on one, as `flash_attention_2` does."""
MODELS_WITH_KERNELS = ("mra", "rwkv", "sam3_video", "yoso")
"""transformers downloads a kernel for each of these as it builds the model."""
_INDIRECT_SETTINGS = ("quantization_config", "backbone", "attribute_map", "sub_configs")
"""These load kernels, fetch further settings, or let another setting stand for a refused one."""


def _settings_that_fetch(settings: Any) -> Iterator[str]:
    if isinstance(settings, list):
        for item in settings:
            yield from _settings_that_fetch(item)
    elif isinstance(settings, dict):
        for name, value in settings.items():
            if _fetches(str(name), value):
                yield f"{name}: {value}"
            else:
                yield from _settings_that_fetch(value)


def _fetches(name: str, value: Any) -> bool:
    if "_implementation" in name:
        return isinstance(value, str | dict) and value not in _OWN_IMPLEMENTATIONS
    if name == "model_type":
        return value in MODELS_WITH_KERNELS
    return name in _INDIRECT_SETTINGS and bool(value)


def require_no_fetched_code(settings: Any, source: object) -> None:
    """Refuse a model's settings, at any depth, if they lead to code from the Hub.

    An `auto_map` may stay, since onav builds every model with `trust_remote_code=False`.
    """
    setting = next(_settings_that_fetch(settings), None)
    if setting and not is_trusting():
        raise OnavError(
            f"{source} has the setting `{setting}`, with which transformers can fetch code and "
            f"run it. {ONLY_IF_TRUSTED}"
        )
