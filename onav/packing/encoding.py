"""From one demonstration's frames to its streams and auxiliary targets."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
from PIL import Image

from onav.encoders.perception import Perception
from onav.jobs.worker import still_working
from onav.packing.local_maps import LocalMapper
from onav.shards.targets import THUMBNAIL
from onav.support.errors import OnavError
from onav.support.prefetch import prefetched
from onav.task.protocol import Protocol
from onav.task.sensors import Frames, Sensor

_BATCH = 32
"""Rounding varies with the batch, so batches are cut at fixed steps within a demonstration."""
_MOST_INSTANCES = 1 << 20


def sensors_for(streams: Collection[Sensor], targets: Collection[str]) -> frozenset[Sensor]:
    needs: dict[str, Sensor] = {"target_map": "depth", "target_categories": "semantic"}
    return frozenset([*streams, *(needs[name] for name in targets if name in needs)])


def encode_steps(
    frames_at: Callable[[int], Frames],
    gps: np.ndarray,
    compass: np.ndarray,
    tilts: Sequence[float],
    perception: Perception,
    protocol: Protocol,
    targets: Collection[str],
    object_ids: Sequence[tuple[int, ...] | None] = (),
    overlap: bool = False,
) -> dict[str, np.ndarray]:
    """Arrays [T, ...]. With `overlap`, the next batch is rendered while one is encoded.

    `object_ids` lists each category's instances, or None where they are not known.
    """
    batches = [range(at, min(len(gps), at + _BATCH)) for at in range(0, len(gps), _BATCH)]
    rendered = prefetched(lambda steps: [frames_at(t) for t in steps], batches, int(overlap))
    mapper = LocalMapper(protocol, gps) if "target_map" in targets else None
    rgb_encoder = perception.encoders.get("rgb")
    crop = rgb_encoder.crop() if rgb_encoder else (slice(None), slice(None))
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    for steps, frames in zip(batches, rendered, strict=True):
        for sensor, encoded in perception.encode(frames).items():
            if encoded.dtype != np.uint8 and not np.isfinite(encoded).all():
                raise OnavError(f"The {sensor} encoder gave values that float16 cannot hold.")
            pieces[sensor].append(encoded)
        for t, frame in zip(steps, frames, strict=True):
            if mapper:
                local = mapper.step(frame["depth"], gps[t], float(compass[t]), tilts[t])
                pieces["target_map"].append(local[None])
            if "target_view" in targets:
                pieces["target_view"].append(_thumbnail(frame["rgb"])[None])
            if "target_categories" in targets:
                pieces["target_categories"].append(
                    _shares(frame["semantic"][crop], object_ids)[None]
                )
        still_working()
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _thumbnail(rgb: np.ndarray) -> np.ndarray:
    small = Image.fromarray(rgb).resize((THUMBNAIL[1], THUMBNAIL[0]), Image.Resampling.BOX)
    return (np.asarray(small) / 255 - 0.5).astype(np.float16)


def _shares(semantic: np.ndarray, object_ids: Sequence[tuple[int, ...] | None]) -> np.ndarray:
    pixels = np.bincount(semantic.ravel().clip(0, _MOST_INSTANCES)).tolist()
    shares = [
        -1 if ids is None else sum(pixels[i] for i in ids if i < len(pixels)) / semantic.size
        for ids in object_ids
    ]
    return np.array(shares, np.float16)
