"""`onav film`: an evaluation's episodes again, from their stored actions, with a larger camera."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from onav.evaluation.agents import kind_of, stored_policy
from onav.evaluation.failures import explained
from onav.evaluation.film_choice import Choice
from onav.evaluation.pictures import FloorPlans, require_same_path
from onav.evaluation.report.comparison import Evaluation, read_evaluation
from onav.evaluation.video import Video, for_a_talk
from onav.formats import evaluation as stored
from onav.formats.hub import local_policy
from onav.jobs.children import still_working
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import SimulatorJob, Unit, cut_into_units, require_objects
from onav.sim.jobs.workers import run_units
from onav.sim.simulator import Simulator
from onav.spec.actions import Decision
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError
from onav.support.files import local_path
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.support.progress import Progress
from onav.support.stored_code import require_own_code
from onav.support.trust import honours_trust_code
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import Listed, Split, read_chosen, read_split

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy


@public_function
@honours_trust_code
def film(
    evaluation: str | Path,
    episodes: str | Path,
    scenes: str | Path,
    *,
    policy: str | Path | None = None,
    outcome: str = "any",
    goal: str | None = None,
    stopped_at: str | None = None,
    only: Sequence[str] = (),
    limit: int = 10,
    height: int = 720,
    objects: str | Path | None = None,
    agent_options: Mapping[str, Any] | None = None,
    goal_vectors: str | Path | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> list[Path]:
    """Film chosen episodes of a finished evaluation, into its videos/.

    It replays the stored actions, and returns the videos' paths. Videos that exist are kept.

    Args:
        evaluation: The evaluation's folder.
        episodes: The split that it played.
        scenes: The folder that scene ids are relative to.
        policy: The policy that was evaluated. With it, the videos also show what the policy
            received at each step, and its probabilities or its predicted path.
        outcome: The outcome to film: `success`, `failure`, an ending such as `wrong stop`, or what
            a failure saw, such as `saw it and left`.
        goal: Film only the episodes that sought this goal.
        stopped_at: Film only the wrong STOPs at an object with this label, or at `goal` or
            `nothing`.
        only: The episodes to film, each as SCENE/EPISODE_ID.
        limit: Film at most so many, from the first.
        height: The height of the videos, in pixels.
        objects: The folder of the models that Habitat-Web's episodes insert.
        agent_options: With `policy`, the acting options whose values the evaluation withholds.
        goal_vectors: With `policy`, the file of further goals that the evaluation was given.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The workers and their devices. The simulator is the evaluation's.
    """
    for path in filter(None, (episodes, scenes, objects)):  # Finished videos would read none.
        if not local_path(path).exists():
            raise OnavError(f"There is no {path}. Check the path.")
    if limit < 1 or height % 2 or not 240 <= height <= 2160:
        raise OnavError("--limit must be at least 1, and --height even and from 240 to 2160.")
    if policy is None and (agent_options or goal_vectors or runtime.model_devices):
        raise OnavError("--agent_options, --goal_vectors and --model_devices go with --policy.")
    done = read_evaluation(local_path(evaluation))
    protocol = done.summary.protocol
    require_own_code(protocol.task, done.folder / stored.SUMMARY_FILE, done.folder)
    traces = read_json(done.folder / stored.PICTURES_FILE, stored.Pictures).traces
    evaluated = None
    if policy is not None:
        evaluated = _evaluated_policy(done, policy, trust_code)

    if isinstance(only, str):
        only = [only]
    choice = Choice(outcome, goal, stopped_at, only)
    lines = choice.lines_among(explained(done.results, traces, protocol), limit)
    if not all(traces[line].taken for line in lines):
        raise OnavError(
            f"{evaluation} is from an earlier release, which stored no actions. Evaluate again "
            "with a new --out."
        )
    played = _played_split(done, local_path(episodes))
    listed = _episodes_of(done, lines, played, episodes)
    shows_policy = evaluated is not None
    paths = {line: done.folder / stored.film_name(line, height, shows_policy) for line in lines}
    waiting = {line: listed[line] for line in lines if not paths[line].exists()}
    if waiting:
        split = read_chosen(local_path(episodes), waiting.values(), None, [protocol])
        require_objects(split, objects)
        units = cut_into_units(split, scenes, objects, 1)
        wanted = {
            (episode.file, episode.position): (traces[line], paths[line])
            for line, episode in waiting.items()
        }
        job: SimulatorJob = _Filming(_with_camera_of_height(protocol, height), wanted)
        if evaluated:
            from onav.evaluation.policy_film import PolicyFilming  # Only these need torch.
            from onav.evaluation.retracing import actor_as_evaluated

            actor = actor_as_evaluated(done, *evaluated, played, agent_options or {}, goal_vectors)
            job = PolicyFilming(actor, protocol, done.summary.seed, height, wanted)
        runtime = replace(runtime, sim=done.summary.simulator.name)  # type: ignore[arg-type]
        with Progress(job.label, len(waiting), 0) as progress:
            run_units(job, units, runtime, lambda *_: progress.advance(1))
    for path in paths.values():
        if not path.exists():
            raise OnavError(f"The simulator crashed while filming {path}.")
    return list(paths.values())


def _evaluated_policy(
    done: Evaluation, policy: str | Path, trust_code: bool
) -> tuple[Path, "SavedPolicy"]:
    """Return where a policy is and what is there, if that is the one that was evaluated."""
    if done.summary.heuristics is None:
        raise OnavError(
            f"{done.folder} evaluated {done.summary.policy.name}, and --policy shows the inputs "
            "only of a policy trained with onav. Leave it out."
        )
    if kind_of(policy) != "trained":
        raise OnavError(f"{policy} is not the trained policy that {done.folder} evaluated.")
    path = local_policy(policy, trust_code)
    saved = stored_policy(path)
    from onav.evaluation.retracing import require_evaluated_policy

    require_evaluated_policy(done, path, saved)
    return path, saved


def _played_split(done: Evaluation, path: Path) -> Split:
    """Return those of the episodes at `path` that the evaluation played."""
    split = read_split(path, None, None, [done.summary.protocol])
    played = set(done.played)
    return replace(split, episodes=[each for each in split.episodes if each.identity in played])


def _episodes_of(
    done: Evaluation, lines: list[int], split: Split, path: str | Path
) -> dict[int, Listed]:
    """Find the episode of each line in the split, which was read from `path`."""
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
            with Video(path, plans.house_of(episode), layout) as video:
                self._film(played, trace, video)
        return True

    def _film(self, played: Environment, trace: stored.Trace, video: Video) -> None:
        for action in trace.taken:
            seen = played.observe(self.sensors)
            played.step(action)
            video.add(played, seen, Decision(action), trace.predicted or ())
            still_working()
        require_same_path(played, trace)
