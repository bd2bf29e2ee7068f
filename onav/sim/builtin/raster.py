"""A z-buffer rasteriser.

A pixel's ray lies inside a triangle when it is on the inner side of the three planes through the
eye and each edge. That test is linear along a row, and needs no clipping at the near plane.
"""

import math

import numpy as np

from onav.spec.pose import Vector
from onav.support.compiling import allocating, inlined

_NEAR = 0.01
_BLOCK = 12
"""So many triangles are culled together. A box has as many."""


def face_normals(triangles: np.ndarray) -> np.ndarray:
    """Return the normals [N, 3], each twice as long as its triangle's area."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def block_spheres(triangles: np.ndarray) -> np.ndarray:
    """Return the centre and radius [blocks, 4] of each run of consecutive triangles."""
    starts = np.arange(0, len(triangles), _BLOCK)
    lower = np.minimum.reduceat(triangles.min(axis=1), starts)
    upper = np.maximum.reduceat(triangles.max(axis=1), starts)
    return np.column_stack([(lower + upper) / 2, np.linalg.norm(upper - lower, axis=1) / 2])


@allocating
def rasterise(
    triangles: np.ndarray,
    colours: np.ndarray,
    instances: np.ndarray,
    spheres: np.ndarray,
    normals: np.ndarray,
    eye: Vector,
    yaw: float,
    tilt: float,
    focal: float,
    width: int,
    height: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the colour [H, W, 3], the depth [H, W] and the instance ids [H, W]."""
    right, down, ahead = _camera_axes(yaw, tilt)
    half_width = width / 2
    half_height = height / 2
    slant_x = math.hypot(focal, half_width)
    slant_y = math.hypot(focal, half_height)

    nearness = np.zeros((height, width), np.float32)  # 1 / depth
    winner = np.full((height, width), -1, np.int32)
    # Each corner's weight, divided by the depth, is a * column + b * row + c.
    weights = np.empty((len(triangles), 3, 3))
    vertices = triangles.reshape(-1, 3)
    corners = np.empty((3, 3))  # column * depth, row * depth, depth

    for block in range(len(spheres)):
        offset = _minus(spheres, block, eye)
        radius = spheres[block, 3]
        across = _dot(offset, right)
        below = _dot(offset, down)
        depth = _dot(offset, ahead)
        if focal * abs(across) - half_width * depth > radius * slant_x:
            continue
        if focal * abs(below) - half_height * depth > radius * slant_y:
            continue
        if depth - radius > _NEAR and _is_hidden(nearness, across, below, depth, radius, focal):
            continue
        for index in range(block * _BLOCK, min(len(triangles), (block + 1) * _BLOCK)):
            normal = (normals[index, 0], normals[index, 1], normals[index, 2])
            if _dot(_minus(vertices, 3 * index, eye), normal) >= 0:  # Seen from behind.
                continue
            for corner in range(3):
                offset = _minus(vertices, 3 * index + corner, eye)
                depth = _dot(offset, ahead)
                corners[corner, 0] = focal * _dot(offset, right) + (half_width - 0.5) * depth
                corners[corner, 1] = focal * _dot(offset, down) + (half_height - 0.5) * depth
                corners[corner, 2] = depth
            _draw(index, corners, weights, nearness, winner)
    return _shade(colours, instances, weights, nearness, winner)


@inlined
def _camera_axes(yaw: float, tilt: float) -> tuple[Vector, Vector, Vector]:
    """Return the directions that are right, down and ahead for a camera."""
    sin = math.sin(yaw)
    cos = math.cos(yaw)
    rise = math.sin(tilt)
    level = math.cos(tilt)
    return (cos, 0.0, -sin), (-sin * rise, -level, -cos * rise), (-sin * level, rise, -cos * level)


@inlined
def _is_hidden(
    nearness: np.ndarray, right: float, down: float, depth: float, radius: float, focal: float
) -> bool:
    """Return True if every pixel that a sphere could cover has something nearer already."""
    height, width = nearness.shape
    nearest = 1 / (depth - radius)
    farthest = 1 / (depth + radius)
    left, last = _pixels_between(right - radius, right + radius, nearest, farthest, focal, width)
    top, bottom = _pixels_between(down - radius, down + radius, nearest, farthest, focal, height)
    limit = np.float32(1.001 * nearest)  # More than any rounding, so no pixel ever changes.
    for row in range(top, bottom + 1):
        for column in range(left, last + 1):
            if nearness[np.uintp(row), np.uintp(column)] < limit:
                return False
    return True


@inlined
def _pixels_between(
    low: float, high: float, nearest: float, farthest: float, focal: float, size: int
) -> tuple[int, int]:
    """Return the first and last pixel that offsets from the axis cover, at any such nearness."""
    first = focal * low * (nearest if low < 0 else farthest) + size / 2 - 0.501
    last = focal * high * (nearest if high > 0 else farthest) + size / 2 - 0.499
    return math.ceil(max(0.0, first)), math.floor(min(size - 1.0, last))


@inlined
def _minus(points: np.ndarray, row: int, eye: Vector) -> Vector:
    return points[row, 0] - eye[0], points[row, 1] - eye[1], points[row, 2] - eye[2]


@inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _draw(
    index: int, corners: np.ndarray, weights: np.ndarray, nearness: np.ndarray, winner: np.ndarray
) -> None:
    """Make a triangle the winner of each pixel at which it is the nearest so far."""
    height, width = nearness.shape
    z0 = corners[0, 2]
    z1 = corners[1, 2]
    z2 = corners[2, 2]
    if max(z0, z1, z2) < _NEAR:
        return
    top = 0.0
    bottom = height - 1.0
    if min(z0, z1, z2) > _NEAR:
        rows = (corners[0, 1] / z0, corners[1, 1] / z1, corners[2, 1] / z2)
        top = max(top, min(rows))
        bottom = min(bottom, max(rows))
        columns = (corners[0, 0] / z0, corners[1, 0] / z1, corners[2, 0] / z2)
        if math.ceil(max(0.0, min(columns))) > min(width - 1.0, max(columns)):
            return
    if math.ceil(top) > bottom:
        return
    for i in range(3):
        j = (i + 1) % 3
        k = (i + 2) % 3
        weights[index, i, 0] = corners[j, 1] * corners[k, 2] - corners[j, 2] * corners[k, 1]
        weights[index, i, 1] = corners[j, 2] * corners[k, 0] - corners[j, 0] * corners[k, 2]
        weights[index, i, 2] = corners[j, 0] * corners[k, 1] - corners[j, 1] * corners[k, 0]
    volume = z0 * weights[index, 0, 2] + z1 * weights[index, 1, 2] + z2 * weights[index, 2, 2]
    if volume > -1e-12:  # Edge-on.
        return
    scale = 1 / volume
    for i in range(3):
        for j in range(3):
            weights[index, i, j] *= scale
    _fill_rows(index, math.ceil(top), math.floor(bottom), weights, nearness, winner)


@inlined
def _fill_rows(
    index: int, top: int, bottom: int, weights: np.ndarray, nearness: np.ndarray, winner: np.ndarray
) -> None:
    """Fill the columns of each row at which all three of a triangle's weights are positive."""
    a0 = weights[index, 0, 0]
    a1 = weights[index, 1, 0]
    a2 = weights[index, 2, 0]
    edges = ((a0, -1 / a0), (a1, -1 / a1), (a2, -1 / a2))
    slope = np.float32(a0 + a1 + a2)
    for row in range(top, bottom + 1):
        first = 0.0
        last = nearness.shape[1] - 1.0
        base = 0.0
        for i in range(3):
            a, crossing = edges[i]
            rest = weights[index, i, 1] * row + weights[index, i, 2]
            base += rest
            if a > 0:
                first = max(first, rest * crossing - 1e-7)
            elif a < 0:
                last = min(last, rest * crossing + 1e-7)
            elif rest < 0:
                last = -1.0
        if first > last:
            continue
        # The indices are unsigned and there is no branch, so that the compiler vectorises the loop.
        y = np.uintp(row)
        offset = np.float32(base)
        for x in range(np.uintp(math.ceil(first)), np.uintp(math.floor(last) + 1)):
            near = slope * np.float32(np.int32(x)) + offset
            before = nearness[y, x]
            wins = (before < near) & (near < np.float32(1 / _NEAR))
            nearness[y, x] = near if wins else before
            winner[y, x] = np.int32(index) if wins else winner[y, x]


@allocating
def _shade(
    colours: np.ndarray,
    instances: np.ndarray,
    weights: np.ndarray,
    nearness: np.ndarray,
    winner: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the colour, the depth and the instance id of each pixel's winner."""
    height, width = nearness.shape
    rgb = np.zeros((height, width, 3), np.uint8)
    depth = np.zeros((height, width), np.float32)
    semantic = np.zeros((height, width), np.int32)
    # Neighbouring pixels mostly have one winner, so what is known of the last one is kept.
    last = -1
    red = green = blue = instance = 0
    is_flat = True
    for row in range(height):
        for column in range(width):
            i = winner[row, column]
            if i < 0:
                continue
            if i != last:
                last = i
                instance = instances[i]
                red = colours[i, 0, 0]
                green = colours[i, 0, 1]
                blue = colours[i, 0, 2]
                is_flat = True
                for k in range(3):
                    is_flat &= colours[i, 0, k] == colours[i, 1, k] == colours[i, 2, k]
            depth[row, column] = np.float32(1) / nearness[row, column]
            semantic[row, column] = instance
            rgb[row, column, 0] = red
            rgb[row, column, 1] = green
            rgb[row, column, 2] = blue
            if is_flat:
                continue
            for channel in range(3):
                blend = 0.0
                for k in range(3):
                    weight = weights[i, k, 0] * column + weights[i, k, 1] * row + weights[i, k, 2]
                    blend += weight * colours[i, k, channel]
                rgb[row, column, channel] = min(255, int(blend * depth[row, column] + 0.5))
    return rgb, depth, semantic
