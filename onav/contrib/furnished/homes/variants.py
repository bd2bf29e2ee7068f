"""onav's own furniture, in endless shapes, for training. Libraries have too few to learn from."""

from itertools import pairwise

import numpy as np

from onav.contrib.furnished.homes.models import Builder, any_colour
from onav.scenes.shapes import Colour, Solid, Span, between_rings, box, cone, hsv

_SIDES = 12


def _oval(half: float, z: tuple[float, float], height: float, squareness: float) -> np.ndarray:
    """[_SIDES, 3]: an ellipse at a `squareness` of 1, and nearer a rectangle below that."""
    angles = np.linspace(0, -2 * np.pi, _SIDES, endpoint=False)
    across, along = (np.sign(v) * np.abs(v) ** squareness for v in (np.cos(angles), np.sin(angles)))
    depths = (z[0] + z[1] + along * (z[1] - z[0])) / 2
    return np.column_stack([half * across, np.full(_SIDES, height), depths])


def _turned(rings: list[np.ndarray], colour: Colour) -> list[Solid]:
    return [Solid(between_rings(lower, upper), colour) for lower, upper in pairwise(rings)]


def toilet(random: np.random.Generator) -> list[Solid]:
    uniform, china = random.uniform, hsv(random, (0, 1), (0, 0.08), (0.8, 1))
    half, rim, squareness = uniform(0.17, 0.22), uniform(0.38, 0.46), uniform(0.5, 1)
    back, foot = uniform(0.12, 0.24), uniform(0.45, 0.95)
    front = back + uniform(0.42, 0.52)

    def ring(share: float, height: float, start: float = back) -> np.ndarray:
        return _oval(half * share, (start, front - 0.3 * (1 - share)), height, squareness)

    heel = uniform(0.02, back + 0.08)
    rings = [ring(foot, 0, heel), ring(foot * uniform(0.8, 1), rim * uniform(0.3, 0.5), heel)]
    solids = _turned([*rings, ring(0.95, 0.8 * rim, back - 0.04), ring(1, rim, back - 0.06)], china)
    seat = china if random.random() < 0.65 else any_colour(random)
    solids += _turned([ring(1.04, rim), ring(1.02, rim + 0.03)], seat)
    if random.random() < 0.45:  # Its lid is up.
        hole = [ring(0.65, rim + rise, back + 0.09) for rise in (0.03, 0.036)]
        solids += _turned(hole, (0.6 * china[0], 0.62 * china[1], 0.66 * china[2]))
        flat = [_oval(half, (back - front, 0), rise, squareness) for rise in (0, 0.025)]
        upright = between_rings(*flat)[..., [0, 2, 1]] * (1, -1, 1) + (0, rim + 0.03, back)
        solids.append(Solid(upright, seat))
    wide, top, style = uniform(0.17, 0.26), uniform(0.68, 0.9), random.random()
    if style < 0.75:
        edges = ((uniform(0.8, 1) * wide, rim - 0.05), (wide, top), (wide + 0.01, top + 0.03))
        solids += _turned([_oval(w, (0, back), y, uniform(0.2, 0.4)) for w, y in edges], china)
        solids.append(box((-0.025, 0.025), (top, top + 0.045), (0.04, 0.09), (0.6, 0.6, 0.6)))
    else:  # Its cistern is boxed in, or in the wall.
        depth, top = back if style < 0.88 else 0.02, top + 0.25
        solids.append(box((-wide - 0.06, wide + 0.06), (0, top), (0, depth), china))
        solids.append(box((-0.1, 0.1), (top - 0.25, top - 0.1), (0, depth + 0.01), (0.6,) * 3))
    return solids


def tv_monitor(random: np.random.Generator) -> list[Solid]:
    uniform = random.uniform
    case = hsv(random, (0, 1), (0, 0.08), (0.03, 0.25) if random.random() < 0.65 else (0.4, 0.95))
    is_tube, has_stand = random.random() < 0.15, random.random() < 0.7
    half = uniform(0.22, 0.4) if is_tube or random.random() < 0.3 else uniform(0.4, 0.75)
    depth = 1.3 * half if is_tube else uniform(0.03, 0.1)
    bottom = uniform(0.04, 0.16) if has_stand and not is_tube else 0
    top, rim = bottom + half * (1.6 if is_tube else uniform(1.12, 1.35)), uniform(0.01, 0.06)
    back, solids = (0.08 if bottom else 0), []
    if bottom and random.random() < 0.7:
        solids.append(box((-0.4 * half, 0.4 * half), (0, 0.02), (0, 0.24), case))
        solids.append(box((-0.05, 0.05), (0.02, bottom + 0.1), (0.05, back), case))
    elif bottom:
        solids += [
            box((x - 0.02, x + 0.02), (0, bottom), (0, 0.24), case)
            for x in (-0.7 * half, 0.7 * half)
        ]
    is_on, face = random.random() < 0.12, (back + depth, back + depth + 0.01)
    screen = any_colour(random) if is_on else hsv(random, (0.4, 0.75), (0, 0.5), (0.02, 0.3))
    return [
        *solids,
        box((-half, half), (bottom, top), (back, back + depth), case),
        box((rim - half, half - rim), (bottom + rim * uniform(1, 2), top - rim), face, screen),
    ]


def _padded(x: Span, y: Span, z: Span, colour: Colour, softness: float) -> list[Solid]:
    """A box with rounded edges, or a plain one if it is not soft."""
    if softness < 0.15:
        return [box(x, y, z, colour)]
    edge = 0.4 * softness * min(x[1] - x[0], y[1] - y[0], z[1] - z[0])
    levels = ((y[0], edge), (y[0] + edge, 0), (y[1] - edge, 0), (y[1], edge))
    rings = [
        _oval((x[1] - x[0]) / 2 - inset, (z[0] + inset, z[1] - inset), height, 0.3 * softness)
        for height, inset in levels
    ]
    return _turned([np.add(ring, (sum(x) / 2, 0, 0)) for ring in rings], colour)


def _leaning(solids: list[Solid], slope: float, foot: float) -> list[Solid]:
    """Backward, above the height `foot`."""
    return [
        solid._replace(
            triangles=solid.triangles - (solid.triangles[..., 1:2] - foot) * (0, 0, slope)
        )
        for solid in solids
    ]


def _legs(half: float, z: Span, height: float, thickness: float, colour: Colour) -> list[Solid]:
    return [
        box((x, x + thickness), (0, height), (depth, depth + thickness), colour)
        for x in (-half, half - thickness)
        for depth in (z[0], z[1] - thickness)
    ]


def _slats(
    random: np.random.Generator, half: float, y: Span, z: Span, colour: Colour
) -> list[Solid]:
    """A chair's back or a bed's end: two posts, with bars across them or upright."""
    post, count = random.uniform(0.025, 0.06), int(random.integers(1, int(4 + 8 * half)))
    solids = [box((x, x + post), y, z, colour) for x in (-half, half - post)]
    solids.append(box((-half, half), (y[1] - random.uniform(0.04, 0.18), y[1]), z, colour))
    if random.random() < 0.5:
        heights = np.linspace(*y, min(count, 3) + 2)[1:-1]
        return solids + [box((-half, half), (h - post, h), z, colour) for h in heights]
    places = np.linspace(-half, half, count + 2)[1:-1]
    return solids + [box((x - post / 2, x + post / 2), y, z, colour) for x in places]


def _upholstered(random: np.random.Generator, seats: int) -> list[Solid]:
    uniform, cloth, soft = random.uniform, any_colour(random), random.uniform(0, 1)
    pads = (
        tuple(np.multiply(cloth, uniform(0.9, 1.15)))
        if random.random() < 0.7
        else any_colour(random)
    )
    inner, arm = seats * uniform(0.25, 0.36) + 0.1 * (seats == 2), uniform(0.05, 0.26)
    seat, top, depth = uniform(0.36, 0.48), uniform(0.65, 1.05), uniform(0.7, 1.0)
    foot, back, slope = random.choice([0, uniform(0.04, 0.24)]), uniform(0.1, 0.25), uniform(0, 0.3)
    half = inner + arm * (has_arms := random.random() < 0.85)
    solids = _legs(half - 0.02, (0.03, depth - 0.03), foot + 0.03, 0.05, any_colour(random))
    solids += _padded((-half, half), (foot, seat - 0.1), (0, depth), cloth, soft / 2)
    rest = _padded((-half, half), (seat - 0.12, top), (0, back), cloth, soft)
    edges = np.linspace(-inner, inner, (seats if random.random() < 0.75 else 1) + 1)
    pillow_top = top + uniform(-0.05, 0.1) if random.random() < 0.6 else 0
    for left, right in pairwise(edges):
        span = (left + 0.01, right - 0.01)
        solids += _padded(span, (seat - 0.12, seat), (back, depth + 0.02), pads, soft)
        rest += (
            _padded(span, (seat, pillow_top), (back, back + 0.14), pads, soft) if pillow_top else []
        )
    arms = (foot if arm > 0.09 else seat, min(top, seat + uniform(0.1, 0.35)))
    for span in ((-half, -inner), (inner, half)) * has_arms:
        solids += _padded(span, arms, (0, depth - 0.02), cloth, soft)
    for x in uniform(0.2 - inner, inner - 0.2, random.choice([0, 0, seats])):
        place = ((x - 0.19, x + 0.19), (seat, seat + 0.35), (back + 0.12, back + 0.26))
        rest += _padded(*place, any_colour(random), 1)
    if seats > 2 and random.random() < 0.25:  # One seat is a chaise longue.
        solids += _padded((inner - 0.7, half), (foot, seat), (depth - 0.1, depth + 0.6), pads, soft)
    return solids + _leaning(rest, slope, seat)


def sofa(random: np.random.Generator) -> list[Solid]:
    return _upholstered(random, int(random.integers(2, 4)))


def chair(random: np.random.Generator) -> list[Solid]:
    if random.random() < 0.3:
        return _upholstered(random, 1)
    uniform, frame, soft = random.uniform, any_colour(random), random.uniform(0, 1)
    cloth, is_swivel = frame if random.random() < 0.5 else any_colour(random), random.random() < 0.2
    half, depth, seat = uniform(0.19, 0.27), uniform(0.4, 0.52), uniform(0.42, 0.5)
    top = uniform(0.75, 1.1 + 0.15 * is_swivel)
    solids = _padded((-half, half), (seat - uniform(0.03, 0.1), seat), (0, depth), cloth, soft)
    if is_swivel:
        solids += [cone((0, depth / 2), (0.05, seat - 0.02), (0.035, 0.035), frame)]
        solids += [box((-0.28, 0.28), (0, 0.08), (depth / 2 - 0.03, depth / 2 + 0.03), frame)]
        solids += [box((-0.03, 0.03), (0, 0.08), (depth / 2 - 0.28, depth / 2 + 0.28), frame)]
    else:
        solids += _legs(half, (0, depth), seat - 0.02, uniform(0.025, 0.06), frame)
    if is_swivel or random.random() < 0.55:
        lowest = seat + random.choice([0, uniform(0.08, 0.2)])
        back = _padded((-half, half), (lowest, top), (0, uniform(0.03, 0.1)), cloth, soft)
        posts = (-0.02,) if is_swivel else (-half, half - 0.04)
        back += [box((x, x + 0.04), (seat - 0.02, lowest + 0.05), (0, 0.035), frame) for x in posts]
    else:
        back = _slats(random, half, (seat - 0.02, top), (0, 0.035), frame)
    for x in (-half - 0.03, half - 0.01) * (random.random() < 0.25 + 0.4 * is_swivel):
        solids.append(box((x, x + 0.04), (seat + 0.18, seat + 0.22), (0, 0.85 * depth), frame))
        solids.append(box((x, x + 0.04), (seat, seat + 0.2), (0.75 * depth, 0.85 * depth), frame))
    return solids + _leaning(back, uniform(0, 0.25), seat)


def bed(random: np.random.Generator) -> list[Solid]:
    uniform, frame, soft = random.uniform, any_colour(random), random.uniform(0.1, 1)
    sheet = (
        hsv(random, (0, 1), (0, 0.12), (0.8, 1)) if random.random() < 0.7 else any_colour(random)
    )
    half, length, top = uniform(0.42, 0.95), uniform(1.9, 2.15), uniform(0.38, 0.65)
    foot, rim = (
        random.choice([0, uniform(0.05, top - 0.22)]),
        half + random.choice([0.01, 0.05, 0.12]),
    )
    solids = _legs(rim, (0, length), foot + 0.02, 0.06, frame)
    solids.append(box((-rim, rim), (foot, top - 0.16), (0, length + rim - half), frame))
    solids += _padded((-half, half), (top - 0.2, top), (0.06, length), sheet, soft / 2)
    ends = (
        ((0, 0.06), top + uniform(0.2, 0.75), 0.85),
        ((length, length + 0.05), top + uniform(0, 0.35), 0.35),
    )
    for z, height, _ in (end for end in ends if random.random() < end[2]):
        is_solid = random.random() < 0.7
        board = [box((-rim, rim), (foot, height), z, frame)]
        solids += board if is_solid else _slats(random, rim, (0, height), z, frame)
    if random.random() < 0.8:
        hem = (max(0.05, top - uniform(0.1, 0.45)), top + uniform(0.02, 0.1))
        cover = ((-half - 0.04, half + 0.04), hem, (uniform(0.15, 1.0), length + 0.03))
        solids += _padded(*cover, any_colour(random), soft / 2)
    pillow = sheet if random.random() < 0.7 else any_colour(random)
    for left, right in pairwise(np.linspace(-half, half, 2 + (half > 0.6))):
        place = ((left + 0.07, right - 0.07), (top, top + uniform(0.12, 0.25)), (0.1, 0.5))
        solids += _padded(*place, pillow, 1) if soft > 0.2 else []
    return solids


def plant(random: np.random.Generator) -> list[Solid]:
    """Leaves are thin diamonds, round a stem or fanning out from the pot."""
    uniform, green = random.uniform, hsv(random, (0.17, 0.42), (0.35, 1), (0.2, 0.7))
    top, pot = uniform(0.35, 0.75), uniform(0.1, 0.25)
    radius, spread, stem = (
        uniform(0.06, 0.12),
        uniform(0.12, 0.26),
        random.choice([0, uniform(0.2, 1)]),
    )
    solids = [cone((0, 0), (0, pot), (radius * uniform(0.6, 1), radius), any_colour(random))]
    solids.append(
        cone((0, 0), (pot, pot + stem * (top - pot) + 0.01), (0.015, 0.01), (0.35, 0.27, 0.15))
    )
    blossom, breadth = any_colour(random), uniform(0.015, 0.06)
    blossoming = random.choice([0, 0, 0.3])
    for _ in range(random.integers(8, 45)):
        root = np.array([0, pot + stem * (top - pot) * uniform(0.4, 1), 0])
        angle, out = uniform(0, 2 * np.pi), spread * uniform(0.3, 1)
        tip = np.array(
            [out * np.cos(angle), uniform(root[1] - 0.03, top + 0.05), out * np.sin(angle)]
        )
        aside, along = breadth * np.array([-np.sin(angle), 0, np.cos(angle)]), uniform(0.45, 0.8)
        middle = root + along * (tip - root) + (0, 0.04, 0)
        leaf = np.array(
            [[root, middle + aside, middle - aside], [tip, middle - aside, middle + aside]]
        )
        colour = (
            blossom
            if random.random() < blossoming
            else tuple(np.multiply(green, uniform(0.7, 1.3)))
        )
        solids.append(Solid(np.concatenate([leaf, leaf[:, ::-1]]), colour))
    return solids


def table(random: np.random.Generator) -> list[Solid]:
    """With these, not every plain shape is a goal."""
    uniform, wood = random.uniform, any_colour(random)
    half, depth = uniform(0.3, 1), uniform(0.45, 1)
    top = uniform(0.7, 0.8) if random.random() < 0.6 else uniform(0.38, 0.55)
    frame = wood if random.random() < 0.6 else any_colour(random)
    if random.random() < 0.2:
        solids = _turned([_oval(depth / 2, (0, depth), y, 1) for y in (top - 0.04, top)], wood)
        stand = (((0, 0.05), (0.25, 0.05)), ((0.05, top - 0.04), (0.05, 0.05)))
        return solids + [cone((0, depth / 2), y, radii, frame) for y, radii in stand]
    inset, board = uniform(0, 0.08), top - uniform(0.025, 0.12)
    solids = [box((-half, half), (board, top), (0, depth), wood)]
    if random.random() < 0.25:
        sides = ((-half, 0.04 - half), (half - random.choice([0.04, 0.6 * half]), half))
        return solids + [box(x, (0, board), (0, depth), frame) for x in sides]
    return solids + _legs(half - inset, (inset, depth - inset), board, uniform(0.03, 0.09), frame)


def chest_of_drawers(random: np.random.Generator) -> list[Solid]:
    uniform, wood = random.uniform, any_colour(random)
    half, top, depth = uniform(0.2, 0.9), uniform(0.42, 1.1), uniform(0.35, 0.55)
    foot, front = (
        random.choice([0, uniform(0.05, 0.18)]),
        tuple(np.multiply(wood, uniform(0.8, 1.2))),
    )
    solids = [box((-half, half), (foot, top), (0, depth), wood)]
    solids += _legs(half, (0, depth), foot + 0.01, 0.05, wood)
    for left, right in pairwise(np.linspace(-half, half, 2 + int(half / 0.45))):
        for low, high in pairwise(np.linspace(foot, top, 2 + int(top / 0.35))):
            face = ((left + 0.02, right - 0.02), (low + 0.02, high - 0.02), (depth, depth + 0.015))
            solids.append(box(*face, front))
    return solids


VARIANTS: dict[str, Builder] = {
    each.__name__: each
    for each in (toilet, tv_monitor, sofa, chair, bed, plant, table, chest_of_drawers)
}
