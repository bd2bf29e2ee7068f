"""Box houses, which are made of onav's own shapes: from a layout to a scene and its episodes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onav.scenes import house_tasks
from onav.scenes.episodes import GOAL_TABLE, Entry, draw_object_episodes
from onav.scenes.house import furniture_of
from onav.scenes.house_files import as_mesh, numbered_episodes, write_scene
from onav.scenes.house_kind import HouseId, HouseKind, HouseRequest
from onav.scenes.instructions import draw_vln, ground_truth
from onav.scenes.storeys import Storeys, draw_house
from onav.support.errors import OnavError
from onav.support.fingerprints import stable_seed
from onav.tasks.episode_file import (
    GROUND_TRUTH,
    goal_prefix,
    write_episode_file,
    write_gzipped_json,
)
from onav.tasks.recognition import to_state

_DRAWS = {
    "pointnav": house_tasks.draw_pointnav,
    "imagenav": house_tasks.draw_imagenav,
    "instance-imagenav": house_tasks.draw_instance_imagenav,
    "vln": draw_vln,
}
"""These tasks draw a goal for each episode. The others' goals are categories."""


class BoxHouses(HouseKind):
    """Houses of rectangular rooms on one or more floors, with episodes of any task."""

    def __init__(self, request: HouseRequest) -> None:
        super().__init__(request)
        if request.floors > 1:
            if request.task == "vln":
                raise OnavError("Templated instructions keep to one floor. Leave out --floors.")
            self.settings["floors"] = request.floors

    def goal_tables(self, split: str) -> dict[str, dict[str, int]]:
        if self.request.task == "objectnav":
            return {split: GOAL_TABLE}
        if self.request.task == "ovon" and split != "train":
            return {split: {}, f"{split}_synonyms": {}}
        return {split: {}}

    def files_of(self, house: HouseId) -> list[str]:
        files = super().files_of(house)
        if self.request.task == "vln":
            files.append(house.episode_file(house.split, GROUND_TRUTH))
        return files

    def house_writer(self, house: HouseId) -> Callable[[], None]:
        return partial(self._write_house, house)

    def _write_house(self, house: HouseId) -> None:
        request = self.request
        random = np.random.default_rng(stable_seed(house.scene_id))
        storeys, starts = draw_house(random, request.rooms, request.floors, request.protocol.body)
        write_scene(request.out / house.scene_file(), storeys.things, as_mesh(storeys.things))
        if request.task in _DRAWS:
            self._write_drawn_goals(random, house, storeys)
            return
        in_turn = {name: starts[name] for name in random.permutation(list(GOAL_TABLE)).tolist()}
        episodes = draw_object_episodes(random, in_turn, request.episodes_per_house)
        episodes = numbered_episodes(episodes, house.scene_id)
        for folder, table in self.goal_tables(house.split).items():
            names = self._category_names(random, folder)
            renamed = [e | {"object_category": names[e["object_category"]]} for e in episodes]
            goals = _goals_by_category(house, storeys, names)
            write_episode_file(request.out / house.episode_file(folder), table, renamed, goals)

    def _category_names(self, random: np.random.Generator, folder: str) -> dict[str, str]:
        """Return what one house's episodes in `folder` call each category."""
        if self.request.task == "objectnav":
            return {category: category for category in GOAL_TABLE}
        if folder.endswith("_synonyms"):
            return house_tasks.SYNONYMS
        all_names = house_tasks.NAMES.items()
        if folder == "train":
            return {category: names[random.integers(len(names))] for category, names in all_names}
        return {category: names[0] for category, names in all_names}

    def _write_drawn_goals(
        self, random: np.random.Generator, house: HouseId, storeys: Storeys
    ) -> None:
        request = self.request
        drawn = house_tasks.House(house.name, storeys, goals={})
        episodes: list[Entry] = []
        while len(episodes) < request.episodes_per_house:
            episode = _DRAWS[request.task](random, drawn)
            if episode is not None:
                episodes.append(episode)
        id_prefix = ""
        if request.task == "vln":  # A _gt file and a leaderboard know an episode by its id alone.
            id_prefix = f"{house.name}-"
        episodes = numbered_episodes(episodes, house.scene_id, id_prefix)
        further = to_state(request.protocol)
        if drawn.goals:
            further = further | {"goals": drawn.goals}
        path = request.out / house.episode_file(house.split)
        write_episode_file(path, {}, episodes, {}, further=further)
        if request.task == "vln":
            truth_file = request.out / house.episode_file(house.split, GROUND_TRUTH)
            truth_file.unlink(missing_ok=True)  # A damaged one would be read with the episodes.
            truth = ground_truth(request.out / house.scene_file(), path, request.protocol)
            write_gzipped_json(truth_file, truth)


def _goals_by_category(
    house: HouseId, storeys: Storeys, names: dict[str, str]
) -> dict[str, list[Entry]]:
    prefix = goal_prefix(house.scene_id)
    goals: dict[str, list[Entry]] = {prefix + names[category]: [] for category in GOAL_TABLE}
    for number, thing in furniture_of(storeys.things).items():
        if thing.category in GOAL_TABLE:
            name = names[thing.category]
            goal = storeys.floor_of(thing).goal_of(number, thing)
            goals[prefix + name].append(goal | {"object_category": name})
    return goals
