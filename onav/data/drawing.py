"""A picture of one packed demonstration: its path, its actions and any frames."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec

from onav.formats.dataset import Dataset
from onav.formats.heights import heights_of
from onav.formats.manifest import Entry
from onav.jobs.outputs import require_own_file
from onav.spec.actions import Action
from onav.spec.streams import FLOOR_GAP, VELOCITIES, Arrays
from onav.support.errors import OnavError
from onav.support.files import atomic_file

_FRAMES_SHOWN = 8
_CREATOR = "onav inspect --draw"


def _choose(dataset: Dataset, name: str) -> Entry:
    if name.isdecimal() and int(name) < len(dataset.entries):
        return dataset.entries[int(name)]
    for entry in dataset.entries:
        if name in (entry.key, f"{entry.scene}/{entry.episode_id}"):
            return entry
    raise OnavError(
        f"{dataset.folder} has no demonstration {name}. Give a number from 0 to "
        f"{len(dataset.entries) - 1}, a key from its index, or SCENE/EPISODE_ID."
    )


def _steps_shown(steps: int) -> np.ndarray:
    return np.linspace(0, steps - 1, _FRAMES_SHOWN, dtype=int)


def _draw_path(figure: Figure, place: SubplotSpec, arrays: Arrays) -> None:
    """Draw the path from above, or in three dimensions if it changes floor."""
    forward, right = arrays["gps"].T
    heights = heights_of(arrays)
    if np.ptp(heights) > FLOOR_GAP:
        path = figure.add_subplot(place, projection="3d", zlabel="up (m)")
        points = [right, forward, heights]
    else:
        path = figure.add_subplot(place)
        points = [right, forward]
    path.set(xlabel="right (m)", ylabel="forward (m)")
    path.plot(*points, color="lightgrey", zorder=0)
    dots = path.scatter(*points, c=np.arange(len(heights)), s=14)
    path.set_aspect("equal", adjustable="datalim")
    if np.isfinite(forward).all():
        for step in _steps_shown(len(forward)):
            path.text(*(axis[step] for axis in points), f" {step}")
    figure.colorbar(dots, label="step", pad=0.1)


def _draw_actions(figure: Figure, place: SubplotSpec, arrays: Arrays) -> None:
    timeline = figure.add_subplot(place, xlabel="step")
    timeline.plot(arrays["actions"], ".", label="taken")
    differs = np.flatnonzero(arrays["labels"] != arrays["actions"])
    timeline.plot(differs, arrays["labels"][differs], "x", label="to learn instead")
    timeline.set_yticks(list(Action), [action.name for action in Action])
    timeline.legend()


def draw_demonstration(dataset: Dataset, name: str, out: Path) -> None:
    entry = _choose(dataset, name)
    if out.suffix not in (".png", ".pdf", ".svg"):
        raise OnavError(f"The picture's name must end in .png, .pdf or .svg, unlike {out}.")
    require_own_file(out, b".*" + _CREATOR.encode() + b".*")
    arrays = dataset.read(entry)
    cameras = [name for name, stream in dataset.manifest.inputs.streams.items() if stream.is_image]

    figure = Figure(figsize=(12, 4 + 1.3 * len(cameras)), layout="constrained")
    title = f"{entry.scene}, episode {entry.episode_id}: {entry.goal} ({entry.steps} steps)"
    figure.suptitle(title, parse_math=False)
    heights = [3] + [1] * len(cameras)
    grid = figure.add_gridspec(len(heights), _FRAMES_SHOWN, height_ratios=heights)
    _draw_path(figure, grid[0, :3], arrays)
    if entry.has_actions:
        _draw_actions(figure, grid[0, 3:], arrays)
    elif VELOCITIES in arrays and np.isfinite(arrays[VELOCITIES][:, 0]).any():
        timeline = figure.add_subplot(grid[0, 3:], xlabel="step", title="commands")
        timeline.plot(arrays[VELOCITIES][:, :2], label=["ahead (m/s)", "to the left (rad/s)"])
        timeline.legend()
    for row, camera in enumerate(cameras, start=1):
        channels = 3 if arrays[camera].shape[-1] >= 3 else 1
        for column, step in enumerate(_steps_shown(entry.steps)):
            panel = figure.add_subplot(grid[row, column], title=f"{camera} {step}")
            (frame,) = np.asarray(arrays[camera][step : step + 1])
            panel.imshow(frame[..., :channels], cmap="gray", vmin=0, vmax=255)
            panel.set_axis_off()
    with atomic_file(out) as file:
        figure.savefig(file, format=out.suffix[1:], metadata={"Creator": _CREATOR})
