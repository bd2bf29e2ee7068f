"""Drawing the episodes of one scene, for `onav episodes`."""

import math
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from onav.jobs.children import still_working
from onav.scenes.episodes import Entry, goal_entry
from onav.scenes.indoors import SURVEY_CAMERAS, SURVEY_DEPTH
from onav.scenes.labels import GoalLabels
from onav.scenes.landmarks import telling_yaw
from onav.scenes.mesh_check import check_mesh
from onav.scenes.sampling import Sampler
from onav.scenes.tally import TALLY_FILE, Outcome
from onav.sim.jobs.runtime import Devices, Runtime, open_simulator
from onav.sim.jobs.units import Job, Piece
from onav.sim.scene_files import BadScene, SceneFiles
from onav.sim.simulator import Simulator
from onav.spec.episode import file_stem
from onav.spec.pose import Vector
from onav.spec.protocol import Protocol
from onav.support.fingerprints import stable_seed
from onav.tasks.episode_file import goal_prefix, write_episode_file
from onav.tasks.recognition import task_name, to_state
from onav.tasks.task import in_words

SPLIT_FILE = "episodes.json.gz"
_FAILURES_ALLOWED = 30
_TRIES_FOR_AN_IMAGE = 100
_CHECKING_WIDTH = 64


class _NoGoal(Exception):
    """No further goal can be found in the scene."""


@dataclass
class EpisodesJob(Job[Piece]):
    """Each piece of this job is one scene. `goal_table` is empty but for ObjectNav."""

    label = "episodes"
    result_type = Outcome
    final_files = (TALLY_FILE, SPLIT_FILE)

    scenes: dict[str, SceneFiles | BadScene]
    protocol: Protocol
    goal_table: dict[str, int]
    count: int
    distances: tuple[float, float]
    seed: int
    runtime: Runtime
    out: Path

    def pieces(self) -> list[Piece]:
        return [
            Piece(name=f"{number:06d}", file=scene_id, positions=tuple(range(self.count)), cost=1)
            for number, scene_id in enumerate(self.scenes)
        ]

    def files(self, unit: Piece) -> list[str]:
        return [f"content/{unit.name}-{file_stem(str(unit.file))}.json.gz"]

    def prepare(self, devices: Devices) -> None:
        self._gpu = devices.render

    def do(self, piece: Piece) -> Outcome:
        outcome = Outcome(str(piece.file), 0, goals=[])
        try:
            self._make(outcome, self.out / self.files(piece)[0])
        except BadScene as fault:
            outcome.problem = str(fault).rstrip(".")
        return outcome

    def checked_scene(self, scene_id: str) -> SceneFiles:
        scene = self.scenes[scene_id]
        if isinstance(scene, BadScene):
            raise scene
        check_mesh(scene)
        return scene

    def _make(self, outcome: Outcome, path: Path) -> None:
        scene_id = outcome.scene
        scene = self.checked_scene(scene_id)
        still_working()
        random = np.random.default_rng(stable_seed(self.seed, scene_id))
        with closing(self.open_simulator()) as simulator:
            simulator.load(scene)
            sampler = Sampler(simulator, random, self.distances)
            goals = {}
            if self.goal_table:
                labels = labels_of(simulator)
                outcome.near_misses = GoalLabels(self.goal_table).near_misses(labels.values())
                goals = self.object_goals(sampler, labels, outcome.near_misses)
                outcome.goals = sorted(goals)
            drawn = self._draw(simulator, sampler, random, goals)
        episodes = [{"episode_id": str(i), "scene_id": scene_id} | e for i, e in enumerate(drawn)]
        keyed = {goal_prefix(scene_id) + category: found for category, found in goals.items()}
        write_episode_file(path, self.goal_table, episodes, keyed, further=to_state(self.protocol))
        outcome.episodes = len(episodes)

    def open_simulator(self) -> Simulator:
        """Open one with small frames, and with colours only for a task that looks at them."""
        camera = self.protocol.camera
        height = max(1, camera.height * _CHECKING_WIDTH // camera.width)
        camera = replace(camera, width=_CHECKING_WIDTH, height=height)
        small = replace(self.protocol, camera=camera, cameras=SURVEY_CAMERAS, task=None)
        frames = [SURVEY_DEPTH, small.aligned_depth]
        if self.goal_table:
            frames.append("semantic")
        if task_name(self.protocol) == "imagenav":
            frames.append("rgb")
        return open_simulator(self.runtime, small, frames, self._gpu)

    def object_goals(
        self, sampler: Sampler, labels: dict[int, str], near_misses: dict[str, dict[str, int]]
    ) -> dict[str, list[Entry]]:
        """Return the objects of each category that are in view from a floor indoors."""
        if not labels:
            raise BadScene("it has no annotations of a scan")
        goal_of = GoalLabels(self.goal_table).goal_of
        wanted = [number for number, label in labels.items() if goal_of(label)]
        goals = defaultdict(list)
        for number, box in sampler.boxes(wanted).items():
            category = goal_of(labels[number])
            views = [(pose.position, pose.rotation) for pose in sampler.view_points(number, box)]
            if category and views:
                centre = box.mean(axis=0).round(5)
                goals[category].append(goal_entry(number, labels[number], category, centre, views))
        if not goals:
            problem = f"it has no {', '.join(self.goal_table)} in view from a floor indoors"
            similar = {label for misses in near_misses.values() for label in misses}
            if similar:
                problem += f". Similar labels: {', '.join(sorted(similar))}"
            raise BadScene(problem)
        return goals

    def _draw(
        self,
        simulator: Simulator,
        sampler: Sampler,
        random: np.random.Generator,
        goals: dict[str, list[Entry]],
    ) -> list[Entry]:
        """Draw episodes until there are enough or too many fail in a row. Categories take turns."""
        episodes: list[Entry] = []
        categories = cycle(random.permutation(sorted(goals)).tolist())
        problem = "no start is from {:g} to {:g} m from a goal".format(*self.distances)
        failures = 0
        while len(episodes) < self.count and failures < _FAILURES_ALLOWED:
            try:
                if goals:
                    category = next(categories)
                    episode = _object_episode(sampler, category, goals[category])
                else:
                    episode = self._point_episode(simulator, sampler, random)
            except _NoGoal as lack:
                problem = str(lack)
                break
            if episode:
                episodes.append(episode)
                failures = 0
            else:
                failures += 1
        if not episodes:
            raise BadScene(problem)
        return episodes

    def _point_episode(
        self, simulator: Simulator, sampler: Sampler, random: np.random.Generator
    ) -> Entry | None:
        info = {}
        if task_name(self.protocol) == "imagenav":
            point, info["goal_yaw"] = _image_goal(simulator, sampler, random)
        else:
            point = _point_goal(sampler)
        start = sampler.start_for(np.array([point]))
        if start is None:
            return None
        start["info"] |= info
        return start | {"goals": [{"position": point, "radius": self.protocol.success_distance}]}


def labels_of(simulator: Simulator) -> dict[int, str]:
    return {number: in_words(label).casefold() for number, label in simulator.labels().items()}


def _point_goal(sampler: Sampler) -> Vector:
    point = sampler.point()
    if point is None:
        raise _NoGoal("it has no floor indoors, but only roofs or furniture to stand on")
    return point


def _image_goal(
    simulator: Simulator, sampler: Sampler, random: np.random.Generator
) -> tuple[Vector, float]:
    for _ in range(_TRIES_FOR_AN_IMAGE):
        point = _point_goal(sampler)
        yaw = telling_yaw(simulator, point, random.uniform(-math.pi, math.pi))
        if yaw is not None:
            return point, yaw
    raise _NoGoal("its images show only bare walls or darkness, so none could be told as a goal")


def _object_episode(sampler: Sampler, category: str, objects: list[Entry]) -> Entry | None:
    views = (view for item in objects for view in item["view_points"])
    start = sampler.start_for(np.array([view["agent_state"]["position"] for view in views]))
    if start is None:
        return None
    return start | {"goals": [], "object_category": category}
