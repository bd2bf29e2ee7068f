"""The Lightning callbacks and loggers that a recipe or a caller names."""

import inspect
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from onav.support.components import import_class
from onav.support.errors import OnavError, log
from onav.training.request import Request

T = TypeVar("T")


def _made(given: Any, base: type[T], run: Path) -> T:
    """Return an instance as it is, or build one from a class path with its options."""
    if isinstance(given, base):
        return given
    if not isinstance(given, dict) or not isinstance(given.get("class_path"), str):
        raise OnavError(
            f"{given!r} is neither a {base.__name__} of lightning.pytorch nor a dictionary with a "
            "class_path."
        )
    options = dict(given)
    cls = import_class(options.pop("class_path"), base)
    options |= options.pop("init_args", None) or {}  # As LightningCLI writes them.
    signature = inspect.signature(cls)
    if "save_dir" in signature.parameters:
        options.setdefault("save_dir", str(run))
    try:
        signature.bind(**options)
        return cls(**options)
    except (TypeError, ValueError, ImportError, MisconfigurationException) as error:
        raise OnavError(f"{given['class_path']}: {' '.join(str(error).split())}") from None


def users_loggers(request: Request) -> list[Logger]:
    given = (*request.recipe.loggers, *request.loggers)
    return [_made(each, Logger, request.out) for each in given]  # type: ignore[type-abstract]


def users_callbacks(request: Request, validates: bool) -> list[Callback]:
    given = (*request.recipe.callbacks, *request.callbacks)
    callbacks = [_made(each, Callback, request.out) for each in given]
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        if str(monitor).startswith("val_") and not validates:
            raise OnavError(
                f"{type(callback).__name__} monitors {monitor}, and nothing is held out. Set "
                "validation.scenes or validation.demonstrations."
            )
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            # There its files serve as policies, and are found again after a resume.
            callback.dirpath = str(request.out.resolve() / "checkpoints")
    return callbacks


def _can_be_loaded(state: object, owner: Callback) -> bool:
    """Return True if it can be read back without running code, as all of a checkpoint must."""
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True, map_location="cpu")
    except Exception:  # Pickling can raise nearly anything.
        log.warning(
            f"The state of {type(owner).__name__} is left out of the checkpoint. It may hold only "
            "tensors, numbers, text, lists and dictionaries."
        )
        return False
    return True


def _overriding(callbacks: Iterable[Callback], hook: str) -> list[Callback]:
    return [each for each in callbacks if getattr(type(each), hook) is not getattr(Callback, hook)]


def require_fit_for_sharding(callbacks: Sequence[Callback]) -> None:
    """Refuse callbacks that would be handed, or would write, the whole model on one rank."""
    writers = [each for each in callbacks if isinstance(each, ModelCheckpoint)]
    for callback in (*writers, *_overriding(callbacks, "on_save_checkpoint")):
        raise OnavError(
            f"{type(callback).__name__} needs whole checkpoints, and under --strategy fsdp no rank "
            "has one. Use --strategy ddp, or take it out: the recipe's `checkpoints` settings "
            "keep checkpoints and snapshots, and a callback's `state_dict` is stored in them."
        )


def saved_states(
    callbacks: Sequence[Callback], trainer: Trainer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the callbacks' states, and what their `on_save_checkpoint` would have stored."""
    states = {}
    for callback in callbacks:
        state = callback.state_dict()
        if state and _can_be_loaded(state, callback):
            states[callback.state_key] = state
    added: dict[str, Any] = {}
    for callback in _overriding(callbacks, "on_save_checkpoint"):
        module = trainer.lightning_module
        usual = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        draft = usual | {"state_dict": module.state_dict()} | added
        callback.on_save_checkpoint(trainer, module, draft)
        if _can_be_loaded(draft, callback):
            added = draft
    return states, added


class RestoreStates(Callback):
    """Gives the user's callbacks their states back, once they are set up."""

    def __init__(
        self, callbacks: Sequence[Callback], states: dict[str, Any], added: dict[str, Any]
    ) -> None:
        self._callbacks = callbacks
        self._states = states
        self._added = added

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in self._callbacks:
            if self._added:
                callback.on_load_checkpoint(trainer, pl_module, self._added)
            if state := self._states.get(callback.state_key):
                callback.load_state_dict(state)
        self._added = {}
