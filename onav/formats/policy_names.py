"""Names that could stand both for one of onav's own agents and for a policy of the user's."""

from collections.abc import Collection
from pathlib import Path

from onav.support.errors import OnavError
from onav.support.settings import shipped_folder

_SIGNS_OF_A_POLICY = ("config.json", "policy", "checkpoints", "snapshots", "best")


def refuse_ambiguous_policy(given: str | Path | None, scripted: Collection[str] = ()) -> None:
    """Refuse the name of a shipped policy, or of one of `scripted`, if the user has one so named.

    A text such as ./frontier always means the user's. Another kind of folder, such as
    the results of that agent, is no rival.
    """
    if not isinstance(given, str):
        return
    shipped = [folder.name for folder in (shipped_folder("configs") / "policies").iterdir()]
    path = Path(given)
    if str(path) not in (*shipped, *scripted):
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
