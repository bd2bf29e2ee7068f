"""Reading and checking the observations that habitat-lab, or a robot, gives an agent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from onav.spec.odometer import Odometer, check_point_goal
from onav.spec.protocol import FrameSource
from onav.spec.sensors import Odometry
from onav.spec.streams import HEIGHT, Stream, as_stream
from onav.support.errors import OnavError
from onav.support.limits import TEXT

Observations = Mapping[str, Any]


def array_in(observations: Observations, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return an observation, which must be there, be finite and have this shape."""
    if observations.get(name) is None:
        given = ", ".join(key for key, value in observations.items() if value is not None)
        raise OnavError(f"The policy reads {name}, and the observations have only {given}.")
    array = np.asarray(observations[name])
    if (*array.shape, 1) == shape:
        array = array[..., None]
    if array.shape != shape:
        raise OnavError(f"The policy was trained on {name} of shape {shape}, not {array.shape}.")
    if array.dtype.kind not in "biu" and not np.isfinite(array).all():
        raise OnavError(f"{name} holds values that are not finite.")
    return array


def number_in(observations: Observations, name: str) -> float:
    return float(array_in(observations, name, (1,))[0])


def reading_in(observations: Observations, name: str, stream: Stream) -> np.ndarray:
    reading = as_stream(array_in(observations, name, stream.shape), stream, (), name)
    if name == "pointgoal_with_gps_compass":
        with _as_bad_input():
            check_point_goal(*reading.tolist())
    return reading


def odometry_in(observations: Observations, odometer: Odometer | None) -> Odometry:
    """Return the pose from the episode's start, or without an `odometer` as it is given."""
    forward, right = array_in(observations, "gps", (2,)).tolist()
    compass = number_in(observations, "compass")
    if odometer:
        with _as_bad_input():
            forward, right, compass = odometer.from_start(forward, right, compass)
    return (forward, right), compass


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """The checks that an exported agent shares know no OnavError."""
    try:
        yield
    except ValueError as error:
        raise OnavError(str(error)) from None


def frame_in(observations: Observations, name: str, source: FrameSource) -> np.ndarray:
    """Return a colour or depth frame as onav's simulators give it."""
    _, camera, modality = source
    if modality == "rgb":
        colours = array_in(observations, name, (camera.height, camera.width, 3))
        if colours.dtype != np.uint8:
            raise OnavError(f"{name} must be uint8, not {colours.dtype}.")
        return colours

    depth = array_in(observations, name, (camera.height, camera.width, 1))[..., 0]
    if depth.min() < 0 or depth.max() > 1:
        raise OnavError(
            f"{name} must be clipped to {camera.min_depth} to {camera.max_depth} m and "
            f"scaled to 0 to 1, but it runs from {depth.min():g} to {depth.max():g}."
        )
    return depth.astype(np.float32, copy=False)


def instruction_in(observations: Observations) -> str:
    text = observations["instruction"]
    if isinstance(text, Mapping):
        text = text.get("text")
    if not isinstance(text, str):
        raise OnavError("Give the instruction as text: its token ids are another model's.")
    TEXT.check(len(text), "The instruction")
    return text


def with_flat_gps(observations: Observations) -> Observations:
    """Turn habitat-lab's GPS of right, up and back into forward and right, and the height."""
    if np.shape(observations.get("gps", ())) != (3,):
        return observations
    right, up, back = array_in(observations, "gps", (3,)).tolist()
    return {**observations, "gps": [-back, right], HEIGHT: up}
