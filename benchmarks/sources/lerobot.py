"""LeRobot's datasets of versions 2.1 and 3, with frames as videos or as images in the tables."""

import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.sources.drives import Drive, as_png, depth_png, put

COLOUR = "observation.images.front"
DEPTH = "observation.images.depth"
FPS = 4
_EPISODES_PER_FILE = 2
_ENCODERS = {
    "av1": ("libsvtav1", "yuv420p", {"g": "2", "crf": "30", "preset": "12"}),
    "lossless": ("libx264rgb", "rgb24", {"g": "5", "crf": "0"}),
    # x265 changes a few pixels even when it is asked not to.
    "lossless depth": ("ffv1", "gray12le", {}),
    "av1 depth": ("libx265", "gray12le", {"g": "2", "x265-params": "lossless=1:log-level=0"}),
}
_TEMPLATES = {
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/"
        "episode_{episode_index:06d}.mp4",
    },
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def json_lines(rows: list[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def lists(values: np.ndarray) -> pa.Array:
    kind = pa.float32()
    for _ in values.shape[1:]:
        kind = pa.list_(kind)
    return pa.array(values.tolist(), kind)


def _write_video(path: Path, frames: np.ndarray, encoder: str) -> None:
    codec, pixel_format, options = _ENCODERS[encoder]
    given = "rgb24"
    if encoder.endswith("depth"):
        shares = np.log((frames + 3.5) / 3.51) / np.log(13.5 / 3.51)
        frames = np.rint(shares * 4095).clip(0, 4095).astype(np.uint16)
        given = pixel_format
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, FPS, options=options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixel_format
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, given)))
        container.mux(stream.encode())


def _table(drive: Drive, number: int, first: int, has_images: bool) -> pa.Table:
    steps = np.arange(len(drive.poses))
    columns = {
        "observation.state": lists(drive.poses),
        "action": lists(drive.actions) if drive.actions.ndim == 2 else drive.actions.astype(int),
        "timestamp": (steps / FPS).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.full_like(steps, number),
        "index": first + steps,
        "task_index": np.full_like(steps, number),
    }
    if has_images:
        columns[COLOUR] = [{"bytes": as_png(each), "path": "frame.png"} for each in drive.pixels]
        columns[DEPTH] = [{"bytes": depth_png(each), "path": "frame.png"} for each in drive.metres]
    return pa.table(columns)


def _info(drives: list[Drive], version: str, frames_as: str) -> dict:
    kind = "image" if frames_as == "images" else "video"
    shape = list(drives[0].pixels.shape[1:3])
    sides = ["height", "width", "channels"]
    action = {"dtype": "int64", "shape": [1], "names": None}
    if drives[0].actions.ndim == 2:
        action = {"dtype": "float32", "shape": [2], "names": ["linear", "angular"]}
    features = {
        COLOUR: {"dtype": kind, "shape": [*shape, 3], "names": sides},
        DEPTH: {
            "dtype": kind,
            "shape": [*shape, 1],
            "names": sides,
            "info": {"is_depth_map": True},
        },
        "observation.state": {"dtype": "float32", "shape": [3], "names": ["x", "y", "yaw"]},
        "action": action,
    }
    totals = {"total_episodes": len(drives), "chunks_size": 2, "fps": FPS}
    return {"codebase_version": version, **totals, **_TEMPLATES[version], "features": features}


def write_lerobot(root: Path, drives: list[Drive], version: str, frames_as: str) -> Path:
    """`frames_as` is `images`, `av1` as LeRobot has it by default, or a `lossless` video."""
    info = _info(drives, version, frames_as)
    put(root / "meta" / "info.json", json.dumps(info, indent=4))
    per_file = _EPISODES_PER_FILE if version == "v3.0" else 1
    episodes = []
    first = 0
    for file, start in enumerate(range(0, len(drives), per_file)):
        chunk, in_chunk = divmod(file, info["chunks_size"])
        place = {"chunk_index": chunk, "file_index": in_chunk}
        names = place | {"episode_chunk": chunk, "episode_index": start}
        together = drives[start : start + per_file]
        tables = []
        for number, drive in enumerate(together, start):
            episode = {"episode_index": number, "tasks": drive.instructions[:1]}
            episode["length"] = len(drive.poses)
            if version == "v3.0":
                seconds = sum(map(len, tables)) / FPS
                episode |= {f"data/{name}": value for name, value in place.items()}
                for key in (COLOUR, DEPTH):
                    video = place | {"from_timestamp": seconds}
                    episode |= {f"videos/{key}/{name}": value for name, value in video.items()}
            episodes.append(episode)
            tables.append(_table(drive, number, first, frames_as == "images"))
            first += len(drive.poses)
        path = root / info["data_path"].format(**names)
        path.parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(path, tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        if frames_as != "images":
            videos = {
                COLOUR: ([each.pixels for each in together], frames_as),
                DEPTH: ([each.metres for each in together], f"{frames_as} depth"),
            }
            for key, (frames, encoder) in videos.items():
                path = root / info["video_path"].format(video_key=key, **names)
                _write_video(path, np.concatenate(frames), encoder)
    _write_index(root / "meta", episodes, version)
    return root


def _write_index(meta: Path, episodes: list[dict], version: str) -> None:
    texts = [episode["tasks"][0] for episode in episodes]
    if version == "v2.1":
        put(meta / "episodes.jsonl", json_lines(episodes))
        tasks = [{"task_index": number, "task": text} for number, text in enumerate(texts)]
        put(meta / "tasks.jsonl", json_lines(tasks))
        return
    tasks = pa.table({"task_index": range(len(texts)), "__index_level_0__": texts})
    pq.write_table(tasks, meta / "tasks.parquet")
    (meta / "episodes" / "chunk-000").mkdir(parents=True)
    for file, rows in enumerate((episodes[:1], episodes[1:])):
        path = meta / "episodes" / "chunk-000" / f"file-{file:03d}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path)
