"""Evaluating a unit of episodes, in a worker."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from onav.evaluation.agents import EvaluatedAgent
from onav.evaluation.monitor import EpisodeMonitor, unplayed, with_task_scores
from onav.evaluation.pictures import FloorPlans, trace_of
from onav.evaluation.video import Video, in_a_strip
from onav.formats.evaluation import (
    CURVE_FILE,
    EPISODES_FILE,
    PICTURES_FILE,
    PREDICTIONS_FILE,
    SUMMARY_FILE,
    EpisodeResult,
    Pictures,
    Trace,
)
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Devices
from onav.sim.jobs.units import SimulatorJob, Unit
from onav.sim.navmesh_check import NavmeshCheck
from onav.sim.rollout import rollout
from onav.sim.simulator import Simulator
from onav.spec.actions import Decision
from onav.spec.episode import Source
from onav.spec.pose import Vector
from onav.spec.sensors import Observation
from onav.tasks.episode_file import EpisodeFile


class UnitResults(msgspec.Struct):
    results: list[EpisodeResult]
    pictures: Pictures
    predictions: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET


@dataclass
class EvaluationJob(SimulatorJob):
    label, result_type = "eval", UnitResults

    agent: EvaluatedAgent
    seed: int
    source: Source | None
    out: Path
    filmed: dict[tuple[Path, int], str]
    """The video of each episode, by its file and position, that is to have one."""
    is_scored: bool = True

    def __post_init__(self) -> None:
        self.protocol = self.agent.protocol
        scores = (EPISODES_FILE, PICTURES_FILE, CURVE_FILE, SUMMARY_FILE)
        self.final_files = scores if self.is_scored else (PREDICTIONS_FILE,)
        self.sensors = self.agent.sensors | {"semantic"}
        if self.filmed:
            self.sensors |= {"rgb", "depth"}

    def files(self, unit: Unit) -> list[str]:
        return [name for p in unit.positions if (name := self.filmed.get((unit.file, p)))]

    def crashed(self, result: UnitResults) -> list[str]:
        lost = (each for each in result.results if each.cause == "crashed")
        return [f"{each.scene}/{each.episode_id}" for each in lost]

    def prepare(self, devices: Devices) -> None:
        self.agent.prepare(devices)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> UnitResults:
        outcomes = {p: (unplayed(file.episode(p), "crashed"), Trace()) for p in unit.crashed}
        episodes = {position: file.episode(position, self.source) for position in unit.positions}
        for position in [
            p for p, episode in episodes.items() if self.is_scored and not episode.goal.is_located
        ]:
            outcomes[position] = (unplayed(episodes.pop(position), "unreachable"), Trace())
        positions, plans, camera = (
            list(episodes),
            FloorPlans(simulator, unit.scene_name),
            self.protocol.camera,
        )
        houses = [plans.house_of(episode) for episode in episodes.values()]
        offsets = list(map(NavmeshCheck(simulator).offsets, episodes.values()))
        monitors: dict[int, EpisodeMonitor] = defaultdict(EpisodeMonitor)
        videos: dict[int, Video] = {}
        predictions, shortest = {}, dict[int, list[Vector]]()

        def sensors(index: int) -> frozenset[str]:
            """Instance ids serve only to find the goal's first sighting."""
            is_filmed = (unit.file, positions[index]) in self.filmed
            drawn = {"rgb", "depth"} if is_filmed else set()
            is_sought = monitors[index].first_sighting is None
            return self.agent.sensors | drawn | ({"semantic"} if is_sought else set())

        def watch(index: int, played: Environment, seen: Observation, decision: Decision) -> None:
            monitors[index].see(played, seen)
            if index not in shortest:  # Later, its goal's slot may be another episode's.
                shortest[index] = played.goal.shortest_path(played.episode.start.position)
            if path := self.filmed.get((unit.file, positions[index])):
                if index not in videos:
                    videos[index] = Video(
                        self.out / path, houses[index], in_a_strip(camera.width / camera.height)
                    )
                videos[index].add(played, seen, decision)

        try:
            with self.agent.acting():
                actors = self.agent.actors(overlap=simulator.runs_elsewhere)
                for index, played in rollout(
                    simulator, actors, list(episodes.values()), sensors, self.seed, watch
                ):
                    result = monitors[index].result(played, offsets[index])
                    result = with_task_scores(result, file.task, played)
                    film = (
                        self.filmed.get((unit.file, positions[index])) if index in videos else None
                    )
                    trace = trace_of(played, houses[index], shortest.get(index, []), film)
                    outcomes[positions[index]] = (result, trace)
                    if not self.is_scored:
                        prediction = file.task.prediction(played.poses, played.stopped)
                        predictions[index] = (played.episode.episode_id, prediction)
                    if index in videos:
                        videos.pop(index).close(keep=True)
        finally:
            for video in videos.values():
                video.close(keep=False)
        ordered = [outcomes[position] for position in sorted(outcomes)]
        results = [msgspec.structs.replace(r, scene=unit.scene_name) for r, _ in ordered]
        pictures = Pictures([trace for _, trace in ordered], plans.drawn)
        by_id = dict(predictions[index] for index in sorted(predictions))
        return UnitResults(results, pictures, by_id or msgspec.UNSET)
