"""The policies that ship with onav, whose names could also stand for a policy of the user's."""

from collections.abc import Collection
from pathlib import Path

from onav.formats.inputs import weights_path
from onav.formats.policy import PolicyCard
from onav.support.components import Component
from onav.support.errors import OnavError
from onav.support.json_files import read_json
from onav.support.settings import shipped_folder

_SIGNS_OF_A_POLICY = ("config.json", "policy", "checkpoints", "snapshots", "best")


def shipped_policies() -> list[str]:
    return sorted(folder.name for folder in (shipped_folder("configs") / "policies").iterdir())


def encoder_of_shipped_policy(name: str, stream: str) -> tuple[Path, Component]:
    """Return the file of an encoder's weights, and its options."""
    folder = shipped_folder("configs") / "policies" / name
    card = read_json(folder / "config.json", PolicyCard).inputs.encoders[stream]
    return weights_path(folder, card), card.options


def refuse_ambiguous_policy(given: str | Path | None, scripted: Collection[str] = ()) -> None:
    """Refuse the name of a shipped policy, or of one of `scripted`, if the user has one so named.

    A text such as ./frontier always means the user's. Another kind of folder, such as
    the results of that agent, is no rival.
    """
    if not isinstance(given, str):
        return
    path = Path(given)
    if str(path) not in (*shipped_policies(), *scripted):
        return
    is_users = path.is_file() or any((path / name).exists() for name in _SIGNS_OF_A_POLICY)
    is_bare = given == str(path)
    if is_bare and is_users:
        raise OnavError(
            f"{given} could mean onav's own agent or your {path.absolute()}. Write ./{given} for "
            "yours. For onav's, rename yours or work in another folder."
        )
    if not (is_bare or is_users):
        raise OnavError(f"There is no policy at {given}. For onav's own agent, write {path}.")
