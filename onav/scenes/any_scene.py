"""`onav episodes`: episodes for scenes that come with none."""

import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from onav.jobs.outputs import JOB_FILE, WORK_FOLDER, Output
from onav.scenes.earlier_episodes import refuse_faulty_episodes
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.episodes_job import SPLIT_FILE, TALLY_FILE, EpisodesJob, Outcome
from onav.scenes.labels import GoalLabels
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Piece
from onav.sim.scene_configs import INSTANCE
from onav.sim.scene_files import BadScene, SceneFiles, find_each_scene
from onav.spec.episode import file_stem
from onav.spec.protocol import Protocol, load_protocol, protocol_file
from onav.support import limits
from onav.support.digests import file_digests
from onav.support.errors import OnavError, log
from onav.support.files import local_path, write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.process_state import restores_process_state
from onav.tasks.episode_file import write_episode_file
from onav.tasks.recognition import TASKS, task_name, to_state

SceneTask = Literal["pointnav", "imagenav", "objectnav"]

_MESHES = (".glb", ".gltf", ".obj", ".ply")
_OTHER_MESHES = (".3ds", ".blend", ".dae", ".fbx", ".stl", ".usd", ".usda", ".usdc", ".usdz")
_ANNOTATIONS = (".txt", ".house", ".scn")
_RULES = {"placement": "indoors"}
"""A setting that release 2's folders lack. It must change whenever other episodes are drawn."""
_MOST_NAMED = 10


def _files_under(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_dir())
    names = (path.relative_to(folder) for path in paths)
    return [name for name in names if not any(part.startswith(".") for part in name.parts)]


def _scene_ids(folder: Path) -> tuple[list[str], list[str]]:
    """Return the scenes, and the meshes that are only there in a format that is not taken.

    The scenes are the scene instances if there are any, since the meshes beside those are parts.
    """
    files = _files_under(folder)
    if instances := [name.as_posix() for name in files if name.name.endswith(INSTANCE)]:
        return instances, []
    meshes = [name for name in files if name.suffix.lower() in _MESHES]
    stems = {name.with_name(file_stem(name.name)) for name in meshes}
    annotations = {f"{stem}{mark}semantic" for stem in stems for mark in "._"}
    meshes = [name for name in meshes if str(name.with_suffix("")) not in annotations]
    if not meshes:
        raise OnavError(
            f"{folder} holds no scene: a file that ends in {', '.join(_MESHES)} or {INSTANCE}."
        )
    others = [name for name in files if name.suffix.lower() in _OTHER_MESHES]
    others = [name for name in others if name.with_suffix("") not in stems]
    return [name.as_posix() for name in meshes], [name.as_posix() for name in others]


def _sources(scenes: dict[str, SceneFiles | BadScene]) -> dict[str, str]:
    parts = {name: each.parts for name, each in scenes.items() if isinstance(each, SceneFiles)}
    digests = file_digests((part for each in parts.values() for part in each), "the scenes")
    return {"scenes: which there are": fingerprint(list(scenes))} | {
        f"scenes: {name}": fingerprint([digests[part] for part in parts.get(name, ())])
        for name in scenes
    }


def _is_of_release_2(output: Output) -> bool:
    job_file = output.folder / JOB_FILE
    if output.is_blank or not job_file.exists():
        return False
    return not _RULES.keys() <= read_json(job_file, dict).keys()


def _tally(outcomes: list[Outcome], other_meshes: list[str], has_goals: bool) -> dict[str, Any]:
    left_out = {each.scene: each.problem for each in outcomes if each.problem}
    tally = {
        "episodes": sum(each.episodes for each in outcomes),
        "scenes": len(outcomes) - len(left_out),
        "left_out": left_out | dict.fromkeys(other_meshes, "export it as a GLB, glTF, OBJ or PLY"),
    }
    if has_goals:
        near_misses: dict[str, Counter[str]] = defaultdict(Counter)
        for outcome in outcomes:
            for goal, labels in outcome.near_misses.items():
                near_misses[goal].update(labels)
        tally["near_misses"] = {goal: dict(n.most_common()) for goal, n in near_misses.items()}
    return tally


def _reasons(left_out: dict[str, str]) -> str:
    lines = [f"{scene}: {problem}." for scene, problem in left_out.items()][:_MOST_NAMED]
    if len(left_out) > _MOST_NAMED:
        lines.append(f"and {len(left_out) - _MOST_NAMED:,} more")
    return "".join(f"\n  {line}" for line in lines)


def _warn_of_what_is_left_out(tally: dict[str, Any]) -> None:
    if left_out := tally["left_out"]:
        log.warning(
            f"{len(left_out):,} scene(s) gave no episode, as {TALLY_FILE} lists."
            + _reasons(left_out)
        )
    if near_misses := tally.get("near_misses"):
        lines = (f"\n  {goal}: {', '.join(labels)}" for goal, labels in near_misses.items())
        log.warning(
            "Objects with these labels are not goals. To make one a goal, name it in --categories."
            + "".join(lines)
        )


def _refuse_unlabelled(goals: GoalLabels, scenes: dict[str, SceneFiles | BadScene]) -> None:
    """Find a misspelt category before any scene is loaded."""
    readable = (scene for scene in scenes.values() if isinstance(scene, SceneFiles))
    files = [part for scene in readable for part in scene.parts if part.suffix in _ANNOTATIONS]
    if files and (absent := goals.absent_from(files)):
        raise OnavError(
            f"No scene has an object labelled {' or '.join(map(repr, absent))}. Give --categories "
            f"with spaces between them, each as annotations such as {files[0]} spell it."
        )


def _refuse_unseen(categories: Sequence[str], outcomes: Sequence[Outcome]) -> None:
    if any(outcome.goals is None for outcome in outcomes):
        return
    seen = {goal for outcome in outcomes if outcome.episodes for goal in outcome.goals or ()}
    if unseen := [category for category in categories if category not in seen]:
        raise OnavError(
            f"No scene has {' or '.join(map(repr, unseen))} in view from a floor indoors. "
            "Take that out of --categories; then choose another --out, or delete it."
        )


def _protocol_for(task: str, named: str | Path | None) -> Protocol:
    protocol = load_protocol(TASKS[task].in_houses if named is None else named)
    if task_name(protocol) != task:
        raise OnavError(
            f"The protocol {named} is not for {task}. Use --protocol {TASKS[task].benchmark}, or "
            f"give it `task: {{class_path: {TASKS[task].class_path}}}`."
        )
    return protocol


@restores_process_state
def make_episodes(
    scenes: str | Path,
    out: str | Path,
    *,
    task: SceneTask,
    episodes_per_scene: int = 20,
    protocol: str | Path | None = None,
    categories: Sequence[str] = (),
    min_distance: float = 1.5,
    max_distance: float = 30.0,
    seed: int = 0,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Make episodes for any scenes, on their floors indoors, in habitat-lab's format.

    Returns counts with the scenes and labels left out, or None while other parts are unfinished.

    Args:
        scenes: Every mesh under this folder is a scene, or else every scene instance.
        out: The folder to write. The same call continues in it.
        task: `objectnav` needs annotations, as HM3D's and MP3D's scans have.
        episodes_per_scene: A scene with little room may get fewer.
        protocol: With the body whose navmesh they lie on: a shipped name or a file. By default,
            that of the task in generated houses.
        categories: For `objectnav`, as the annotations label them. By default HM3D's six.
        min_distance: Metres on foot from a start to its goal.
        max_distance: Likewise.
        seed: Another gives other episodes.
        runtime: The simulator and its workers.
    """
    if task not in get_args(SceneTask):
        raise OnavError(f"There is no task {task}. Choose from: {', '.join(get_args(SceneTask))}.")
    if episodes_per_scene < 1 or not 0 < min_distance < max_distance < math.inf:
        raise OnavError("Ask for at least one episode, and 0 < --min_distance < --max_distance.")
    limits.SCENE_EPISODES.check(episodes_per_scene, "--episodes_per_scene")
    names = [categories] if isinstance(categories, str) else list(dict.fromkeys(categories))
    if names and task != "objectnav":
        raise OnavError("--categories applies only to --task objectnav.")
    goal_labels = GoalLabels(names)
    table = {name: n for n, name in enumerate(names or GOAL_TABLE) if task == "objectnav"}
    rules, folder = _protocol_for(task, protocol), local_path(scenes)
    if not folder.is_dir():
        raise OnavError(f"There is no folder of scenes at {folder}. Check --scenes.")
    output = Output(out, "episodes", [folder, protocol_file(protocol)])
    scene_ids, other_meshes = _scene_ids(folder)
    found = find_each_scene(scene_ids, folder)
    if output.is_blank:
        _refuse_unlabelled(goal_labels, found)
    positions = tuple(range(episodes_per_scene))
    pieces = [
        Piece(name=f"{number:06d}", file=name, positions=positions, cost=1)
        for number, name in enumerate(found)
    ]
    job = EpisodesJob(
        scenes=found,
        protocol=rules,
        goal_table=table,
        count=episodes_per_scene,
        distances=(min_distance, max_distance),
        seed=seed,
        runtime=runtime,
        out=output.folder,
    )
    settings = {
        "protocol": rules,
        "categories": list(table),
        "episodes_per_scene": episodes_per_scene,
        "min_distance": min_distance,
        "max_distance": max_distance,
        "seed": seed,
        "simulator": identify_simulator(runtime, rules),
    }
    is_of_release_2 = _is_of_release_2(output)
    if not is_of_release_2:
        settings |= _RULES

    def complete(results: Iterable[Outcome]) -> None:
        outcomes = list(results)
        tally = _tally(outcomes, other_meshes, bool(table))
        if not tally["scenes"]:
            # Nothing was made, so the same command may start again once the scenes are mended.
            shutil.rmtree(output.folder / WORK_FOLDER)
            raise OnavError(f"No scene gave an episode.{_reasons(tally['left_out'])}")
        _refuse_unseen(names, outcomes)
        write_json(output.folder / TALLY_FILE, tally)
        write_episode_file(output.folder / SPLIT_FILE, table, [], {}, further=to_state(rules))

    check = partial(refuse_faulty_episodes, job, pieces) if is_of_release_2 else None
    if not run_job(output, job, pieces, runtime, settings, _sources(found), complete, check):
        return None
    tally = read_json(output.folder / TALLY_FILE, dict)
    _warn_of_what_is_left_out(tally)
    return tally
