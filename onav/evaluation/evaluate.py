"""`onav eval`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from onav.evaluation.agents import (
    CustomAgent,
    EvaluatedAgent,
    ScriptedAgent,
    agent_class,
)
from onav.evaluation.curves import training_curves
from onav.evaluation.job import EvaluationJob, UnitResults
from onav.evaluation.options import HEURISTICS, check_options, kind_of, refuse_idle_heuristics
from onav.evaluation.summary import summarise
from onav.formats import evaluation as stored
from onav.formats.hub import local_policy
from onav.formats.policy_names import refuse_ambiguous_policy
from onav.formats.run import find_policy
from onav.jobs.outputs import Output, code_sources
from onav.sim.experts.baselines import SCRIPTS
from onav.sim.jobs.job import EpisodesCrashed, identify_simulator, run_job
from onav.sim.jobs.runtime import USUAL_LANES, Runtime
from onav.sim.jobs.units import (
    cut_into_units,
    refuse_unused_objects,
    require_objects,
    scene_label,
    scenes_fingerprint,
    sources_of,
)
from onav.sim.navmesh_check import warn_off_navmesh
from onav.spec.episode import Source, file_stem
from onav.spec.protocol import Protocol, load_protocol, protocol_file
from onav.support.errors import OnavError, log
from onav.support.files import is_on_hub, local_path, write_bytes, write_json, write_json_lines
from onav.support.fingerprints import fingerprint
from onav.support.imports import importing_libraries
from onav.support.json_files import read_json
from onav.support.process_state import restores_process_state
from onav.support.tracking import Tracker
from onav.support.trust import honours_trust_code
from onav.tasks.benchmarks import departure_from
from onav.tasks.recognition import refuse_rules_of_houses
from onav.tasks.split import Split, read_split
from onav.tasks.split_files import count_episodes
from onav.tasks.task import task_code

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy

_EPISODES_PER_UNIT = 32


@restores_process_state
@honours_trust_code
def evaluate(
    policy: str | Path,
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    protocol: str | Path | None = None,
    limit: int | None = None,
    spread: bool = False,
    objects: str | Path | None = None,
    seed: int = 0,
    sample: bool | None = None,
    temperature: float | None = None,
    mask_blocked: bool | None = None,
    odometry_tolerance: float | None = None,
    compress_frames: bool | None = None,
    insist: bool = False,
    lanes: int | None = None,
    agent_options: Mapping[str, Any] | None = None,
    videos: int = 0,
    wandb: bool = False,
    goal_vectors: str | Path | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Score an agent on episodes in a simulator.

    Returns the summary, or None while other parts are unfinished. A split without goals has no
    scores: it gives OUT/predictions.json for its leaderboard, and returns where that is.
    If episodes crash the simulator, it writes the rest and raises. The same call tries them again.

    Args:
        policy: A policy folder, run, checkpoint or `hf://` name; `furnished`, which ships with
            onav; `random`, `replay`, `frontier`, `shortest-path` or `reference-path`; or the path
            of a class with `reset(goal)` and `act(observations)`.
        episodes: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        protocol: A shipped name or a file. By default the policy's for the episodes' task. For
            scripted agents it is that of the episodes' benchmark, or the one they were made for.
        limit: Only so many episodes, from the first. Reports mark the row as a part of the split.
        spread: Take the `limit` from all the scenes instead. A larger sample holds a smaller one.
        objects: The folder of the models that Habitat-Web's episodes insert.
        seed: Each episode's randomness follows from it.
        sample: Whether to sample actions. By default the likeliest is taken.
        temperature: When sampling, below 1 is nearer to greedy. By default 1.
        mask_blocked: Whether a blocked action is never repeated. By default, if blocked steps were
            removed from the training data.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked. By default 1e-4.
        compress_frames: Whether frames pass through the lossy codec that the training data did. By
            default they do.
        insist: Go on with a camera, body or goal that the policy was not trained for.
        lanes: The number of environments in each worker, for a trained policy. By default 8.
        agent_options: Keyword arguments for an agent's class, or for a trained policy's own
            `choose_actions`, as {name: value}.
        videos: Film so many episodes, from the first.
        wandb: Add the scores and videos to the policy's wandb run.
        goal_vectors: For a policy that was trained with such a file, one with further goals.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    heuristics = (sample, temperature, mask_blocked, odometry_tolerance, compress_frames)
    asked = {n: x for n, x in zip(HEURISTICS, heuristics, strict=True) if x is not None}
    options = {
        "lanes": lanes,
        "videos": videos,
        "insist": insist,
        "wandb": wandb,
        "goal_vectors": goal_vectors,
        "agent_options": agent_options,
        "runtime": runtime,
    }
    refuse_ambiguous_policy(policy, SCRIPTS)
    check_options(asked | options, kind_of(policy))
    policy = local_policy(policy, trust_code) if is_on_hub(policy) else policy
    name = policy if isinstance(policy, str) else ""
    source: Source | None = "reference_replay" if name == "replay" else None
    is_stored = kind_of(policy) == "trained"
    saved = stored_policy(Path(policy)) if is_stored else None
    if protocol is None and not saved and name not in SCRIPTS:
        agent_class(name)  # A fault in the class is named first.
        raise OnavError(f"Name the camera and body for {name}: --protocol hm3d-2022, say.")
    split = read_split(local_path(episodes), limit, source, _offered(protocol, saved), spread)
    rules, is_scored = split.protocol, _is_scored(split, name)
    if protocol is None:
        refuse_rules_of_houses(rules, split.benchmarks)
    if wandb and not is_scored:
        raise OnavError(f"--wandb adds scores, and {episodes} has no goals to give any.")
    read = [*split.places, scenes, objects, protocol_file(protocol), goal_vectors]
    output = Output(
        out, "eval", [*read, policy if is_stored else None], [stored.PREDICTIONS_FILE] * is_scored
    )
    folder = output.folder
    if split.unusable:
        raise split.unusable[0].error
    require_objects(split, objects)
    refuse_unused_objects(local_path(episodes), split, objects)
    if source and any(episode.demonstration_steps is None for episode in split.episodes):
        raise OnavError(f"--policy replay needs a reference_replay in every episode of {episodes}.")
    if straight := sum(episode.seeks_inserted_object for episode in split.episodes):
        log.info(
            f"{straight:,} episode(s) seek an inserted object. As in Habitat-Web, their distances "
            "are straight lines, and they succeed within 1 m."
        )
    units = cut_into_units(split, scenes, objects, _EPISODES_PER_UNIT)
    agent: EvaluatedAgent
    trained = None
    if name in SCRIPTS:
        agent = ScriptedAgent(name, rules)
    elif saved is None:
        agent = CustomAgent(name, agent_options or {}, rules, split.goal_table)
    else:
        from onav.evaluation.trained_agent import TrainedAgent

        goals = {episode.goal_name for episode in split.episodes}
        agent = trained = TrainedAgent(
            Path(policy),
            saved,
            rules,
            goals,
            insist,
            lanes or USUAL_LANES,
            goal_vectors,
            split.texts,
            asked=asked | {"agent_options": agent_options},
        )
        refuse_idle_heuristics(trained, asked)
    address = trained.card.training.wandb if trained else None
    if wandb and not address:
        raise OnavError(
            f"{policy} was not trained with wandb, so there is no run to add scores to."
        )
    trained_in = set(trained.card.training.scenes if trained else ())
    familiar = sorted(
        trained_in & {name for u in units for name in (u.scene_name, file_stem(u.scene_id))}
    )
    if familiar:
        log.warning(
            f"{len(familiar)} of these scenes were in the training data, such as {familiar[0]}."
        )
    chosen_on = trained.chosen_on(split.episodes, folder) if trained else 0
    if chosen_on:
        log.warning(
            f"{policy} was chosen among its run's snapshots on {chosen_on:,} of these "
            f"{len(split.episodes):,} episodes, so its score on them is optimistic. Report others."
        )

    filmed = {
        (episode.file, episode.position): f"{stored.VIDEOS_FOLDER}/{number:05d}.mp4"
        for number, episode in enumerate(split.episodes[:videos])
    }
    task = EvaluationJob(agent, seed, source, folder, filmed, is_scored)
    conditions: dict[str, Any] = {
        "policy": agent.record,
        "heuristics": trained.heuristics.shared() if trained else None,
        "seed": seed,
        "protocol": agent.protocol,
        "simulator": identify_simulator(runtime, rules),
    }
    played_on = {"episodes": split.fingerprint, "scenes": scenes_fingerprint(units)}
    shape = {"units": len(units), "lanes": trained.lanes if trained else 1, "videos": len(filmed)}
    if any(episode.has_unknown_actions for episode in split.episodes):
        shape["replays actions beyond the six"] = True  # Releases 1 and 2 skipped them.
    marks = _marks_of(split, local_path(episodes))
    sources = sources_of(split, units, rules)
    scene_labels = sorted(set(map(scene_label, units)))
    further = {
        "scenes": fingerprint([sources[label] for label in scene_labels]),
        "goals": fingerprint(split.details),
        **agent.sources,
        **code_sources(task_code(rules)),
        **(trained.training if trained else {}),
    }

    def complete(done: Iterable[UnitResults]) -> None:
        if not is_scored:
            _write_predictions(folder, list(done))
            return
        results, pictures = [], stored.Pictures([], {})
        for played in done:
            results += played.results
            pictures.traces += played.pictures.traces
            pictures.plans |= played.pictures.plans
        write_json_lines(folder / stored.EPISODES_FILE, results)
        write_bytes(folder / stored.PICTURES_FILE, msgspec.json.encode(pictures))
        curves = training_curves(trained.folder, trained.record.step) if trained else {}
        write_bytes(folder / stored.CURVE_FILE, msgspec.json.encode(curves))
        fingerprints = {
            "policy": agent.record.fingerprint,
            **played_on,
            **{part: fingerprint(conditions[part]) for part in ("protocol", "simulator")},
        }
        novel = set(trained.unseen_goals if trained else ())
        unseen = {episode.category for episode in split.episodes if episode.goal_name in novel}
        summary = stored.Summary(
            **summarise(results, sorted(unseen)),
            **conditions,
            **marks,
            scenes_seen_in_training=familiar,
            chosen_on_episodes=chosen_on or msgspec.UNSET,
            fingerprints=fingerprints,
            conditions=further,
            training=trained.card.training.settings if trained else msgspec.UNSET,
        )
        write_json(folder / stored.SUMMARY_FILE, summary)

    settings = {**conditions, **played_on, **shape}
    if not run_job(output, task, units, runtime, settings, sources | dict(agent.sources), complete):
        return None
    if not is_scored:
        return {
            "episodes": len(split.episodes),
            "predictions": str(folder / stored.PREDICTIONS_FILE),
        }
    summary = read_json(folder / stored.SUMMARY_FILE, dict)
    if summary["crashed"]:  # With its receipts, run_job would have tried them again.
        raise EpisodesCrashed(
            f"{len(summary['crashed']):,} episode(s) crashed in {folder}, which lacks the receipts "
            "to try only those again. Choose another --out."
        )
    if summary["unreachable"]:
        log.warning(
            f"{len(summary['unreachable'])} unreachable episode(s) count as failures; see "
            "summary.json."
        )
    warn_off_navmesh(summary.get("off_navmesh"), summary["episodes"], summary["success"] > 0.8)
    if wandb and address:
        scores = {metric: value["mean"] for metric, value in summary["all"]["metrics"].items()}
        shown = [folder / video for video in filmed.values() if (folder / video).exists()]
        with Tracker(address, folder) as tracker:
            tracker.log({"step": agent.record.step, "eval": {folder.resolve().name: scores}}, shown)
    return summary


def _offered(protocol: str | Path | None, saved: "SavedPolicy | None") -> Sequence[Protocol] | None:
    if protocol is not None:
        return [load_protocol(protocol)]
    return saved.card.inputs.protocols if saved else None


def _is_scored(split: Split, agent: str) -> bool:
    secret = sum(not episode.is_scored for episode in split.episodes)
    if secret and agent in SCRIPTS and agent != "random":
        split.require_goals()
    if 0 < secret < len(split.episodes):
        raise OnavError(
            f"{secret:,} of the episodes in {split.places[0]} have no goals, and the others have."
        )
    if secret and len({episode.episode_id for episode in split.episodes}) < secret:
        raise OnavError("A leaderboard knows an episode by its id, and these episodes' ids repeat.")
    return not secret


def _marks_of(split: Split, path: Path) -> dict[str, Any]:
    """Return the fields of a Summary that keep its scores from passing for the benchmark's."""
    marks: dict[str, Any] = {}
    in_split = count_episodes(path)
    if len(split.episodes) < in_split:
        marks["episodes_in_split"] = in_split
    if departure := departure_from(split.benchmarks, split.protocol):
        marks["unlike_benchmark"] = departure
    return marks


def _write_predictions(folder: Path, done: list[UnitResults]) -> None:
    predictions = {name: each for unit in done for name, each in (unit.predictions or {}).items()}
    write_bytes(folder / stored.PREDICTIONS_FILE, msgspec.json.encode(predictions))


def stored_policy(path: Path) -> "SavedPolicy":
    if not find_policy(path).exists():
        raise OnavError(
            f"There is no policy at {path}. --policy takes a policy folder, a run, a checkpoint, "
            f"a class path, or one of: furnished, {', '.join(SCRIPTS)}."
        )
    with importing_libraries():
        from onav.policies.saved import load_policy  # Other agents need no torch.

    return load_policy(path)
