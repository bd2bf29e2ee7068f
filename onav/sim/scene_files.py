"""Finding the files of the scenes and the inserted objects that episodes name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from onav.sim.scene_configs import DATASET, INSTANCE, OBJECT, SceneDataset, implied_dataset_config
from onav.spec.episode import scene_name
from onav.support.errors import OnavError
from onav.support.files import inside, refuse_lfs_pointer
from onav.tasks.split import Listed

IF_ON_ITS_SIDE = (
    "Habitat reads a bare GLB as Z-up. For a Y-up NAME.glb, put a NAME.stage_config.json beside it "
    'with {"render_asset": "NAME.glb", "up": [0, 1, 0], "front": [0, 0, -1]}. It reads a bare PLY, '
    "OBJ or glTF as Y-up. `onav episodes` gives the config for any mesh that is on its side."
)

Key = tuple[str, str | None]
"""This is a scene's id and config, as episodes give them."""


class BadScene(OnavError):
    """A fault in one scene's own files. Other scenes may be sound, and another try cannot help."""


class SceneFiles(NamedTuple):
    """The files of one scene."""

    file: Path
    """This is a mesh, a stage config or a scene instance."""
    dataset_config: Path | None
    objects: tuple[tuple[str, Path], ...] = ()
    """These are the templates that its episodes insert, each with its file."""
    parts: tuple[Path, ...] = ()
    """These are all the files that those stand for: meshes, annotations, furniture and configs."""


def find_scenes(
    episodes: Sequence[Listed], folder: Path, objects_folder: Path | None = None
) -> dict[Key, SceneFiles]:
    """Return the files of each scene. All that are missing are listed in one error."""
    if not folder.is_dir():
        raise OnavError(f"There is no folder of scenes at {folder}. Check --scenes.")
    templates: dict[Key, set[str]] = defaultdict(set)
    if objects_folder:
        for episode in episodes:
            templates[episode.scene_id, episode.scene_config].update(episode.object_templates or ())
    objects = _find_objects(set().union(*templates.values()), objects_folder)
    sources = {(episode.scene_id, episode.scene_config): episode.file for episode in episodes}
    finder = _Finder(folder.absolute())
    scenes = {}
    for key, source in sources.items():
        file, dataset = finder.find(*key, source)
        own = tuple((template, objects[template]) for template in sorted(templates[key]))
        parts = dataset.files_of(file)
        for _, path in own:
            parts += SceneDataset(None).files_of(path)
        scenes[key] = SceneFiles(file, dataset.config, own, tuple(parts))
    if finder.missing:
        raise OnavError(
            f"The episodes need scene files that are not under {folder}. Point --scenes at the "
            "folder that holds these:" + "".join(f"\n  {name}" for name in finder.missing)
        )
    for part in dict.fromkeys(part for scene in scenes.values() for part in scene.parts):
        refuse_lfs_pointer(part)
    return scenes


def find_each_scene(names: Iterable[str], folder: Path) -> dict[str, SceneFiles | BadScene]:
    """Return the files of each scene that is named by its path in `folder`, or else its fault."""
    finder = _Finder(folder.absolute())
    scenes: dict[str, SceneFiles | BadScene] = {}
    for name in names:
        try:
            file, dataset = finder.find(name, None, folder)
            if not file.is_file():
                raise BadScene(f"{file} is a link to a file that is not there.")
            parts = tuple(dataset.files_of(file))
            for part in parts:
                refuse_lfs_pointer(part)
            scenes[name] = SceneFiles(file, dataset.config, (), parts)
        except (OnavError, PermissionError) as fault:
            scenes[name] = BadScene(str(fault))
    return scenes


def distinct_names(scenes: Mapping[Key, SceneFiles]) -> dict[Key, str]:
    """Return each scene's name, after as many of its folders as tell it from its namesakes."""
    namesakes: dict[str, set[Path]] = defaultdict(set)
    for (scene_id, _), scene in scenes.items():
        namesakes[scene_name(scene_id)].add(scene.file)
    names = {}
    for key, scene in scenes.items():
        name = scene_name(key[0])
        names[key] = _distinct_name(name, scene.file, namesakes[name])
    return names


def _distinct_name(name: str, file: Path, namesakes: set[Path]) -> str:
    if len({each.resolve() for each in namesakes}) == 1:
        return name
    depth = 1
    while len({each.parts[-depth:] for each in namesakes}) < len(namesakes):
        depth += 1
    if depth == 1:
        return file.name
    return "/".join([*file.parts[-depth:-1], name])


class _Finder:
    """A search for scenes and their configs in one folder, which notes those that are missing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._dataset = cache(SceneDataset)
        self.missing: dict[str, None] = {}

    def find(self, scene_id: str, config_id: str | None, source: Path) -> tuple[Path, SceneDataset]:
        """Return a scene's file and its dataset. `source` is the file that names them."""
        file = self._file(scene_id, f"{source}: scene_id")
        is_handle = file is None and not PurePosixPath(scene_id).suffix
        config = None
        if config_id:
            config = self._file(config_id, f"{source}: scene_dataset_config")
        if config is None and file is not None:
            if file.name.endswith(INSTANCE):
                config = _config_above(file.parents)
            else:
                config = implied_dataset_config(file)
        elif config_id is None and is_handle:
            config = _config_above([self._folder])
        dataset = self._dataset(config)
        if is_handle:
            file = dataset.scene(scene_id)
        if file is None:
            self.missing[scene_id] = None
        if config is None and config_id:
            self.missing[config_id] = None
        return file or self._folder / scene_id, dataset

    def _file(self, name: str, source: str) -> Path | None:
        inside(self._folder, name, source)
        candidates = (self._folder / place for place in self._places(PurePosixPath(name)))
        return next((path for path in candidates if path.is_file()), None)

    def _places(self, name: PurePosixPath) -> Iterator[PurePosixPath]:
        yield name
        # --scenes may also be the dataset's own folder, such as data/scene_datasets/mp3d.
        yield PurePosixPath(*name.parts[1:])
        if self._folder.name in name.parts:
            yield PurePosixPath(*name.parts[name.parts.index(self._folder.name) + 1 :])
        if "gibson" in str(name):  # Where Habitat-Web's and PIRLNav's loaders look instead.
            yield PurePosixPath("gibson_semantic", name.name)


def _config_above(folders: Iterable[Path]) -> Path | None:
    """Return the nearest dataset config, for episodes that leave it to habitat-lab's settings."""
    for folder in folders:
        configs = list(folder.glob("[!.]*" + DATASET))
        if len(configs) > 1:
            raise OnavError(
                f"{folder} holds several scene dataset configs, and the episodes name none. "
                "Give them a scene_dataset_config."
            )
        if configs:
            return configs[0]
    return None


def _find_objects(templates: set[str], folder: Path | None) -> dict[str, Path]:
    """Return each template's object config or else its mesh, from anywhere under `folder`."""
    if folder is None:
        return {}
    if not folder.is_dir():
        raise OnavError(f"There is no folder of objects at {folder}. Check --objects.")
    present = {}
    for ending in (".glb", OBJECT):
        for path in sorted(folder.rglob("*" + ending), reverse=True):
            present[path.name.removesuffix(ending)] = path.absolute()
    names = {each: each.removesuffix(OBJECT).removesuffix(".glb") for each in templates}
    missing = sorted(set(names.values()) - present.keys())
    if missing:
        raise OnavError(
            f"The episodes insert objects that are not under {folder}. Point --objects at the "
            f"folder that holds the {OBJECT} or .glb of these:"
            + "".join(f"\n  {name}" for name in missing)
        )
    return {template: present[name] for template, name in names.items()}
