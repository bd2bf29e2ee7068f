"""`onav episodes`: episodes for scenes that come with none."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from onav.formats.migrate import lacks_placement_rule
from onav.jobs.outputs import JOB_FILE, WORK_FOLDER, Output
from onav.scenes.earlier_episodes import refuse_faulty_episodes
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.episodes_job import SPLIT_FILE, EpisodesJob
from onav.scenes.labels import GoalLabels
from onav.scenes.tally import (
    TALLY_FILE,
    Outcome,
    list_reasons,
    refuse_unseen,
    tally_of,
    warn_of_what_is_left_out,
)
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.scene_configs import INSTANCE
from onav.sim.scene_files import BadScene, SceneFiles, find_each_scene
from onav.spec.episode import file_stem
from onav.spec.protocol import Protocol, load_protocol, protocol_file
from onav.support import limits
from onav.support.digests import file_digests
from onav.support.errors import OnavError
from onav.support.files import local_path, write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.tasks.episode_file import write_episode_file
from onav.tasks.recognition import TASKS, task_name, to_state

SceneTask = Literal["pointnav", "imagenav", "objectnav"]

_MESHES = (".glb", ".gltf", ".obj", ".ply")
_OTHER_MESHES = (".3ds", ".blend", ".dae", ".fbx", ".stl", ".usd", ".usda", ".usdc", ".usdz")
_ANNOTATIONS = (".txt", ".house", ".scn")
_PLACEMENT_RULE = "indoors"
"""A rerun must match this setting, so it must change whenever other episodes would be drawn."""


@public_function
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

    It returns counts with the scenes and labels left out, or None while other parts are unfinished.

    Args:
        scenes: Every mesh under this folder is a scene, or else every scene instance.
        out: The folder to write. The same call continues in it.
        task: The episodes' task. `objectnav` needs annotations, as HM3D's and MP3D's scans have.
        episodes_per_scene: The number of episodes in each scene. A cramped one may get fewer.
        protocol: A shipped name or a file, with the body whose navmesh the episodes lie on. The
            default is the task's protocol in generated houses.
        categories: The goals of `objectnav`, as the annotations label them. The default is HM3D's
            six.
        min_distance: The fewest metres on foot from a start to its goal.
        max_distance: The most metres on foot from a start to its goal.
        seed: Another seed gives other episodes.
        runtime: The simulator and its workers.
    """
    if task not in get_args(SceneTask):
        raise OnavError(f"There is no task {task}. Choose from: {', '.join(get_args(SceneTask))}.")
    if episodes_per_scene < 1 or not 0 < min_distance < max_distance < math.inf:
        raise OnavError("Ask for at least one episode, and 0 < --min_distance < --max_distance.")
    limits.SCENE_EPISODES.check(episodes_per_scene, "--episodes_per_scene")
    names = [categories] if isinstance(categories, str) else list(dict.fromkeys(categories))
    goal_table = _goal_table(task, names)
    named_goals = GoalLabels(names)
    rules = _protocol_for(task, protocol)
    folder = local_path(scenes)
    if not folder.is_dir():
        raise OnavError(f"There is no folder of scenes at {folder}. Check --scenes.")
    output = Output(out, "episodes", [folder, protocol_file(protocol)])
    scene_ids, other_meshes = _scene_ids(folder)
    job = EpisodesJob(
        scenes=find_each_scene(scene_ids, folder),
        protocol=rules,
        goal_table=goal_table,
        count=episodes_per_scene,
        distances=(min_distance, max_distance),
        seed=seed,
        runtime=runtime,
        out=output.folder,
    )
    if output.is_blank:
        _refuse_unlabelled(named_goals, job.scenes)
    if not _run(job, output, partial(_complete, job, names, other_meshes)):
        return None
    tally = read_json(output.folder / TALLY_FILE, dict)
    warn_of_what_is_left_out(tally)
    return tally


def _goal_table(task: str, names: list[str]) -> dict[str, int]:
    if task == "objectnav":
        return {name: number for number, name in enumerate(names or GOAL_TABLE)}
    if names:
        raise OnavError("--categories applies only to --task objectnav.")
    return {}


def _protocol_for(task: str, named: str | Path | None) -> Protocol:
    if named is None:
        return load_protocol(TASKS[task].in_houses)
    protocol = load_protocol(named)
    if task_name(protocol) != task:
        raise OnavError(
            f"The protocol {named} is not for {task}. Use --protocol {TASKS[task].benchmark}, or "
            f"give it `task: {{class_path: {TASKS[task].class_path}}}`."
        )
    return protocol


def _scene_ids(folder: Path) -> tuple[list[str], list[str]]:
    """Return the scenes, and the meshes that are only there in a format that is not taken.

    The scenes are the scene instances if there are any, since the meshes beside those are parts.
    """
    files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if not path.is_dir()]
    files = [name for name in files if not any(part.startswith(".") for part in name.parts)]
    instances = [name.as_posix() for name in files if name.name.endswith(INSTANCE)]
    if instances:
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


def _refuse_unlabelled(goals: GoalLabels, scenes: dict[str, SceneFiles | BadScene]) -> None:
    """Find a misspelt category before any scene is loaded."""
    readable = (scene for scene in scenes.values() if isinstance(scene, SceneFiles))
    files = [part for scene in readable for part in scene.parts if part.suffix in _ANNOTATIONS]
    absent = goals.absent_from(files)
    if files and absent:
        raise OnavError(
            f"No scene has an object labelled {' or '.join(map(repr, absent))}. Give --categories "
            f"with spaces between them, each as annotations such as {files[0]} spell it."
        )


def _run(job: EpisodesJob, output: Output, complete: Callable[[Iterable[Outcome]], None]) -> bool:
    """Do this part's scenes. Return True once the folder is complete."""
    settings = {
        "protocol": job.protocol,
        "categories": list(job.goal_table),
        "episodes_per_scene": job.count,
        "min_distance": job.distances[0],
        "max_distance": job.distances[1],
        "seed": job.seed,
        "simulator": identify_simulator(job.runtime, job.protocol),
    }
    check = None
    if not output.is_blank and lacks_placement_rule(output.folder / JOB_FILE):
        check = partial(refuse_faulty_episodes, job)
    else:
        settings["placement"] = _PLACEMENT_RULE
    sources = _digests_of(job.scenes)
    return run_job(output, job, job.pieces(), job.runtime, settings, sources, complete, check)


def _digests_of(scenes: dict[str, SceneFiles | BadScene]) -> dict[str, str]:
    parts = {name: each.parts for name, each in scenes.items() if isinstance(each, SceneFiles)}
    digests = file_digests((part for each in parts.values() for part in each), "the scenes")
    sources = {"scenes: which there are": fingerprint(list(scenes))}
    for name in scenes:
        sources[f"scenes: {name}"] = fingerprint([digests[part] for part in parts.get(name, ())])
    return sources


def _complete(
    job: EpisodesJob, categories: list[str], other_meshes: list[str], results: Iterable[Outcome]
) -> None:
    outcomes = list(results)
    tally = tally_of(outcomes, other_meshes, has_goals=bool(job.goal_table))
    if not tally["scenes"]:
        # Nothing was made, so the same command may start again once the scenes are mended.
        shutil.rmtree(job.out / WORK_FOLDER)
        raise OnavError(f"No scene gave an episode.{list_reasons(tally['left_out'])}")
    refuse_unseen(categories, outcomes)
    write_json(job.out / TALLY_FILE, tally)
    write_episode_file(job.out / SPLIT_FILE, job.goal_table, [], {}, further=to_state(job.protocol))
