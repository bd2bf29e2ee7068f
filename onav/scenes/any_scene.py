"""`onav episodes`: episodes for scenes that come with none."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.sampling import Sampler
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Devices, Runtime, open_simulator
from onav.sim.jobs.units import Job, Piece
from onav.sim.scene_configs import INSTANCE
from onav.sim.scene_files import IF_Y_UP, SceneFiles, find_scenes
from onav.sim.simulator import Simulator, SimulatorCrash
from onav.spec.episode import file_stem, refuse_lookalike_goals
from onav.spec.protocol import Protocol, load_protocol, protocol_file
from onav.support.digests import file_digests
from onav.support.errors import OnavError, log
from onav.support.files import local_path, write_json
from onav.support.fingerprints import fingerprint, stable_seed
from onav.support.json_files import read_json
from onav.support.outputs import Output
from onav.support.process_state import restores_process_state
from onav.tasks.episode_file import goal_prefix, write_episode_file
from onav.tasks.recognition import TASKS, task_name, to_state
from onav.tasks.split import Listed
from onav.tasks.task import in_words

SceneTask = Literal["pointnav", "imagenav", "objectnav"]

_SPLIT_FILE, _TALLY_FILE = "episodes.json.gz", "tally.json"
_MESHES = (".glb", ".gltf", ".obj", ".ply")
_OTHER_LABELS = {"tv": "tv monitor", "couch": "sofa", "potted plant": "plant"}
"""HM3D's labels are free text."""
_FAILURES_ALLOWED = 30
_CHECKING_WIDTH = 64


class _Outcome(msgspec.Struct):
    scene: str
    episodes: int
    problem: str | None = None


@dataclass
class _EpisodesJob(Job[Piece]):
    label, result_type, final_files = "episodes", _Outcome, (_TALLY_FILE, _SPLIT_FILE)

    scenes: dict[str, SceneFiles]
    protocol: Protocol
    goal_table: dict[str, int]
    count: int
    distances: tuple[float, float]
    seed: int
    runtime: Runtime
    out: Path

    def files(self, unit: Piece) -> list[str]:
        return [f"content/{unit.name}-{file_stem(str(unit.file))}.json.gz"]

    def prepare(self, devices: Devices) -> None:
        self._gpu = devices.render

    def do(self, piece: Piece) -> _Outcome:
        scene_id, camera, change = str(piece.file), self.protocol.camera, msgspec.structs.replace
        height = max(1, camera.height * _CHECKING_WIDTH // camera.width)
        small = change(self.protocol, camera=change(camera, width=_CHECKING_WIDTH, height=height))
        random = np.random.default_rng(stable_seed(self.seed, scene_id))
        frames = (small.aligned_depth, "semantic")
        with closing(open_simulator(self.runtime, small, frames, self._gpu)) as simulator:
            try:
                simulator.load(self.scenes[scene_id])
            except SimulatorCrash:
                raise
            except OnavError as refusal:  # Often a piece of furniture among the scenes.
                return _Outcome(scene_id, 0, str(refusal).rstrip("."))
            sampler = Sampler(simulator, random, self.distances)
            goals = self._goals(simulator, sampler) if self.goal_table else {}
            if self.goal_table and not goals:
                lack = f"{', '.join(self.goal_table)} in view" if simulator.labels() else ""
                return _Outcome(scene_id, 0, f"it has no {lack or 'annotations of a scan'}")
            drawn = self._draw(sampler, random, goals)
        if not drawn:
            problem = "no start is from {:g} to {:g} m from a goal".format(*self.distances)
            return _Outcome(scene_id, 0, f"{problem}. {IF_Y_UP.rstrip('.')}")
        episodes = [{"episode_id": str(i), "scene_id": scene_id} | e for i, e in enumerate(drawn)]
        keyed = {goal_prefix(scene_id) + category: found for category, found in goals.items()}
        path = self.out / self.files(piece)[0]
        write_episode_file(path, self.goal_table, episodes, keyed, further=to_state(self.protocol))
        return _Outcome(scene_id, len(episodes))

    def _goals(self, simulator: Simulator, sampler: Sampler) -> dict[str, list[dict[str, Any]]]:
        wanted, goals = {in_words(n).casefold(): n for n in self.goal_table}, defaultdict(list)
        labels = {n: in_words(label).casefold() for n, label in simulator.labels().items()}
        categories = {
            number: category
            for number, label in labels.items()
            if (category := wanted.get(label) or wanted.get(_OTHER_LABELS.get(label, "")))
        }
        for number, box in (sampler.boxes(categories) if categories else {}).items():
            if poses := sampler.view_points(number, box):
                states = ({"position": pose.position, "rotation": pose.rotation} for pose in poses)
                entry = {
                    "position": box.mean(axis=0).round(5).tolist(),
                    "object_id": number,
                    "object_name": f"{labels[number]}_{number}",
                    "object_category": categories[number],
                    "view_points": [{"agent_state": state, "iou": None} for state in states],
                }
                goals[categories[number]].append(entry)
        return goals

    def _draw(
        self, sampler: Sampler, random: np.random.Generator, goals: dict[str, list[dict[str, Any]]]
    ) -> list[dict[str, Any]]:
        """Categories take turns."""
        episodes: list[dict[str, Any]] = []
        order, failures, turn = random.permutation(sorted(goals)).tolist(), 0, 0
        while len(episodes) < self.count and failures < _FAILURES_ALLOWED:
            if order:
                category, turn = order[turn % len(order)], turn + 1
                views = (view for item in goals[category] for view in item["view_points"])
                targets = [view["agent_state"]["position"] for view in views]
                goal = {"goals": [], "object_category": category}
            else:
                targets = [sampler.point()]
                goal = {
                    "goals": [{"position": targets[0], "radius": self.protocol.success_distance}]
                }
            if start := sampler.start_for(np.array(targets)):
                if task_name(self.protocol) == "imagenav":
                    start["info"]["goal_yaw"] = round(random.uniform(-math.pi, math.pi), 4)
                episodes.append(start | goal)
            failures = 0 if start else failures + 1
        return episodes


def _scene_ids(folder: Path) -> list[str]:
    """Scene instances if there are any, since the meshes beside those are their parts."""
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    files = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    meshes = [name for name in files if name.suffix.lower() in _MESHES]
    stems = {name.with_name(file_stem(name.name)) for name in meshes}
    annotations = {f"{stem}{mark}semantic" for stem in stems for mark in "._"}
    meshes = [name for name in meshes if str(name.with_suffix("")) not in annotations]
    found = [name for name in files if name.name.endswith(INSTANCE)] or meshes
    if not found:
        raise OnavError(
            f"{folder} holds no scene: a file that ends in {', '.join(_MESHES)} or {INSTANCE}."
        )
    return [name.as_posix() for name in found]


def _protocol_for(task: str, named: str | Path | None) -> Protocol:
    protocol = load_protocol(named or TASKS[task].in_houses)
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
    """Make episodes for any scenes, in habitat-lab's format.

    Returns counts and the scenes that were left out, or None while other parts are unfinished.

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
    names = [categories] if isinstance(categories, str) else list(dict.fromkeys(categories))
    if names and task != "objectnav":
        raise OnavError("--categories applies only to --task objectnav.")
    refuse_lookalike_goals(names, "--categories")
    table = {name: n for n, name in enumerate(names or GOAL_TABLE) if task == "objectnav"}
    rules, folder = _protocol_for(task, protocol), local_path(scenes)
    if not folder.is_dir():
        raise OnavError(f"There is no folder of scenes at {folder}. Check --scenes.")
    output = Output(out, "episodes", [folder, protocol_file(protocol)])
    listed = [Listed(folder, 0, name, None, "", None) for name in _scene_ids(folder)]
    found = {scene_id: files for (scene_id, _), files in find_scenes(listed, folder).items()}
    pieces = [
        Piece(name=f"{number:06d}", file=name, positions=tuple(range(episodes_per_scene)), cost=1)
        for number, name in enumerate(found)
    ]
    distances = (min_distance, max_distance)
    job = _EpisodesJob(
        found, rules, table, episodes_per_scene, distances, seed, runtime, output.folder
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
    digests = file_digests((part for each in found.values() for part in each.parts), "the scenes")
    sources = {"scenes: which there are": fingerprint(list(found))} | {
        f"scenes: {name}": fingerprint([digests[part] for part in each.parts])
        for name, each in found.items()
    }

    def complete(results: Iterable[_Outcome]) -> None:
        outcomes = list(results)
        left_out = {each.scene: each.problem for each in outcomes if each.problem}
        if len(left_out) == len(outcomes):
            raise OnavError(
                f"No scene gave an episode. {outcomes[0].scene}: {outcomes[0].problem}."
            )
        made = {
            "episodes": sum(each.episodes for each in outcomes),
            "scenes": len(outcomes) - len(left_out),
        }
        write_json(output.folder / _TALLY_FILE, made | {"left_out": left_out})
        write_episode_file(output.folder / _SPLIT_FILE, table, [], {}, further=to_state(rules))

    if not run_job(output, job, pieces, runtime, settings, sources, complete):
        return None
    tally = read_json(output.folder / _TALLY_FILE, dict)
    if left_out := tally["left_out"]:
        scene, problem = next(iter(left_out.items()))
        log.warning(f"{len(left_out):,} scene(s) gave no episode. First, {scene}: {problem}.")
    return tally
