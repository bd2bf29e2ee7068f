"""Weights & Biases. Whatever goes wrong with it is a warning, and the work goes on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onav.support.errors import log
from onav.support.sharing import shareable

_ADDRESS = ("id", "name", "project", "entity")
"""An address may come from a policy that was sent, so it gives wandb no other arguments."""
_NOTHING_ABOUT_THE_USER: dict[str, Any] = {
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
}
"""By default wandb uploads the command line, the script's path and the git remote's URL."""


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(_flat(value, f"{prefix}{name}/"))
        elif value is not None:
            flat[prefix + name] = value
    return flat


class Tracker:
    """A wandb run. If it cannot be started online, it is logged offline.

    Args:
        address: The run's id, name, project, entity and mode.
        folder: The folder under which wandb keeps its files.
        timeout: The seconds to wait for the server.
        config: The settings to log, of which only the shareable ones leave.
    """

    def __init__(
        self,
        address: Mapping[str, str | None],
        folder: Path,
        timeout: float = 60.0,
        config: dict[str, Any] | None = None,
    ) -> None:
        self._run: Any = None
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        modes = ["offline"]
        if address["mode"] == "online":
            modes.insert(0, "online")
        for mode in modes:
            with self._forgiving(f"start {mode}"):
                import wandb

                if mode != address["mode"]:
                    wandb.teardown()  # The failed start still holds the run's id.
                self._run = wandb.init(
                    **{name: address.get(name) for name in _ADDRESS},  # type: ignore[arg-type]
                    mode=mode,  # type: ignore[arg-type]
                    # Offline, each start writes a piece with the same id, for `wandb sync` to join.
                    resume="allow" if mode == "online" else None,
                    dir=folder,
                    config=shareable(config),
                    settings=wandb.Settings(
                        init_timeout=timeout,
                        finish_timeout=timeout,
                        login_timeout=timeout,
                        console="off",
                        silent=True,
                        **_NOTHING_ABOUT_THE_USER,
                    ),
                )
                # wandb's own counter refuses to go back, as a resume from a checkpoint must.
                self._run.define_metric("*", step_metric="step")
                break

    @contextmanager
    def _forgiving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            log.warning(f"wandb could not {what}: {reason}")
            self._run = None

    def log(self, values: Mapping[str, Any], videos: Sequence[Path] = ()) -> None:
        if self._run is not None:
            with self._forgiving("log, and is now off"):
                import wandb

                shown = {f"videos/{p.stem}": wandb.Video(str(p), format="mp4") for p in videos}
                self._run.log(_flat(values) | shown)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Finish the run. Only an error marks it as failed, since interrupted work can continue."""
        if self._run is not None:
            with self._forgiving("finish"):
                self._run.finish(exit_code=int(isinstance(error, Exception)))
