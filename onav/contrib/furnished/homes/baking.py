"""From any model to a few hundred flat-coloured triangles, which both simulators draw alike.

People's models have open sheets, faces wound either way, hidden insides and thousands of leaves,
all of which defeat simplification. So a closed skin is wrapped round the model first.
"""

import numba
import numpy as np
from scipy import ndimage, spatial

from onav.contrib.furnished.homes.model_files import Surface, UnusableModel
from onav.sim.builtin.raster import face_normals

_VOXELS_ON_THE_SURFACE = (9_000, 3_500, 1_200, 400)
"""A coarser skin has fewer holes, and is tried when a fine one cannot be simplified enough."""
_MOST_VOXELS_A_SIDE = 110
_POINTS_PER_VOXEL = 5
_SKIN = 0.9  # It is in voxels. Under 0.5, a sheet could slip between the grid's points.
_MARGIN = 3
_SHARE_FOR_COLOUR = 0.2
_HASTE = 3.5  # With more, simplification is quicker and chairs lose their legs.
_WEIGHTS = np.array([(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 2), (0.6, 2.7, 2.7), (2.7, 0.6, 2.7),
                     (2.7, 2.7, 0.6)]) / 6  # fmt: skip
"""A triangle's colour is read at these places in it."""


def bake(surface: Surface, most_triangles: int) -> tuple[np.ndarray, np.ndarray]:
    """Return triangles [N, 3, 3] that fill the same box, and their colours [N, 3] from 0 to 1."""
    size = surface.triangles.max(axis=(0, 1))
    area = np.linalg.norm(face_normals(surface.triangles), axis=1).sum() / 2
    # Leaves and insides add area that the skin does not have.
    skin_area = min(area, 2 * size @ np.roll(size, 1))
    for count in _VOXELS_ON_THE_SURFACE:
        voxel = max(np.sqrt(skin_area / count), size.max() / _MOST_VOXELS_A_SIDE)
        points, colours = _sample(surface, area, voxel)
        field = _outside_distances(points, np.ceil(size / voxel).astype(int) + 2 * _MARGIN + 1)
        triangles = _simplified_skin(field, round(most_triangles * (1 - _SHARE_FOR_COLOUR)))
        if len(triangles) <= most_triangles:
            break
    else:
        raise UnusableModel(f"it cannot be simplified to {most_triangles} triangles")
    nearest = spatial.cKDTree(points, balanced_tree=False, compact_nodes=False)
    triangles, painted = _split_by_colour(triangles, nearest, colours, most_triangles)
    painted *= _ambient_light(triangles, field < _SKIN)[:, None]
    triangles -= triangles.min(axis=(0, 1))
    triangles *= size.clip(0.01) / triangles.max(axis=(0, 1))
    # Neighbours are put together, since the built-in simulator culls triangles in runs.
    order = spatial.cKDTree(triangles.mean(axis=1), leafsize=4).indices
    return triangles[order].round(4), painted[order]


def spread_over(triangles: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Spread points evenly. Return their triangles [K] and the weights [K, 3] of the corners."""
    areas = np.cumsum(np.linalg.norm(face_normals(triangles), axis=1))
    # The R2 sequence, folded into a triangle, so that no random generator decides it.
    spread = np.arange(count)[:, None] * np.array([0.7548776662, 0.5698402910]) % 1
    spread = np.where(spread.sum(axis=1, keepdims=True) > 1, 1 - spread, spread)
    chosen = areas.searchsorted((np.arange(count) + 0.5) / count * areas[-1])
    return chosen, np.column_stack([spread, 1 - spread.sum(axis=1)])


def _sample(surface: Surface, area: float, voxel: float) -> tuple[np.ndarray, np.ndarray]:
    """Return points [K, 3] in voxels and their colours [K, 3], but none that a texture cuts out."""
    count = int(np.clip(_POINTS_PER_VOXEL * area / voxel**2, 20_000, 400_000))
    chosen, weights = spread_over(surface.triangles, count)
    points = np.einsum("kc,kcd->kd", weights, surface.triangles[chosen]) / voxel + _MARGIN
    colours = surface.paint(chosen, weights) / 255
    is_solid = colours[:, 3] > 0.5
    if not is_solid.any():
        raise UnusableModel("all of it is transparent")
    return points[is_solid], colours[is_solid, :3]


@numba.njit(cache=True, nogil=True)
def _lower_to_squared_distances(field: np.ndarray, points: np.ndarray) -> None:
    """Lower the 4 x 4 x 4 voxels round each point [K, 3], which the margin keeps in the field."""
    for x, y, z in points:
        for i in range(int(x) - 1, int(x) + 3):
            for j in range(int(y) - 1, int(y) + 3):
                across = (i - x) ** 2 + (j - y) ** 2
                for k in range(int(z) - 1, int(z) + 3):
                    field[i, j, k] = min(field[i, j, k], across + (k - z) ** 2)


def _outside_distances(points: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Return each voxel's distance from the surface, up to 2. What is enclosed has 0."""
    is_near = np.zeros(shape, bool)
    squares = np.full(shape, 4.0)
    is_near[tuple(points.round().astype(int).T)] = True
    _lower_to_squared_distances(squares, points)
    field = np.where(ndimage.maximum_filter(is_near, 3), np.sqrt(squares), 2).astype(np.float32)
    field[ndimage.binary_fill_holes(field < _SKIN) & (field >= _SKIN)] = 0
    return field


def _simplified_skin(field: np.ndarray, target: int) -> np.ndarray:
    # These two come with the extra.
    import fast_simplification
    from skimage.measure import marching_cubes

    vertices, faces, _, _ = marching_cubes(field, _SKIN, allow_degenerate=False)
    # One last bit would change the order of collapses, and so the whole result.
    vertices = (vertices.astype(float) * 64).round() / 64
    if len(faces) > target:
        vertices, faces = fast_simplification.simplify(
            vertices / max(field.shape), faces, target_count=target, agg=_HASTE
        )
        vertices *= max(field.shape)
    triangles = vertices[faces]
    return np.asarray(triangles[np.linalg.norm(face_normals(triangles), axis=1) > 1e-3])


def _split_by_colour(
    triangles: np.ndarray, nearest: spatial.cKDTree, colours: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Halve the triangles that one colour fits worst, as a screen's in its frame."""

    def read(some: np.ndarray) -> np.ndarray:  # [N, places, 3]
        return np.asarray(colours[nearest.query(_WEIGHTS @ some, k=3)[1]].mean(axis=2))

    seen = read(triangles)
    while len(triangles) < most:
        room = min(most - len(triangles), most // 20)
        errors = seen.var(axis=1).sum(axis=1) * np.linalg.norm(face_normals(triangles), axis=1)
        worst = np.argsort(-errors, kind="stable")[:room]
        worst = worst[errors[worst] > 0.05]
        if not len(worst):
            break
        halves = _halved(triangles[worst])
        triangles = np.concatenate([np.delete(triangles, worst, 0), halves])
        seen = np.concatenate([np.delete(seen, worst, 0), read(halves)])
    return triangles, seen.mean(axis=1)


def _halved(triangles: np.ndarray) -> np.ndarray:
    """Cut each triangle across its longest edge."""
    longest = np.linalg.norm(triangles - np.roll(triangles, -1, 1), axis=2).argmax(axis=1)
    a, b, c = (triangles[np.arange(len(triangles)), (longest + k) % 3] for k in range(3))
    middle = (a + b) / 2
    return np.concatenate([np.stack([a, middle, c], 1), np.stack([middle, b, c], 1)])


def _ambient_light(triangles: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """Return the light [N], which is less in hollows. Without it, shelves look like a block."""
    reach = max(solid.shape) / 16
    normals = face_normals(triangles)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    crowding = ndimage.gaussian_filter(solid.astype(np.float32), reach, mode="constant")
    before = triangles.mean(axis=1) + 2 * reach * normals
    return np.asarray(1 - 1.2 * ndimage.map_coordinates(crowding, before.T, order=1).clip(0, 0.35))
