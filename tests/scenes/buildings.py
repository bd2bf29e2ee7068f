"""Buildings made of boxes, in Habitat's axes: Y is up, and the ground floor is at 0."""

import numpy as np
import trimesh

WALL, FLOOR = (200, 195, 185), (120, 100, 80)
RED, GREEN, BLUE = (200, 40, 40), (40, 160, 60), (50, 70, 200)
STOREY = 2.8


def box(x, y, z, colour=WALL):
    """Each of x, y and z is a range."""
    mesh = trimesh.creation.box(bounds=np.transpose([x, y, z]).astype(float))
    mesh.visual.vertex_colors = [*colour, 255]
    return mesh


def joined(parts):
    return trimesh.util.concatenate(parts)


def slab(x, z, top=0.0):
    return [box(x, (top - 0.2, top), z, FLOOR)]


def walls(width, depth, y=(0, 2.6)):
    across = (-0.1, width + 0.1)
    return [
        box((-0.1, 0), y, (0, depth)),
        box((width, width + 0.1), y, (0, depth)),
        box(across, y, (-0.1, 0)),
        box(across, y, (depth, depth + 0.1)),
    ]


def open_room(width=8, depth=6, height=2.6):
    return slab((0, width), (0, depth)) + walls(width, depth, (0, height))


def room(width=8, depth=6, height=2.6):
    return open_room(width, depth, height) + slab((0, width), (0, depth), height + 0.2)


def partition(x, depth, thickness=0.1):
    """With a door under a lintel."""
    across = (x, x + thickness)
    return [
        box(across, (0, 2.6), (0, 1)),
        box(across, (2.05, 2.6), (1, 2)),
        box(across, (0, 2.6), (2, depth)),
    ]


def row_of_rooms(count=3, side=3.5, thickness=0.1):
    inner = [part for n in range(1, count) for part in partition(n * side, side, thickness)]
    return room(count * side, side) + inner


def furniture():
    """For a room of at least 4 by 3.5 m."""
    return [
        box((0, 2), (0, 0.55), (0, 1.6), BLUE),
        box((2.7, 3.7), (0, 0.75), (2.0, 2.8), RED),
        box((0.6, 1.2), (0, 0.9), (2.6, 3.2), GREEN),
    ]


def storeys(count, width, depth, has_roof=True):
    """Stairs run along the wall at x = 0, up through a well in each floor."""
    parts = slab((0, width), (0, depth)) + walls(width, depth, (0, count * STOREY - 0.2))
    for floor in range(1, count):
        top = floor * STOREY
        for step in range(16):
            height = top - STOREY + (step + 1) * STOREY / 16
            parts += slab((0, 1.1), (1.2 + step * 0.28, 1.2 + (step + 1) * 0.28), height)
        parts += slab((1.1, width), (0, depth), top)
        parts += slab((0, 1.1), (0, 1.2), top) + slab((0, 1.1), (1.2 + 16 * 0.28, depth), top)
    if has_roof:
        parts += slab((0, width), (0, depth), count * STOREY)
    return parts


def scanned(parts, yaw_degrees=0, holes=0.1):
    """As a scanner leaves it: only the inner faces, in small rough triangles with some missing."""
    mesh, random = joined(parts), np.random.default_rng(0)
    before_the_face = mesh.triangles_center + 0.05 * mesh.face_normals
    is_inner = ((before_the_face > mesh.bounds[0]) & (before_the_face < mesh.bounds[1])).all(1)
    colours = mesh.visual.vertex_colors[mesh.faces[is_inner, 0]]
    vertices, faces, origins = trimesh.remesh.subdivide_to_size(
        mesh.vertices, mesh.faces[is_inner], 0.5, return_index=True
    )
    corners = vertices[faces]
    corners += 0.015 * np.sin(7 * corners[..., [1, 2, 0]] + 5 * corners[..., [2, 0, 1]])
    kept = (random.random(len(faces)) > holes) | (corners[..., 1].max(1) < 0.1)
    scan = trimesh.Trimesh(
        corners[kept].reshape(-1, 3),
        np.arange(3 * kept.sum()).reshape(-1, 3),
        vertex_colors=colours[origins][kept].repeat(3, axis=0),
        process=False,
    )
    turn = trimesh.transformations.rotation_matrix(np.radians(yaw_degrees), [0, 1, 0])
    return [scan.apply_transform(turn)]


def with_up(parts, up):
    """One mesh, turned so that `up` is its upward direction."""
    return joined(parts).apply_transform(trimesh.geometry.align_vectors([0, 1, 0], up))


def save(parts, path, up=None):
    """By default upright, as Habitat reads a bare file of that format."""
    path.parent.mkdir(parents=True, exist_ok=True)
    mesh = joined(parts)
    if up is not None:
        mesh = with_up(parts, up)
    elif path.suffix == ".glb":
        mesh.apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, [1, 0, 0]))
    mesh.export(path)
    return path


def save_annotated(things, stem, up=None):
    """`things` maps up to seven labels to their parts. The files are laid out as HM3D's."""
    colours = [[255 * (number >> bit & 1) for bit in range(3)] for number in range(1, 8)]
    labelled, rows = [], ["HM3D Semantic Annotations"]
    for number, (label, parts) in enumerate(things.items(), start=1):
        part = joined(parts).copy()
        part.visual.vertex_colors = [*colours[number - 1], 255]
        labelled.append(part)
        rows.append(f'{number},{bytes(colours[number - 1]).hex().upper()},"{label}",1')
    save(labelled, stem.with_suffix(".basis.glb"), up)
    save(labelled, stem.with_suffix(".semantic.glb"), up)
    stem.with_suffix(".semantic.txt").write_text("\n".join(rows) + "\n")
