"""The episodes that the rounds collect in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD
from onav.sim.jobs.units import Unit, cut_into_units, refuse_unused_objects, require_objects
from onav.spec.episode import file_stem
from onav.spec.protocol import Protocol
from onav.spec.recipe import Recipe
from onav.support.errors import OnavError
from onav.support.files import local_path
from onav.tasks.split import Listed, Split, read_chosen, read_split, spread_episodes


class EpisodePool:
    """A split's episodes, without those that validation holds out or that the subset filters out.

    They are spread over the scenes. Each round takes the next ones, and begins again after all.

    Args:
        episodes: The split's file or folder.
        scenes: The folder that scene ids are relative to.
        objects: The folder of the models that episodes insert.
        protocols: The protocols that the episodes may be played under.
        recipe: The recipe, with its seed and its subset.
        per_round: The number of episodes in a round, or None for all.
        is_held_out: It says of a scene's name and an episode's id whether validation has them.
    """

    def __init__(
        self,
        episodes: str | Path,
        scenes: str | Path,
        objects: str | Path | None,
        protocols: Sequence[Protocol],
        recipe: Recipe,
        per_round: int | None,
        is_held_out: Callable[[str, str], bool],
    ) -> None:
        self.path = local_path(episodes)
        self.scenes = scenes
        self._objects = objects
        split = read_split(self.path, protocols=protocols)
        split.require_goals()
        require_objects(split, objects)
        refuse_unused_objects(self.path, split, objects)
        self.protocol = split.protocol
        self.texts = split.texts
        units = cut_into_units(split, scenes, objects, len(split.episodes))
        self._scene_names = {unit.scene_id: unit.scene_name for unit in units}

        def is_collectable(episode: Listed) -> bool:
            name = self._scene_names[episode.scene_id]
            if any(is_held_out(n, episode.episode_id) for n in (name, file_stem(episode.scene_id))):
                return False
            return recipe.subset.has_scene(name) and recipe.subset.has_goal(episode.goal_name)

        collectable = list(filter(is_collectable, split.episodes))
        if not collectable:
            raise OnavError(
                f"Validation and the subset's filters leave no episode of {self.path} to collect "
                "in. Name the training episodes."
            )
        self.split = replace(split, episodes=collectable)
        self.episodes = spread_episodes(collectable, recipe.seed)
        self.goals = tuple(sorted({episode.goal_name for episode in collectable}))
        self.per_round = min(per_round or len(collectable), len(collectable))

    def of_round(self, number: int, rollouts: int = 1) -> tuple[Split, list[Unit]]:
        """Return a round's episodes, and their units. Scenes are named as in the whole split."""
        places = range((number - 1) * self.per_round, number * self.per_round)
        chosen = [self.episodes[place % len(self.episodes)] for place in places]
        split = read_chosen(self.path, chosen, None, [self.protocol])
        most_episodes = max(1, DEMONSTRATIONS_PER_SHARD // rollouts)
        units = cut_into_units(split, self.scenes, self._objects, most_episodes)
        return split, [replace(unit, scene_name=self._scene_names[unit.scene_id]) for unit in units]
