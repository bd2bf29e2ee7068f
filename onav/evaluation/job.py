"""Evaluating a unit of episodes, in a worker."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from onav.evaluation.monitor import EpisodeMonitor, unplayed, with_task_scores
from onav.evaluation.pictures import FloorPlans, prediction_of, trace_of
from onav.evaluation.video import Video, in_a_strip
from onav.evaluation.wrong_stops import SceneObjects
from onav.formats import evaluation as stored
from onav.formats.evaluation import EpisodeResult, Pictures, Prediction, Trace
from onav.sim.actor import Actor
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Devices
from onav.sim.jobs.units import SimulatorJob, Unit
from onav.sim.navmesh_check import NavmeshCheck, Offsets
from onav.sim.rollout import rollout
from onav.sim.simulator import Simulator
from onav.spec.actions import Decision
from onav.spec.episode import Episode, Source
from onav.spec.pose import Vector
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.task import Task

_FILMED_FRAMES = frozenset({"rgb", "depth"})
_FILES_OF_SCORES = (
    stored.EPISODES_FILE,
    stored.PICTURES_FILE,
    stored.CURVE_FILE,
    stored.SUMMARY_FILE,
)


class UnitResults(msgspec.Struct):
    """The results of one unit's episodes, in the order of their file."""

    results: list[EpisodeResult]
    pictures: Pictures
    predictions: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET


@dataclass
class EvaluationJob(SimulatorJob):
    """The job in which an actor plays episodes, which are then scored."""

    label = "eval"
    result_type = UnitResults

    actor: Actor
    protocol: Protocol
    seed: int
    source: Source | None
    out: Path
    filmed: dict[tuple[Path, int], str]
    """The video of each episode that is to have one, by the episode's file and position."""
    predictions_file: str | None
    """Episodes without goals give this file in place of scores."""

    def __post_init__(self) -> None:
        self.final_files = _FILES_OF_SCORES
        if self.predictions_file:
            self.final_files = (self.predictions_file,)
        self.actors_frames = self.actor.frames_needed(self.protocol)
        self.sensors = self.actors_frames | {"semantic", self.protocol.aligned_depth}
        if self.filmed:
            self.sensors |= _FILMED_FRAMES

    @property
    def is_scored(self) -> bool:
        return self.predictions_file is None

    def files(self, unit: Unit) -> list[str]:
        places = [(unit.file, position) for position in unit.positions]
        return [self.filmed[place] for place in places if place in self.filmed]

    def crashed(self, result: UnitResults) -> list[str]:
        lost = (each for each in result.results if each.cause == "crashed")
        return [f"{each.scene}/{each.episode_id}" for each in lost]

    def prepare(self, devices: Devices) -> None:
        self.actor.prepare(devices)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> UnitResults:
        outcomes = {at: (unplayed(file.episode(at), "crashed"), Trace()) for at in unit.crashed}
        plans = FloorPlans(simulator, unit.scene_name)
        check = NavmeshCheck(simulator)
        objects = SceneObjects(simulator)
        watched = []
        for position in unit.positions:
            episode = file.episode(position, self.source)
            if self.is_scored and not episode.goal.is_located:
                outcomes[position] = (unplayed(episode, "unreachable"), Trace())
                continue
            film = self.filmed.get((unit.file, position))
            offsets = check.offsets(episode)
            watched.append(_Watched(self, position, episode, plans, objects, offsets, film))

        self._play(simulator, watched, file.task)
        for each in watched:
            outcomes[each.position] = (each.result, each.trace)
        ordered = [outcomes[position] for position in sorted(outcomes)]
        results = [msgspec.structs.replace(each, scene=unit.scene_name) for each, _ in ordered]
        pictures = Pictures([trace for _, trace in ordered], plans.drawn)
        if self.is_scored or not watched:
            return UnitResults(results, pictures)
        predictions = {each.episode.episode_id: each.prediction for each in watched}
        return UnitResults(results, pictures, predictions)

    def _play(self, simulator: Simulator, watched: list["_Watched"], task: Task) -> None:
        def frames(index: int) -> Collection[str]:
            return watched[index].frames_needed()

        def watch(index: int, played: Environment, seen: Observation, decision: Decision) -> None:
            watched[index].see(played, seen, decision)

        episodes = [each.episode for each in watched]
        with ExitStack() as stack:
            for each in watched:
                stack.callback(each.close_video, keep=False)  # A finished one is closed by then.
            actors = stack.enter_context(self.actor.playing(overlap=simulator.runs_elsewhere))
            rule = self.protocol.forced_stop
            ended = rollout(simulator, actors, episodes, frames, self.seed, watch, rule)
            for index, played in ended:
                watched[index].finish(played, task)


class _Watched:
    """One episode, which is followed while it is played: for its scores, its map and any video."""

    def __init__(
        self,
        job: EvaluationJob,
        position: int,
        episode: Episode,
        plans: FloorPlans,
        objects: SceneObjects,
        offsets: Offsets | None,
        film: str | None,
    ) -> None:
        self.position = position
        self.episode = episode
        self._job = job
        self._house = plans.house_of(episode)
        self._offsets = offsets
        self._film = film
        self._monitor = EpisodeMonitor(objects)
        self._shortest: list[Vector] | None = None
        self._video: Video | None = None
        self._predicted: list[Prediction] = []

    def frames_needed(self) -> Collection[str]:
        frames = self._job.actors_frames
        if self._film:
            frames |= _FILMED_FRAMES
        if self._monitor.first_sighting is None:  # Instance ids serve only to find that.
            frames |= {"semantic"}
        return frames

    def see(self, played: Environment, seen: Observation, decision: Decision) -> None:
        self._monitor.see(played, seen)
        if self._shortest is None:  # Later, its goal's slot may be another episode's.
            self._shortest = played.goal.shortest_path(self.episode.start.position)
        if decision.waypoints is not None:
            self._predicted.append(prediction_of(played, self._house, decision.waypoints))
        if self._film:
            if self._video is None:
                camera = self._job.protocol.camera
                layout = in_a_strip(camera.width / camera.height)
                self._video = Video(self._job.out / self._film, self._house, layout)
            self._video.add(played, seen, decision, self._predicted)

    def finish(self, played: Environment, task: Task) -> None:
        """Set its `result`, its `trace` and any `prediction`."""
        self.result = with_task_scores(self._monitor.result(played, self._offsets), task, played)
        film = self._film if self._video else None
        self.trace = trace_of(played, self._house, self._shortest or [], film, self._predicted)
        if not self._job.is_scored:
            self.prediction = task.prediction(played.poses, played.stopped)
        self.close_video(keep=True)

    def close_video(self, keep: bool) -> None:
        video = self._video
        self._video = None
        if video:
            video.close(keep=keep)
