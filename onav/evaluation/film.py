"""`onav film`: an evaluation's episodes again, from their stored actions, with a larger camera."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec

from onav.evaluation.pictures import FloorPlans, from_above
from onav.evaluation.report.comparison import Evaluation, read_evaluation
from onav.evaluation.video import Video, for_a_talk
from onav.formats import evaluation as stored
from onav.jobs.children import still_working
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import SimulatorJob, Unit, cut_into_units, require_objects
from onav.sim.jobs.workers import run_units
from onav.sim.simulator import Simulator
from onav.spec.actions import Decision
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.files import local_path
from onav.support.json_files import read_json
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress
from onav.support.stored_code import require_own_code
from onav.support.trust import honours_trust_code
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import Listed, read_chosen, read_split

_OUTCOMES = ("any", "success", "failure", *get_args(stored.Cause))


@restores_process_state
@honours_trust_code
def film(
    evaluation: str | Path,
    episodes: str | Path,
    scenes: str | Path,
    *,
    outcome: str = "any",
    only: Sequence[str] = (),
    limit: int = 10,
    height: int = 720,
    objects: str | Path | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> list[Path]:
    """Film chosen episodes of a finished evaluation, into its videos/. The policy is not needed.

    It returns the videos' paths. Those that exist already are kept.

    Args:
        evaluation: The evaluation's folder.
        episodes: The split that it played.
        scenes: The folder that scene ids are relative to.
        outcome: The outcome to film: `success`, `failure`, or a failure's cause, such as `stuck`.
        only: The episodes to film, each as SCENE/EPISODE_ID.
        limit: Film at most so many, from the first.
        height: The height of the videos, in pixels.
        objects: The folder of the models that Habitat-Web's episodes insert.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The workers. The simulator is the evaluation's.
    """
    for path in filter(None, (episodes, scenes, objects)):  # Finished videos would read none.
        if not local_path(path).exists():
            raise OnavError(f"There is no {path}. Check the path.")
    if limit < 1 or height % 2 or not 240 <= height <= 2160:
        raise OnavError("--limit must be at least 1, and --height even and from 240 to 2160.")
    done = read_evaluation(local_path(evaluation))
    protocol = done.summary.protocol
    require_own_code(protocol.task, done.folder / stored.SUMMARY_FILE, done.folder)
    traces = read_json(done.folder / stored.PICTURES_FILE, stored.Pictures).traces

    if isinstance(only, str):
        only = [only]
    lines = _chosen_lines(done, outcome, only, limit)
    if not all(traces[line].taken for line in lines):
        raise OnavError(
            f"{evaluation} is from an earlier release, which stored no actions. Evaluate again "
            "with a new --out."
        )
    listed = _episodes_of(done, lines, local_path(episodes))
    paths = {line: done.folder / stored.film_name(line, height) for line in lines}
    waiting = {line: listed[line] for line in lines if not paths[line].exists()}
    if waiting:
        split = read_chosen(local_path(episodes), waiting.values(), None, [protocol])
        require_objects(split, objects)
        units = cut_into_units(split, scenes, objects, 1)
        wanted = {
            (episode.file, episode.position): (traces[line], paths[line])
            for line, episode in waiting.items()
        }
        job = _Filming(_with_camera_of_height(protocol, height), wanted)
        runtime = replace(runtime, sim=done.summary.simulator.name)  # type: ignore[arg-type]
        with Progress(job.label, len(waiting), 0) as progress:
            run_units(job, units, runtime, lambda *_: progress.advance(1))
    for path in paths.values():
        if not path.exists():
            raise OnavError(f"The simulator crashed while filming {path}.")
    return list(paths.values())


def _chosen_lines(done: Evaluation, outcome: str, only: Sequence[str], limit: int) -> list[int]:
    """Return the lines of episodes.jsonl that are to be filmed."""
    if outcome not in _OUTCOMES:
        raise OnavError(f"There is no outcome {outcome}. {did_you_mean(outcome, _OUTCOMES)}")
    names = [f"{result.scene}/{result.episode_id}" for result in done.results]
    unknown = set(only).difference(names)
    if unknown:
        raise OnavError(f"There is no episode {min(unknown)}. They have names such as {names[0]}.")

    lines = []
    for line, result in enumerate(done.results):
        verdict = "success" if result.success else "failure"
        is_named = not only or names[line] in only
        if is_named and result.steps and outcome in ("any", verdict, result.cause):
            lines.append(line)
    left_out = set(only) - {names[line] for line in lines}
    if left_out:
        raise OnavError(
            f"--only names {min(left_out)}, which took no step or has another outcome than "
            f"{outcome}."
        )
    if not lines:
        log.info(f"There is nothing to film: no chosen episode has the outcome {outcome}.")
    if only and len(lines) > limit:
        raise OnavError(f"--only names {len(lines)} episodes, and --limit is {limit}. Raise it.")
    if len(lines) > limit:
        log.info(f"Filming the first {limit} of {len(lines)} episodes. --limit films more.")
    return lines[:limit]


def _episodes_of(done: Evaluation, lines: list[int], path: Path) -> dict[int, Listed]:
    """Find the episode of each line in the split at `path`."""
    split = read_split(path, None, None, [done.summary.protocol])
    by_identity = {episode.identity: episode for episode in split.episodes}
    if not all(done.results[line].identity in by_identity for line in lines):
        raise OnavError(f"{path} lacks episodes that {done.folder} played. Name its split.")
    return {line: by_identity[done.results[line].identity] for line in lines}


def _with_camera_of_height(protocol: Protocol, height: int) -> Protocol:
    width = round(height * protocol.camera.width / protocol.camera.height)
    camera = msgspec.structs.replace(protocol.camera, width=width, height=height)
    return msgspec.structs.replace(protocol, camera=camera)


@dataclass
class _Filming(SimulatorJob):
    label = "film"
    result_type = bool
    sensors = frozenset({"rgb", "depth"})

    protocol: Protocol
    wanted: dict[tuple[Path, int], tuple[stored.Trace, Path]]
    """What happened in each episode and where its video goes, by its file and position."""

    def files(self, unit: Unit) -> list[str]:
        return []

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> bool:
        camera = self.protocol.camera
        simulator.insert(())
        plans = FloorPlans(simulator, unit.scene_name)
        layout = for_a_talk(camera.width / camera.height, camera.height)
        for position in unit.positions:
            trace, path = self.wanted[unit.file, position]
            episode = file.episode(position)
            simulator.insert(episode.inserted_objects)
            played = Environment(simulator, episode)
            self._film(played, trace, Video(path, plans.house_of(episode), layout))
        return True

    def _film(self, played: Environment, trace: stored.Trace, video: Video) -> None:
        is_same = False
        try:
            for action in trace.taken:
                seen = played.observe(self.sensors)
                played.step(action)
                video.add(played, seen, Decision(action), trace.predicted or ())
                still_working()
            is_same = from_above(pose.position for pose in played.poses) == trace.path
        finally:
            video.close(keep=is_same)
        if not is_same:
            raise OnavError(
                f"The actions of {played.episode.scene}/{played.episode.episode_id} now lead "
                "elsewhere. Use the scenes and the simulator's version that were evaluated."
            )
