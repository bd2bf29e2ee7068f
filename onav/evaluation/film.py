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
from onav.tasks.split import read_chosen, read_split

_OUTCOMES = ("any", "success", "failure", *get_args(stored.Cause))


@dataclass
class _Filming(SimulatorJob):
    label, result_type, sensors = "film", bool, frozenset({"rgb", "depth"})

    protocol: Protocol
    wanted: dict[tuple[Path, int], tuple[stored.Trace, Path]]
    """By the episode's file and position: what happened, and where its video goes."""

    def files(self, unit: Unit) -> list[str]:
        return []

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> bool:
        camera = self.protocol.camera
        simulator.insert(())
        plans = FloorPlans(simulator, unit.scene_name)
        layout = for_a_talk(camera.width / camera.height, camera.height)
        for position in unit.positions:
            (trace, path), episode = self.wanted[unit.file, position], file.episode(position)
            simulator.insert(episode.inserted_objects)
            played = Environment(simulator, episode)
            video, is_same = Video(path, plans.house_of(episode), layout), False
            try:
                for action in stored.actions_in(trace.actions or ""):
                    seen = played.observe(self.sensors)
                    played.step(action)
                    video.add(played, seen, Decision(action))
                    still_working()
                is_same = from_above(pose.position for pose in played.poses) == trace.path
            finally:
                video.close(keep=is_same)
            if not is_same:
                raise OnavError(
                    f"The actions of {episode.scene}/{episode.episode_id} now lead elsewhere. Use "
                    "the scenes and the simulator's version that were evaluated."
                )
        return True


def _chosen(evaluation: Evaluation, outcome: str, only: Sequence[str]) -> list[int]:
    if outcome not in _OUTCOMES:
        raise OnavError(f"There is no outcome {outcome}. {did_you_mean(outcome, _OUTCOMES)}")
    names = [f"{result.scene}/{result.episode_id}" for result in evaluation.results]
    if unknown := sorted(set(only) - set(names)):
        raise OnavError(f"There is no episode {unknown[0]}. They have names such as {names[0]}.")
    lines = [
        line
        for line, (name, result) in enumerate(zip(names, evaluation.results, strict=True))
        if outcome in ("any", result.cause, "success" if result.success else "failure")
        and (name in only or not only)
        and result.steps
    ]
    if left_out := sorted(set(only) - {names[line] for line in lines}):
        raise OnavError(
            f"--only names {left_out[0]}, which took no step or has another outcome than {outcome}."
        )
    return lines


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

    Returns the videos' paths. Those that exist already are kept.

    Args:
        evaluation: Its folder.
        episodes: The split that it played.
        scenes: The folder that scene ids are relative to.
        outcome: `success`, `failure`, or one cause of failure, such as `stuck`.
        only: Episodes, each as SCENE/EPISODE_ID.
        limit: At most so many, from the first.
        height: Of the videos, in pixels.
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
    task = done.summary.protocol.task
    require_own_code(task, done.folder / stored.SUMMARY_FILE, done.folder)
    traces = read_json(done.folder / stored.PICTURES_FILE, stored.Pictures).traces
    if not (lines := _chosen(done, outcome, [only] if isinstance(only, str) else only)):
        log.info(f"There is nothing to film: no chosen episode has the outcome {outcome}.")
    if only and len(lines) > limit:
        raise OnavError(f"--only names {len(lines)} episodes, and --limit is {limit}. Raise it.")
    if len(lines) > limit:
        log.info(f"Filming the first {limit} of {len(lines)} episodes. --limit films more.")
    paths = {line: done.folder / stored.film_name(line, height) for line in lines[:limit]}
    if not all(traces[line].actions for line in paths):
        raise OnavError(
            f"{evaluation} is from an earlier release, which stored no actions. Evaluate again "
            "with a new --out."
        )
    protocol, change = done.summary.protocol, msgspec.structs.replace
    listed = {
        e.identity: e for e in read_split(local_path(episodes), None, None, [protocol]).episodes
    }
    if not all(done.results[line].identity in listed for line in paths):
        raise OnavError(f"{episodes} lacks episodes that {evaluation} played. Name its split.")
    waiting = {
        line: listed[done.results[line].identity] for line, p in paths.items() if not p.exists()
    }
    if waiting:
        split = read_chosen(local_path(episodes), waiting.values(), None, [protocol])
        require_objects(split, objects)
        width = round(height * protocol.camera.width / protocol.camera.height)
        large = change(protocol, camera=change(protocol.camera, width=width, height=height))
        job = _Filming(
            large, {(e.file, e.position): (traces[n], paths[n]) for n, e in waiting.items()}
        )
        runtime = replace(runtime, sim=done.summary.simulator.name)  # type: ignore[arg-type]
        with Progress(job.label, len(waiting), 0) as progress:
            units = cut_into_units(split, scenes, objects, 1)
            run_units(job, units, runtime, lambda *_: progress.advance(1))
    if lost := [path for path in paths.values() if not path.exists()]:
        raise OnavError(f"The simulator crashed while filming {lost[0]}.")
    return list(paths.values())
