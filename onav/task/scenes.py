"""Finding the scene files that episodes name."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from onav.support.errors import OnavError
from onav.support.files import inside
from onav.task.split import Listed


class SceneFiles(NamedTuple):
    mesh: Path
    dataset_config: Path | None


def find_scenes(
    episodes: Iterable[Listed], folder: Path
) -> dict[tuple[str, str | None], SceneFiles]:
    """The files of each (scene id, scene config). All that are missing are listed at once."""
    if not folder.is_dir():
        raise OnavError(f"There is no folder of scenes at {folder}. Check --scenes.")
    missing: dict[str, None] = {}

    def find(name: str, source: str) -> Path:
        path = inside(folder, name, source)
        # --scenes may also be the dataset's own folder, such as data/scene_datasets/mp3d.
        for candidate in (path, folder / name.partition("/")[2]):
            if candidate.is_file():
                return candidate.absolute()
        missing[name] = None
        return path

    named = {(episode.scene_id, episode.scene_config): episode.file for episode in episodes}
    scenes = {
        (mesh, config): SceneFiles(
            find(mesh, f"{file}: scene_id"),
            find(config, f"{file}: scene_dataset_config") if config else None,
        )
        for (mesh, config), file in named.items()
    }
    if missing:
        raise OnavError(
            f"The episodes need scene files that are not under {folder}. Point --scenes at the "
            "folder that holds these:" + "".join(f"\n  {name}" for name in missing)
        )
    return scenes
