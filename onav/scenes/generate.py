"""`onav houses`: seeded houses with train, val and test episodes in different ones."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from onav.scenes.episodes import GOAL_TABLE, Floor
from onav.scenes.house import furnish, furniture_of
from onav.scenes.house_files import as_mesh, write_dataset_config, write_scene
from onav.scenes.house_tasks import (
    NAMES,
    SYNONYMS,
    Draw,
    Entry,
    House,
    draw_imagenav,
    draw_instance_imagenav,
    draw_pointnav,
)
from onav.scenes.instructions import draw_vln, ground_truth
from onav.scenes.layout import draw_layout
from onav.sim.builtin.walkable import find_walkable
from onav.spec.episode import file_stem
from onav.spec.protocol import Protocol, load_protocol
from onav.support.children import call_in_children
from onav.support.errors import OnavError
from onav.support.files import locked
from onav.support.fingerprints import fingerprint, stable_seed
from onav.support.hardware import usable_cores
from onav.support.ledger import Ledger
from onav.support.outputs import Output
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress
from onav.tasks.episode_file import (
    GROUND_TRUTH,
    goal_prefix,
    write_episode_file,
    write_gzipped_json,
)
from onav.tasks.recognition import TASKS, to_state

_GENERATOR_VERSION = 1
_DATASET_CONFIG = "houses/houses.scene_dataset_config.json"
_SCENE_ENDINGS = ("basis.glb", "semantic.glb", "semantic.txt")
_FEWEST_ROOMS, _MOST_ROOMS = 4, 16
_HOUSES_PER_WORKER = 10  # Fewer are not worth starting one.

HouseTask = Literal["objectnav", "ovon", "pointnav", "imagenav", "instance-imagenav", "vln"]
_DRAWS: dict[str, Draw] = {
    "pointnav": draw_pointnav,
    "imagenav": draw_imagenav,
    "instance-imagenav": draw_instance_imagenav,
    "vln": draw_vln,
}


@restores_process_state
def make_houses(
    out: str | Path,
    *,
    train: int = 100,
    val: int = 20,
    test: int = 0,
    episodes_per_house: int = 10,
    min_rooms: int = 4,
    max_rooms: int = 6,
    seed: int = 0,
    timeout: float = 600.0,
    task: HouseTask = "objectnav",
) -> None:
    """Generate furnished houses and their episodes.

    A house depends only on the seed, its split, its number and the range of rooms.

    Args:
        out: Gets scenes/, and a folder of episodes for each split.
        train: Houses in the train split.
        val: Houses in the val split.
        test: Houses in the test split.
        episodes_per_house: In every split.
        min_rooms: The fewest in a house.
        max_rooms: The most in a house.
        seed: Another gives other houses.
        timeout: Seconds after which a worker that finishes no house ends the job.
        task: Of the episodes. `ovon` is ObjectNav with several names for each category, and adds
            splits with synonyms that training lacks. `vln` has templated instructions.
    """
    if task not in get_args(HouseTask):
        raise OnavError(f"There is no task {task}. Choose from: {', '.join(get_args(HouseTask))}.")
    counts = {"train": train, "val": val, "test": test}
    if not _FEWEST_ROOMS <= min_rooms <= max_rooms <= _MOST_ROOMS:
        raise OnavError(
            f"Houses have {_FEWEST_ROOMS} to {_MOST_ROOMS} rooms; --min_rooms {min_rooms} and "
            f"--max_rooms {max_rooms} are not a range within that."
        )
    if min(counts.values()) < 0 or sum(counts.values()) == 0 or episodes_per_house < 1:
        raise OnavError("Ask for at least one house, and at least one episode in each.")
    splits, rooms = [split for split, count in counts.items() if count], (min_rooms, max_rooms)
    folders = [name for split in splits for name in _folders_of(task, split)]
    unused = {name for split in counts for name in _folders_of("ovon", split)} - set(folders)
    output = Output(out, "houses", unused=unused)
    folder, protocol = output.folder, load_protocol(TASKS.get(task, TASKS["objectnav"]).in_houses)
    writers, files = {}, {}
    for split in splits:
        for number in range(counts[split]):
            name = fingerprint((_GENERATOR_VERSION, seed, rooms, split, number))[:11]
            stem, contents = (
                f"houses/{split}/{number:05d}-{name}/{name}",
                _content_files(task, split, name),
            )
            files[name] = [*(f"scenes/{stem}.{ending}" for ending in _SCENE_ENDINGS), *contents]
            writers[name] = partial(
                _write_house,
                folder / "scenes",
                rooms,
                episodes_per_house,
                task,
                protocol,
                f"{stem}.basis.glb",
                [folder / content for content in contents],
            )
    split_files = [f"{name}/{name}.json.gz" for name in folders]
    ledger = Ledger(output, files, type(None), [f"scenes/{_DATASET_CONFIG}", *split_files])

    def write(names: list[str]) -> None:
        workers = min(usable_cores(), len(names) // _HOUSES_PER_WORKER)
        with Progress("houses", len(files), len(files) - len(names)) as progress:
            for done in call_in_children([writers[name] for name in names], workers, timeout):
                ledger.keep(names[done], b"null")
                progress.advance()

    def complete() -> None:
        write_dataset_config(folder / "scenes" / _DATASET_CONFIG, splits)
        for name in split_files:
            table = GOAL_TABLE if task == "objectnav" else {}
            write_episode_file(folder / name, table, [], {}, further=to_state(protocol))

    settings = {"generator": _GENERATOR_VERSION, "seed": seed, "rooms": rooms, **counts}
    settings |= {} if task == "objectnav" else {"task": task}
    with locked(folder / ".locks" / "houses", f"Another process is writing houses into {folder}."):
        output.claim({**settings, "episodes_per_house": episodes_per_house}, {})
        ledger.carry_out(write, complete)


def _content_files(task: str, split: str, name: str) -> list[str]:
    """A house's episodes, then those with synonyms or else their actions."""
    names = [f"{folder}/content/{name}" for folder in _folders_of(task, split)]
    return [f"{stem}.json.gz" for stem in names + [names[0] + GROUND_TRUTH] * (task == "vln")]


def _folders_of(task: str, split: str) -> list[str]:
    return [split, *[f"{split}_synonyms"] * (task == "ovon" and split != "train")]


def _write_house(
    scenes: Path,
    rooms: tuple[int, int],
    episode_count: int,
    task: str,
    protocol: Protocol,
    scene_id: str,
    contents: list[Path],
) -> None:
    random = np.random.default_rng(stable_seed(scene_id))
    room_count = int(random.integers(rooms[0], rooms[1] + 1))
    starts = None
    while starts is None:
        layout = draw_layout(random, room_count)
        if layout is None:
            continue
        things = furnish(random, layout)
        if not {thing.category for thing in things} >= GOAL_TABLE.keys():
            continue
        mesh = as_mesh(things)
        floor = Floor(find_walkable(mesh.triangles, protocol.body), layout)
        starts = floor.far_starts(things) if floor.reaches_every_room else None
    assert layout is not None
    path = scenes / scene_id
    write_scene(path, things, mesh)
    house = House(file_stem(scene_id), layout, things, floor)
    scene = {
        "scene_id": scene_id,
        "scene_dataset_config": f"./data/scene_datasets/{_DATASET_CONFIG}",
    }

    def numbered(episodes: list[Entry], prefix: str = "") -> list[Entry]:
        return [{"episode_id": f"{prefix}{i}", **scene, **each} for i, each in enumerate(episodes)]

    if task not in _DRAWS:
        episodes = numbered(floor.draw_episodes(random, starts, episode_count))
        _write_categories(random, house, task, episodes, contents)
        return
    goals: dict[str, Any] = {}
    draws = filter(None, (_DRAWS[task](random, house, goals) for _ in itertools.count()))
    # A _gt file and a leaderboard know an episode by its id alone.
    episodes = numbered(
        list(itertools.islice(draws, episode_count)), f"{house.name}-" * (task == "vln")
    )
    tables = to_state(protocol) | ({"goals": goals} if goals else {})
    write_episode_file(contents[0], {}, episodes, {}, further=tables)
    if task == "vln":
        contents[1].unlink(missing_ok=True)  # A damaged one would be read with the episodes.
        write_gzipped_json(contents[1], ground_truth(path, contents[0], protocol))


def _write_categories(
    random: np.random.Generator,
    house: House,
    task: str,
    episodes: list[Entry],
    contents: list[Path],
) -> None:
    prefix, pieces = goal_prefix(episodes[0]["scene_id"]), furniture_of(house.things).items()
    objects = {
        category: [
            house.floor.goal_entry(n, each) for n, each in pieces if each.category == category
        ]
        for category in GOAL_TABLE
    }
    if task == "objectnav":
        goals = {prefix + category: found for category, found in objects.items()}
        write_episode_file(contents[0], GOAL_TABLE, episodes, goals)
        return
    is_training = len(contents) == 1
    names = {c: each[random.integers(len(each)) * is_training] for c, each in NAMES.items()}
    for path, name_of in zip(contents, (names, SYNONYMS), strict=False):
        renamed = [
            each | {"object_category": name_of[each["object_category"]]} for each in episodes
        ]
        goals = {
            prefix + name_of[category]: [
                each | {"object_category": name_of[category]} for each in found
            ]
            for category, found in objects.items()
        }
        write_episode_file(path, {}, renamed, goals)
