"""Recognising one shape in two files, whatever their formats, sizes, axes and names."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import cKDTree

from onav.sim.builtin.raster import face_normals

_TOLERANCE = 0.05
"""Signatures are logarithms, so twins agree to this share in each of their numbers.

That allows for corners that an exporter rounded to millimetres.
"""
_MOST_ROUNDS = 40
_SETTLED = 1e-4
_FLAT = 1e-9
_NEGLIGIBLE = 1e-2
_TERMS = list(itertools.combinations_with_replacement(range(4), 3))
"""These are the monomials of 1, x, y and z up to the third degree."""
_TERM_WEIGHTS = np.sqrt([len(set(itertools.permutations(term))) for term in _TERMS])
"""With these weights, turning a shape turns its monomials rigidly too."""


def signature_of(triangles: np.ndarray) -> np.ndarray:
    """Return 20 numbers that stay the same when a surface is moved, stretched or mirrored.

    They are the eigenvalues of its moments up to the sixth degree. Those are integrated exactly,
    so it does not matter how the surface is cut into triangles either.
    """
    triangles = _evened_out(triangles)
    shares = _shares_of_area(face_normals(triangles))
    corners = np.ascontiguousarray(triangles.transpose(2, 1, 0))  # [3 axes, 3 corners, N]
    moments = np.zeros((len(_TERMS), len(_TERMS)))
    for corner_weights, weight in _quadrature():
        points = [np.ones(len(triangles)), *(corner_weights @ corners)]
        terms = np.array([points[a] * points[b] * points[c] for a, b, c in _TERMS])
        moments += weight * (terms * shares) @ terms.T
    moments *= np.outer(_TERM_WEIGHTS, _TERM_WEIGHTS)
    return np.asarray(np.log(np.linalg.eigvalsh(moments) + _NEGLIGIBLE))


def twins_among(signatures: Mapping[str, np.ndarray]) -> list[list[str]]:
    """Return each group of two or more keys that have one shape."""
    keys = list(signatures)
    if not keys:
        return []
    groups = DisjointSet(keys)
    tree = cKDTree(list(signatures.values()))
    for first, second in tree.query_pairs(_TOLERANCE, p=math.inf):
        groups.merge(keys[first], keys[second])
    return sorted(sorted(group) for group in groups.subsets() if len(group) > 1)


def _shares_of_area(normals: np.ndarray) -> np.ndarray:
    areas = np.sqrt(np.einsum("nd,nd->n", normals, normals))
    return np.asarray(areas / areas.sum())


def _evened_out(triangles: np.ndarray) -> np.ndarray:
    """Centre the surface, and stretch it until it spreads equally in every direction.

    Stretching changes the triangles' shares of the area, so it takes several rounds.
    """
    triangles = triangles - triangles.mean(axis=(0, 1))
    normals = face_normals(triangles)
    centres = triangles.mean(axis=1)
    # A triangle's second moments follow from those of its corners and of their sum.
    points = np.concatenate([triangles, 3 * centres[:, None]], axis=1)
    squares = (points.transpose(0, 2, 1) @ points).reshape(-1, 9) / 12
    stretch = np.eye(3)
    for _ in range(_MOST_ROUNDS):
        shares = _shares_of_area(normals @ np.linalg.inv(stretch).T)
        centre = shares @ centres
        spread = (shares @ squares).reshape(3, 3) - np.outer(centre, centre)
        variances, axes = np.linalg.eigh(stretch.T @ spread @ stretch)
        is_flat = variances < _FLAT * variances.max()
        variances[is_flat] = 1
        stretch = stretch @ axes / np.sqrt(variances)
        if np.abs(variances - 1).max() < _SETTLED:
            break
    return np.asarray((triangles - centre) @ stretch)


def _quadrature() -> Iterator[tuple[np.ndarray, float]]:
    """Yield places in a triangle, with weights that are exact up to the sixth degree."""
    nodes, weights = np.polynomial.legendre.leggauss(4)
    rule = list(zip((nodes + 1) / 2, weights / 2, strict=True))
    for (outward, outward_weight), (across, across_weight) in itertools.product(rule, rule):
        corner_weights = np.array([1 - outward, outward * (1 - across), outward * across])
        yield corner_weights, 2 * outward * outward_weight * across_weight
