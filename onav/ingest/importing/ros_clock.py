"""Bringing a bag's series to one clock, and reading them at the times of the colour frames."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from onav.ingest.importing.ros_series import Link, Series, Survey
from onav.ingest.importing.runs import longest_silence
from onav.ingest.importing.source import Unusable, poses_facing

SECOND = 10**9
_LARGEST_SKEW = SECOND // 20
"""Frames of two cameras belong together if their stamps are so close."""
_LARGEST_DELAY = SECOND
"""A camera whose messages arrive later than the poses' by more than this has another clock."""
_LIFE_OF_A_COMMAND = SECOND
"""Some bases hold a command and others stop, so after this long it is not known what is asked."""


class Synchronised(NamedTuple):
    """The colour frames that have a pose, and a frame of every other camera."""

    messages: dict[str, np.ndarray]
    """For each camera, these are the rows of its series."""
    poses: np.ndarray
    velocities: np.ndarray
    gaps: tuple[int, ...]
    dropped: Counter[str]


def synchronised(survey: Survey, start: int, stop: int, by_stamps: bool) -> Iterator[Synchronised]:
    """Yield the frames that were received in that time. A clock that starts anew parts them."""
    colour = survey.cameras["rgb"]
    restarts = []
    if by_stamps:
        restarts = colour.received[1:][np.diff(colour.stamps) < -_LARGEST_DELAY].tolist()
    for begin, end in pairwise([-np.inf, *restarts, np.inf]):
        is_wanted = (colour.received >= max(begin, start)) & (colour.received < min(end, stop))
        if is_wanted.any():
            yield _Epoch(survey, begin, end, by_stamps).at_frames(np.flatnonzero(is_wanted))


class _Epoch:
    """The messages between two restarts of the clock."""

    def __init__(self, survey: Survey, begin: float, end: float, by_stamps: bool) -> None:
        self._survey = survey
        self._begin = begin
        self._end = end
        moving = [link.series for link in survey.chain if not link.is_static]
        densest = max(moving, key=lambda series: len(series.received))
        self._reference = densest.only(self._rows_of(densest))
        self._by_stamps = by_stamps and bool(self._reference.stamps.any())

    def _rows_of(self, series: Series) -> np.ndarray:
        return np.flatnonzero((series.received >= self._begin) & (series.received < self._end))

    def _on_clock(self, received: np.ndarray) -> np.ndarray:
        """Return what the poses' clock showed at these times. In a simulation it runs unevenly."""
        if not self._by_stamps:
            return received
        known = self._reference.received
        delays = known - self._reference.stamps
        changes = np.interp(received - known[0], known - known[0], delays - delays[0])
        return np.asarray(received - delays[0] - changes.astype(np.int64))

    def _times(self, series: Series) -> np.ndarray:
        if self._by_stamps and series.stamps.any():
            return series.stamps
        return self._on_clock(series.received)

    def _in_order(self, series: Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct times of its messages in this epoch, and the row of each."""
        rows = self._rows_of(series)
        times, firsts = np.unique(self._times(series.only(rows)), return_index=True)
        return times, rows[firsts]

    def _require_same_clock(self, name: str, series: Series) -> None:
        if not len(series.received):
            return
        offset = np.median(self._times(series) - self._on_clock(series.received))
        if abs(offset) > _LARGEST_DELAY:
            raise Unusable(
                "clocks disagree",
                f"the stamps of its {name} are {offset / SECOND:+,.1f} s from those of the poses "
                "that arrived with them. --clock received goes by the recorder's times",
            )

    def at_frames(self, rows: np.ndarray) -> Synchronised:
        cameras = self._survey.cameras
        for name, series in cameras.items():
            self._require_same_clock(name, series.only(self._rows_of(series)))
        times = self._times(cameras["rgb"].only(rows))
        is_new = np.append(True, times[1:] > np.maximum.accumulate(times)[:-1])
        poses, has_pose = self._poses_at(times)
        messages = {"rgb": rows}
        conditions = {"repeated stamp": is_new, "without a pose": has_pose}
        for name in sorted(cameras.keys() - {"rgb"}):
            messages[name], conditions[f"without {name}"] = self._nearest(cameras[name], times)

        is_kept = np.ones(len(rows), bool)
        dropped: Counter[str] = Counter()
        for reason, holds in conditions.items():
            dropped[reason] = int(np.sum(is_kept & ~holds))
            is_kept &= holds
        times = times[is_kept]
        return Synchronised(
            {name: each[is_kept] for name, each in messages.items()},
            poses[is_kept],
            self._velocities_at(times),
            tuple((np.flatnonzero(np.diff(times) > _longest_silence(times)) + 1).tolist()),
            dropped,
        )

    def _nearest(self, series: Series, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row of the message that is nearest to each time, and whether it is near."""
        times, rows = self._in_order(series)
        if not len(times):
            return np.zeros(len(wanted), int), np.zeros(len(wanted), bool)
        nearest = np.searchsorted(times[:-1] + np.diff(times) // 2, wanted)
        is_near = np.abs(times[nearest] - wanted) <= _LARGEST_SKEW
        # A bag is read forwards, so a message that overtook an earlier one cannot be used.
        return rows[nearest], is_near & (rows[nearest] == np.maximum.accumulate(rows[nearest]))

    def _poses_at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return x, y, yaw and z at each time, and whether those are known."""
        rotation = Rotation.identity(len(times))
        position = np.zeros((len(times), 3))
        is_known = np.ones(len(times), bool)
        for link in self._survey.chain:
            values, is_near = self._link_at(link, times)
            is_known &= is_near
            turn = Rotation.from_quat(values[:, 3:])
            shift = values[:, :3]
            if link.is_inverted:
                turn = turn.inv()
                shift = -turn.apply(shift)
            position += rotation.apply(shift)
            rotation = rotation * turn
        return poses_facing(position, ahead=rotation.apply([1, 0, 0])), is_known

    def _link_at(self, link: Link, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a transform at each time, from the messages on both sides of that time."""
        series = link.series
        if len(series.received):
            is_sound = np.isfinite(series.values).all(axis=1) & series.values[:, 3:].any(axis=1)
            series = series.only(is_sound)
        times, rows = self._in_order(series)
        if link.is_static and len(series.values):
            return np.tile(series.values[-1], (len(wanted), 1)), np.ones(len(wanted), bool)
        if len(times) < 2:
            return np.tile([0.0] * 6 + [1], (len(wanted), 1)), np.zeros(len(wanted), bool)
        after = np.searchsorted(times, wanted).clip(1, len(times) - 1)
        span = times[after] - times[after - 1]
        share = (wanted - times[after - 1]) / span
        is_between = (share > 0) & (share < 1) & (span <= _longest_silence(times))
        first = series.values[rows[after - 1]]
        second = series.values[rows[after]]
        # A quaternion and its negative are one rotation, and the mean of the two is none.
        second[(first[:, 3:] * second[:, 3:]).sum(axis=1) < 0, 3:] *= -1
        values = first + (second - first) * share.clip(0, 1)[:, None]
        return values, is_between | (share == 0) | (share == 1)

    def _velocities_at(self, times: np.ndarray) -> np.ndarray:
        """Return the mean command from each time to the next, and the seconds between them."""
        rows = np.full((len(times), 3), np.nan)
        if len(times) < 2:
            rows[:, 2] = 1
            return rows
        bounds = np.append(times, 2 * times[-1] - times[-2])
        rows[:, 2] = np.diff(bounds) / SECOND
        commands = self._survey.commands
        if commands is None or not len(self._rows_of(commands)):
            return rows
        self._require_same_clock("commands", commands.only(self._rows_of(commands)))
        sent, places = self._in_order(commands)
        # Between two of these moments, one command is in force and one frame is the latest.
        moments = np.union1d(bounds, sent[(sent > bounds[0]) & (sent < bounds[-1])])
        latest = np.searchsorted(sent, moments[:-1], side="right") - 1
        speeds = commands.values[places[latest]]
        is_stale = (latest < 0) | (moments[1:] - sent[latest] > _LIFE_OF_A_COMMAND)
        speeds[is_stale] = np.nan
        motion = speeds * np.diff(moments)[:, None] / SECOND
        rows[:, :2] = np.add.reduceat(motion, np.searchsorted(moments, times)) / rows[:, 2:]
        return rows


def _longest_silence(times: np.ndarray) -> float:
    interval = float(np.median(np.diff(times))) if len(times) > 1 else 0
    return longest_silence(interval / SECOND) * SECOND
