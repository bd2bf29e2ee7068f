"""ObjectNav, in the forms that habitat-lab, Habitat-Web, PIRLNav and OVON give its episodes."""

from dataclasses import replace

from onav.spec.episode import Goal
from onav.tasks.file_schema import EpisodeEntry, GoalObject
from onav.tasks.raw_file import RawFile, goal_of_objects, goal_prefix
from onav.tasks.task import Task

_GIBSON_CATEGORIES = {"couch": "sofa", "tv": "tv_monitor", "potted plant": "plant"}
"""Habitat-Web and PIRLNav give Gibson's goals MP3D's names."""


class _Entry(EpisodeEntry):
    object_category: str | None = None
    goals: list[GoalObject] | None = None
    scene_dataset: str | None = None
    children_object_categories: list[str] | None = None


class ObjectNav(Task):
    """Find any object of a category, and stop at one of its view points. It is the default task."""

    episode_type = _Entry

    def goal(self, episode: _Entry, file: RawFile) -> Goal:
        inline = episode.goals or []
        prefix = goal_prefix(episode.scene_id)
        category = episode.object_category
        if category is None:
            category = _only_category(inline)
        is_shared = file.has_goal(prefix + category)
        if episode.is_thda or (inline and episode.objects_in_scene):
            if is_shared and not inline:
                goal = file.shared_goal(prefix, (category,))
            else:
                goal = goal_of_objects(category, inline)
            return replace(goal, is_inserted=bool(episode.is_thda))
        if is_shared:
            # As in OVON: a kind of the goal is as good as the goal, where the scene has one.
            children = episode.children_object_categories or ()
            present = (child for child in children if file.has_goal(prefix + child))
            goal = file.shared_goal(prefix, tuple(dict.fromkeys((category, *present))))
        elif inline:
            goal = goal_of_objects(category, inline)
        else:
            raise ValueError(f"goals is empty and goals_by_category has no {prefix + category!r}")
        if not goal.is_located:
            raise ValueError(f"goals: no {category} has view_points, which ObjectNav needs")
        if episode.scene_dataset == "gibson" and category in _GIBSON_CATEGORIES:
            return replace(goal, category=_GIBSON_CATEGORIES[category])
        return goal


def _only_category(goals: list[GoalObject]) -> str:
    """Return the category that the goals name. Early files name it nowhere else."""
    named = {goal.object_category for goal in goals if goal.object_category}
    if len(named) != 1:
        raise ValueError(
            f"object_category is missing and its goals name {len(named)} categories, "
            "so this is not an ObjectNav episode"
        )
    return named.pop()
