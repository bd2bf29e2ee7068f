"""The states of a replayed demonstration, with the frames that a simulator renders for them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from onav.ingest.encoding import Encoding
from onav.ingest.replay import Replayed
from onav.mapping.ground import Navmesh, ground_along
from onav.sim.environment import GoalDistance
from onav.sim.simulator import Simulator
from onav.spec.episode import Episode, Goal
from onav.spec.goal_names import goal_key
from onav.spec.pose import Vector
from onav.spec.sensors import State
from onav.tasks.episode_file import EpisodeFile


def reads_instances(frames: Iterable[str]) -> bool:
    """Return True if any of these frames needs the scene's semantic annotations."""
    return any(name.endswith("semantic") for name in frames)


class Renderer:
    """Renders what an encoding needs, in the scene that a simulator has loaded."""

    def __init__(
        self, simulator: Simulator, file: EpisodeFile, encoding: Encoding, categories: Sequence[str]
    ) -> None:
        self._simulator = simulator
        self._file = file
        self._encoding = encoding
        self._categories = categories
        simulator.insert(())
        self._navmesh = None if simulator.is_flat else Navmesh(simulator.navmesh_triangles())

    def states(
        self, episode: Episode, replayed: Replayed, compressed: Collection[str]
    ) -> Iterator[State]:
        """Render each state in turn, without the `compressed` frames that only encoders read."""
        simulator = self._simulator
        names = self._encoding.needs.difference(compressed) | self._encoding.needs_beyond_encoders
        goal_ids = simulator.instance_ids(episode.goal)
        category_ids = self._category_ids(episode)
        ground = self._ground_under(replayed)
        crop = self._encoding.perception.crop()
        measure = self._measure_to(episode.goal)
        memory: dict[object, object] = {}

        for step, pose in enumerate(replayed.poses):
            yield State(
                step=step,
                frames=simulator.observe(pose, names),
                gps=tuple(replayed.gps[step].tolist()),
                compass=float(replayed.compass[step]),
                pose=pose,
                memory=memory,
                episode=episode,
                goal_ids=goal_ids,
                category_ids=category_ids,
                path=replayed.gps,
                ground=ground,
                crop=crop,
                measure=measure,
                photograph=simulator.photograph,
            )

    def _ground_under(self, replayed: Replayed) -> np.ndarray | None:
        """Return the triangles that the walk could reach, or None if they are level."""
        positions = np.array([pose.position for pose in replayed.poses])
        if self._navmesh is None:
            return ground_along(positions)
        return self._navmesh.ground_under(positions)

    def _measure_to(self, goal: Goal) -> Callable[[Vector], float] | None:
        """Return a function from a position to its distance, which is prepared on first use."""
        if not goal.is_located:
            return None
        distance = cache(lambda: GoalDistance(self._simulator, goal))
        return lambda position: distance().as_scored(position)

    def _category_ids(self, episode: Episode) -> Sequence[tuple[int, ...] | None]:
        """Return the instance ids of each category, with None where they are not known."""
        if not (reads_instances(self._encoding.needs) and self._simulator.has_semantics):
            return ()
        goals = self._file.scene_goals(episode.scene_id)
        by_name = {goal.name: self._simulator.instance_ids(goal) for goal in (episode.goal, *goals)}
        inserted = [(item.category, (item.id,)) for item in episode.inserted_objects]

        known: dict[str, tuple[int, ...] | None] = {}
        for name, ids in [*by_name.items(), *inserted]:
            if name:
                earlier = known.get(goal_key(name)) or ()
                known[goal_key(name)] = (*earlier, *ids) or None
        # Without the scene's table of goals, a category that is not named may still be there.
        unnamed = () if goals else None
        return [known.get(goal_key(name), unnamed) for name in self._categories]
