"""A robot's odometry, as a policy knows it: from the start, and in metres and radians."""

from __future__ import annotations

import math

LONGEST_MOVE = 10.0
"""No robot moves so many metres between two observations."""
_SHORTEST_TELLING_MOVE = 0.05
_ALONG = math.radians(10)
_MOVES_TO_BE_SURE = 4


class Odometer:
    """Reads one episode's poses in any fixed frame, and raises a ValueError for other units."""

    def __init__(self) -> None:
        self._first: tuple[float, float, float] | None = None
        self._last = (0.0, 0.0, 0.0)
        self._has_shown_axes = False
        self._mirrored_moves: list[int] = []
        """The rough heading of each move that went the mirror image of it."""

    def from_start(
        self, forward: float, right: float, compass: float
    ) -> tuple[float, float, float]:
        """Return the metres forward and right of the first pose, and the radians to its left."""
        pose = (forward, right, compass)
        if self._first is None:
            self._first = pose
        else:
            self._check_move(*pose)
        self._last = pose
        first_forward, first_right, first_compass = self._first
        ahead = forward - first_forward
        aside = right - first_right
        cos = math.cos(first_compass)
        sin = math.sin(first_compass)
        turned = math.remainder(compass - first_compass, math.tau)
        return ahead * cos - aside * sin, ahead * sin + aside * cos, turned

    def _check_move(self, forward: float, right: float, compass: float) -> None:
        last_forward, last_right, last_compass = self._last
        # Radians jump only where they wrap, which keeps them within a whole turn of zero.
        is_past_a_turn = max(abs(compass), abs(last_compass)) > math.tau + 1e-3
        if is_past_a_turn and abs(compass - last_compass) > math.pi:
            raise ValueError(
                f"compass went from {last_compass:g} to {compass:g}, as degrees would. Give it in "
                "radians."
            )
        metres = math.hypot(forward - last_forward, right - last_right)
        if metres > LONGEST_MOVE:
            raise ValueError(
                f"gps moved by {metres:g} in one step. Give it in metres, and call reset when an "
                "episode begins."
            )
        if metres >= _SHORTEST_TELLING_MOVE:
            self._check_axes(math.atan2(last_right - right, forward - last_forward), compass)

    def _check_axes(self, course: float, compass: float) -> None:
        """Refuse poses whose moves only ever go the mirror image of the way that they face.

        Backing up or sliding along a wall can look so too, but not at several headings.
        """
        is_telling = abs(math.sin(2 * compass)) > 4 * _ALONG
        if self._has_shown_axes or not is_telling:
            return
        self._has_shown_axes = abs(math.sin(course - compass)) < _ALONG
        if abs(math.remainder(course + compass, math.tau)) < _ALONG:
            self._mirrored_moves.append(round(compass / _ALONG))
        if len(self._mirrored_moves) >= _MOVES_TO_BE_SURE and len(set(self._mirrored_moves)) > 1:
            raise ValueError(
                "gps and compass disagree about left and right. gps is forward and right, and "
                "compass is to the left, so ROS's x, y and yaw are gps [x, -y] and compass [yaw]."
            )


def check_point_goal(distance: float, angle: float) -> None:
    if distance < 0 or abs(angle) > math.tau + 1e-3:
        raise ValueError(
            f"The point goal is ({distance:g}, {angle:g}). Give its distance in metres, and then "
            "its direction in radians to the left."
        )
