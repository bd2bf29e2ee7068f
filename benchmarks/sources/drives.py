"""The demonstrations that are written out: those of a packed dataset, or made-up ones."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from onav.formats.dataset import Dataset
from onav.formats.manifest import CONTEXT, TABLE
from onav.spec.pose import Pose
from onav.spec.streams import as_text
from onav.support.frame_operations import as_jpeg


@dataclass
class Drive:
    scene: str
    instructions: list[str]
    actions: np.ndarray
    poses: np.ndarray
    """[T, 3]: x, y and yaw, with the axes of ROS."""
    pixels: np.ndarray
    jpegs: list[bytes]
    metres: np.ndarray

    @property
    def shifted_actions(self) -> list[int]:
        return [-1, *self.actions[:-1].tolist()]


def drives_in(lossless: Path) -> list[Drive]:
    """Read a dataset of lossless frames. Its JPEGs are those that packing would make."""
    dataset = Dataset(lossless)
    camera = dataset.manifest.inputs.protocol.camera
    drives = []
    for entry in dataset.entries:
        stored = dataset.read(entry)
        poses = [Pose(tuple(row[:3]), tuple(row[3:7])) for row in stored[CONTEXT]]
        files = dataset.read_files(entry, stored["depth" + TABLE])
        depth = np.array([dataset.codecs["depth"].decompress(file) for file in files])
        pixels = np.asarray(stored["rgb"])
        drive = Drive(
            scene=entry.scene,
            instructions=[as_text(stored["goal_text"][0]) if "goal_text" in stored else entry.goal],
            actions=stored["actions"],
            poses=np.array([(-each.position[2], -each.position[0], each.yaw) for each in poses]),
            pixels=pixels,
            jpegs=[as_jpeg(frame, 75) for frame in pixels],
            metres=camera.min_depth + depth * (camera.max_depth - camera.min_depth),
        )
        drives.append(drive)
    return drives


def poses_of(actions, turn_degrees: float = 30) -> np.ndarray:
    """Return the pose before each action, and after the last."""
    turns = np.radians(turn_degrees) * (np.equal(actions, 2) * 1 - np.equal(actions, 3))
    yaw = np.append(0, np.cumsum(turns))
    place = np.append(0, np.cumsum(0.25 * np.equal(actions, 1) * np.exp(1j * yaw[:-1])))
    return np.column_stack([place.real, place.imag, yaw])


def made_up(poses: np.ndarray, actions=None, size=(32, 24), seed: int = 0) -> Drive:
    """Return a drive whose frames are noise, but for a corner whose shade counts the steps."""
    random = np.random.default_rng(seed)
    width, height = size
    pixels = random.integers(0, 256, (len(poses), height, width, 3), np.uint8)
    pixels[:, :16, :16] = (np.arange(len(poses)) % 256)[:, None, None, None]
    return Drive(
        scene=f"house{seed}",
        instructions=[f"Take way {seed}."],
        actions=np.asarray(actions),
        poses=poses,
        pixels=pixels,
        jpegs=[as_jpeg(frame, 75) for frame in pixels],
        metres=random.uniform(0.6, 4, (len(poses), height, width)),
    )


def as_png(values: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "PNG")
    return buffer.getvalue()


def depth_png(metres: np.ndarray, per_metre: int = 1000) -> bytes:
    return as_png(np.rint(metres * per_metre).astype(np.uint16))


def put(path: Path, data: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
