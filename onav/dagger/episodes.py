"""The episodes that the rounds collect in."""

from dataclasses import replace
from pathlib import Path

from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD
from onav.sim.jobs.units import Unit, cut_into_units, refuse_unused_objects, require_objects
from onav.spec.episode import file_stem
from onav.support.errors import OnavError
from onav.tasks.split import Listed, Split, read_chosen, read_split, spread_episodes
from onav.training.setup import Setup


class EpisodePool:
    """A split's episodes, without those that validation holds out or that the subset filters out.

    They are spread over the scenes. Each round takes the next ones, and begins again after all.
    """

    def __init__(
        self, path: Path, scenes: str | Path, objects: str | Path | None, cloning: Setup
    ) -> None:
        self.path = path
        self.scenes = scenes
        self._objects = objects
        split = read_split(path, protocols=cloning.corpus.inputs.protocols)
        split.require_goals()
        require_objects(split, objects)
        refuse_unused_objects(path, split, objects)
        self.protocol = split.protocol
        self.texts = split.texts
        units = cut_into_units(split, scenes, objects, len(split.episodes))
        self._scene_names = {unit.scene_id: unit.scene_name for unit in units}

        collectable = self._collectable(split.episodes, cloning)
        if not collectable:
            raise OnavError(
                f"Validation and the subset's filters leave no episode of {path} to collect in. "
                "Name the training episodes."
            )
        self.episodes = spread_episodes(collectable, cloning.recipe.seed)
        self.goals = tuple(sorted({episode.goal_name for episode in collectable}))
        self.per_round = min(cloning.recipe.dagger.episodes or len(collectable), len(collectable))

    def of_round(self, number: int) -> tuple[Split, list[Unit]]:
        """Return a round's episodes, and their units. Scenes are named as in the whole split."""
        places = range((number - 1) * self.per_round, number * self.per_round)
        chosen = [self.episodes[place % len(self.episodes)] for place in places]
        split = read_chosen(self.path, chosen, None, [self.protocol])
        units = cut_into_units(split, self.scenes, self._objects, DEMONSTRATIONS_PER_SHARD)
        return split, [replace(unit, scene_name=self._scene_names[unit.scene_id]) for unit in units]

    def _collectable(self, episodes: list[Listed], cloning: Setup) -> list[Listed]:
        held = set(cloning.held_out)
        held_episodes = {(each.entry.scene, each.entry.episode_id) for each in held}
        others = [each for each in cloning.corpus.demonstrations if each not in held]
        held_scenes = {scene for scene, _ in held_episodes} - {each.entry.scene for each in others}
        subset = cloning.recipe.subset

        collectable = []
        for episode in episodes:
            name = self._scene_names[episode.scene_id]
            is_held = any(
                scene in held_scenes or (scene, episode.episode_id) in held_episodes
                for scene in (name, file_stem(episode.scene_id))
            )
            if not is_held and subset.has_scene(name) and subset.has_goal(episode.goal_name):
                collectable.append(episode)
        return collectable
