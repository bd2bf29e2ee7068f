"""One house of onav's own shapes, from its layout to its scene and its episodes."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from onav.scenes.episodes import GOAL_TABLE, draw_episodes
from onav.scenes.house import furniture_of
from onav.scenes.house_files import as_mesh, scene_fields, write_scene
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
from onav.scenes.storeys import draw_house
from onav.spec.episode import file_stem
from onav.spec.protocol import Protocol
from onav.support.fingerprints import stable_seed
from onav.tasks.episode_file import goal_prefix, write_episode_file, write_gzipped_json
from onav.tasks.recognition import to_state

_DRAWS: dict[str, Draw] = {
    "pointnav": draw_pointnav,
    "imagenav": draw_imagenav,
    "instance-imagenav": draw_instance_imagenav,
    "vln": draw_vln,
}


def write_house(
    scenes: Path,
    rooms: tuple[int, int],
    floor_count: int,
    episode_count: int,
    task: str,
    protocol: Protocol,
    scene_id: str,
    contents: list[Path],
) -> None:
    random = np.random.default_rng(stable_seed(scene_id))
    room_count = int(random.integers(rooms[0], rooms[1] + 1))
    storeys = starts = None
    while storeys is None or starts is None:
        storeys = draw_house(random, room_count, floor_count, protocol.body)
        starts = None if storeys is None else storeys.starts_by_category()
    path = scenes / scene_id
    write_scene(path, storeys.things, as_mesh(storeys.things))
    house = House(file_stem(scene_id), storeys)
    scene = scene_fields(scene_id)

    def numbered(episodes: list[Entry], prefix: str = "") -> list[Entry]:
        return [{"episode_id": f"{prefix}{i}", **scene, **each} for i, each in enumerate(episodes)]

    if task not in _DRAWS:
        episodes = numbered(draw_episodes(random, starts, episode_count))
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
    prefix = goal_prefix(episodes[0]["scene_id"])
    pieces = furniture_of(house.storeys.things).items()
    objects = {
        category: [
            house.storeys.floor_of(thing).goal_entry(number, thing)
            for number, thing in pieces
            if thing.category == category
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
