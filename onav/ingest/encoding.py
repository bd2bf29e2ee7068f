"""From one demonstration's frames to its streams and auxiliary targets."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
from PIL import Image

from onav.data.targets import GRID, SHARE_GRIDS
from onav.encoders.perception import Perception
from onav.policies.losses.categories import category_shares
from onav.policies.losses.map import LocalMapper
from onav.sim.jobs.workers import still_working
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames, Sensor
from onav.support.errors import OnavError
from onav.support.parallel import prefetched

_BATCH = 32
"""Rounding varies with the batch, so batches are cut at fixed steps within a demonstration."""
_SHARE_GRIDS = {f"target_{task}": grid for task, grid in SHARE_GRIDS.items()}


def sensors_for(streams: Collection[Sensor], targets: Collection[str]) -> frozenset[Sensor]:
    needs: dict[str, Sensor] = {"target_map": "depth", **dict.fromkeys(_SHARE_GRIDS, "semantic")}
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
    whole = (slice(None), slice(None))
    # Segmentation is for stored frames, which are never cropped.
    crops = {"target_categories": rgb_encoder.crop() if rgb_encoder else whole}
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
        for name in (name for name in _SHARE_GRIDS if name in targets):
            instances = np.stack([frame["semantic"][crops.get(name, whole)] for frame in frames])
            pieces[name].append(category_shares(instances, object_ids, _SHARE_GRIDS[name]))
        still_working()
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _thumbnail(rgb: np.ndarray) -> np.ndarray:
    small = Image.fromarray(rgb).resize(GRID[::-1], Image.Resampling.BOX)
    return (np.asarray(small) / 255 - 0.5).astype(np.float16)
