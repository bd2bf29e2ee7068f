"""Checking the episodes that release 2 drew, which could be on roofs, walls or furniture.

It needs a simulator, so it cannot be with the rest of what opens older data.
"""

from contextlib import closing
from pathlib import Path

import numpy as np

from onav.scenes.episodes import Entry
from onav.scenes.episodes_job import EpisodesJob, labels_of
from onav.scenes.landmarks import is_telling
from onav.scenes.sampling import Sampler
from onav.sim.jobs.runtime import devices_of
from onav.sim.scene_files import BadScene
from onav.support.errors import OnavError
from onav.support.json_files import read_json
from onav.support.progress import waiting_for


def refuse_faulty_episodes(job: EpisodesJob) -> None:
    """Refuse a folder with any episode that would not be drawn today. Any other continues."""
    job.prepare(devices_of(job.runtime, 0))
    with waiting_for(f"a check of the episodes that release 2 drew in {job.out}"):
        for piece in job.pieces():
            path = job.out / job.files(piece)[0]
            if not path.exists():
                continue
            try:
                _check_scene(job, str(piece.file), path)
            except BadScene as fault:
                raise OnavError(
                    f"{job.out} was begun by release 2, whose episodes in {piece.file} are wrong: "
                    f"{str(fault).rstrip('.')}. Choose another --out, or delete it."
                ) from None


def _check_scene(job: EpisodesJob, scene_id: str, path: Path) -> None:
    try:
        content = read_json(path, dict)
    except OnavError:  # A damaged file is made again.
        return
    scene = job.checked_scene(scene_id)
    with closing(job.open_simulator()) as simulator:
        simulator.load(scene)
        sampler = Sampler(simulator, np.random.default_rng(0), job.distances)
        for episode in content["episodes"]:
            goals = [goal["position"] for goal in episode["goals"]]
            if not all(map(sampler.is_on_a_floor, [episode["start_position"], *goals])):
                raise BadScene(f"episode {episode['episode_id']} is not on a floor indoors")
            yaw = episode["info"].get("goal_yaw")
            if yaw is not None and not is_telling(simulator, goals[0], yaw):
                raise BadScene(f"the goal of episode {episode['episode_id']} shows too little")
        if job.goal_table:
            today = job.object_goals(sampler, labels_of(simulator), {})
            if _object_ids(today) != _object_ids(content["goals_by_category"]):
                raise BadScene("other objects count as goals now")


def _object_ids(goals: dict[str, list[Entry]]) -> set[int]:
    return {entry["object_id"] for entries in goals.values() for entry in entries}
