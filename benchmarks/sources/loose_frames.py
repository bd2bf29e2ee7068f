"""The formats that keep a file for each frame: StreamVLN's, GNM's and InternData-N1."""

import json
import pickle
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.spatial.transform import Rotation

from benchmarks.sources.drives import Drive, depth_png, put
from benchmarks.sources.lerobot import json_lines, lists


def write_streamvln(root: Path, drives: list[Drive], first_number: int = 1) -> Path:
    annotations = []
    for number, drive in enumerate(drives):
        video = f"images/{drive.scene}_r2r_{number:06d}"
        for step, jpeg in enumerate(drive.jpegs, start=first_number):
            put(root / video / "rgb" / f"{step:03d}.jpg", jpeg)
        names = {"id": number, "video": video, "instructions": drive.instructions}
        annotations.append(names | {"actions": drive.shifted_actions})
    put(root / "annotations.json", json.dumps(annotations, indent=4))
    return root


def write_gnm(root: Path, drives: list[Drive]) -> Path:
    for number, drive in enumerate(drives):
        folder = root / f"{drive.scene}_{number}"
        for step, jpeg in enumerate(drive.jpegs):
            put(folder / f"{step}.jpg", jpeg)
        poses = {"position": drive.poses[:, :2], "yaw": drive.poses[:, 2]}
        put(folder / "traj_data.pkl", pickle.dumps(poses))
    return root


def _matrices(poses: np.ndarray, mount: np.ndarray) -> np.ndarray:
    """Return the world's matrix [T, 4, 4] of a camera that has this one on the body."""
    bodies = np.tile(np.eye(4), (len(poses), 1, 1))
    bodies[:, :3, :3] = Rotation.from_euler("z", poses[:, 2:]).as_matrix()
    bodies[:, :2, 3] = poses[:, :2]
    return bodies @ mount


def _mount(rotation: np.ndarray, height: float) -> np.ndarray:
    mount = np.eye(4)
    mount[:3, :3] = rotation
    mount[2, 3] = height
    return mount


def _put_table(scene: Path, number: int, columns: dict) -> None:
    path = scene / "data" / "chunk-000" / f"episode_{number:06d}.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_vln_ce(root: Path, drives: list[Drive]) -> Path:
    """Write InternData-N1's part with discrete actions. Its poses are of the tilted view."""
    optical = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
    looking_down = _mount(optical @ Rotation.from_euler("x", -30, degrees=True).as_matrix(), 1.25)
    for name, of_scene in groupby(drives, lambda drive: drive.scene):
        episodes = []
        for number, drive in enumerate(of_scene):
            views = root / name / "videos" / "chunk-000"
            for step, jpeg in enumerate(drive.jpegs):
                stem = f"episode_{number:06d}_{step}"
                depth = depth_png(drive.metres[step])
                put(views / "observation.images.rgb.125cm_0deg" / f"{stem}.jpg", jpeg)
                put(views / "observation.images.depth.125cm_0deg" / f"{stem}.png", depth)
            columns = {
                "action": pa.array(drive.shifted_actions, pa.int32()),
                "pose.125cm_30deg": lists(_matrices(drive.poses, looking_down)),
            }
            _put_table(root / name, number, columns)
            tasks = ["<INSTRUCTION_SEP>".join(drive.instructions)]
            episodes.append({"episode_index": number, "tasks": tasks, "length": len(drive.jpegs)})
        put(root / name / "meta" / "episodes.jsonl", json_lines(episodes))
    return root


def write_vln_n1(root: Path, drives: list[Drive]) -> Path:
    """Write its part with poses as actions. The body has y ahead, and the camera looks along -z."""
    mount = _mount(Rotation.from_euler("x", 90 - 15, degrees=True).as_matrix(), 0.6)
    for name, of_scene in groupby(drives, lambda drive: drive.scene):
        scene = root / "houses_d435i" / name
        statistics = []
        first = 0
        for number, drive in enumerate(of_scene):
            steps, height, width, _ = drive.pixels.shape
            images = scene / "videos" / "chunk-000"
            for step, jpeg in enumerate(drive.jpegs):
                stem = f"episode_{number:06d}_{step:03d}"
                depth = depth_png(drive.metres[step], per_metre=10_000)
                put(images / "observation.images.rgb" / f"{stem}.jpg", jpeg)
                put(images / "observation.images.depth" / f"{stem}.png", depth)
            intrinsic = np.array([[width / 2, 0, width / 2], [0, width / 2, height / 2], [0, 0, 1]])
            columns = {
                "observation.camera_intrinsic": lists(np.tile(intrinsic, (steps, 1, 1))),
                "observation.camera_extrinsic": lists(np.tile(mount, (steps, 1, 1))),
                "action": lists(_matrices(drive.poses - (0, 0, np.pi / 2), mount)),
            }
            _put_table(scene, number, columns)
            images_at = {"min": first, "max": first + steps - 1, "count": steps}
            statistics.append({"episode_index": number, "image_index": images_at})
            first += steps
        put(scene / "meta" / "episodes_stats.jsonl", json_lines(statistics))
    return root
