"""onav's own furniture, in endless shapes, for training. Libraries have too few to learn from.

Sizes are in metres, and `half` is half of a width. Any change in the order of the random draws
gives other homes.
"""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from onav.contrib.furnished.homes.models import any_colour
from onav.scenes.shapes import Builder, Colour, Solid, Span, between_rings, box, cone, hsv, legs

_SIDES = 12


def _oval(half: float, z: Span, height: float, squareness: float) -> np.ndarray:
    """Return a ring [_SIDES, 3]: an ellipse at a `squareness` of 1, and squarer below that."""
    angles = np.linspace(0, -2 * np.pi, _SIDES, endpoint=False)
    circle = np.array([np.cos(angles), np.sin(angles)])
    across, along = np.sign(circle) * np.abs(circle) ** squareness
    depths = (z[0] + z[1] + along * (z[1] - z[0])) / 2
    return np.column_stack([half * across, np.full(_SIDES, height), depths])


def _turned(rings: list[np.ndarray], colour: Colour) -> list[Solid]:
    """Join a stack of rings, as on a lathe."""
    return [Solid(between_rings(lower, upper), colour) for lower, upper in pairwise(rings)]


def _padded(x: Span, y: Span, z: Span, colour: Colour, softness: float) -> list[Solid]:
    """Return a box with rounded edges, or a plain one if it is not soft."""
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
    """Lean solids backward, about the height `foot`."""
    return [
        Solid(triangles - (triangles[..., 1:2] - foot) * (0, 0, slope), colour)
        for triangles, colour in solids
    ]


def _slats(random: Generator, half: float, y: Span, z: Span, colour: Colour) -> list[Solid]:
    """Draw a chair's back or a bed's end: two posts, with bars across them or upright."""
    post = random.uniform(0.025, 0.06)
    count = int(random.integers(1, int(4 + 8 * half)))
    solids = [box((x, x + post), y, z, colour) for x in (-half, half - post)]
    solids.append(box((-half, half), (y[1] - random.uniform(0.04, 0.18), y[1]), z, colour))
    if random.random() < 0.5:
        heights = np.linspace(*y, min(count, 3) + 2)[1:-1]
        return solids + [box((-half, half), (h - post, h), z, colour) for h in heights]
    places = np.linspace(-half, half, count + 2)[1:-1]
    return solids + [box((x - post / 2, x + post / 2), y, z, colour) for x in places]


def _matching(random: Generator, colour: Colour, chance: float) -> Colour:
    """Return `colour` with this chance, and otherwise any."""
    if random.random() < chance:
        return colour
    return any_colour(random)


def _shade_of(random: Generator, colour: Colour, darkest: float, lightest: float) -> Colour:
    return tuple(np.multiply(colour, random.uniform(darkest, lightest)))


def _zero_or(random: Generator, low: float, high: float) -> float:
    """Return 0 half of the time, and otherwise a number in this range."""
    return float(random.choice([0, random.uniform(low, high)]))


def toilet(random: Generator) -> list[Solid]:
    china = hsv(random, (0, 1), (0, 0.08), (0.8, 1))
    half = random.uniform(0.17, 0.22)
    rim = random.uniform(0.38, 0.46)
    squareness = random.uniform(0.5, 1)
    back = random.uniform(0.12, 0.24)
    foot = random.uniform(0.45, 0.95)
    front = back + random.uniform(0.42, 0.52)
    heel = random.uniform(0.02, back + 0.08)

    def ring(share: float, height: float, start: float = back) -> np.ndarray:
        return _oval(half * share, (start, front - 0.3 * (1 - share)), height, squareness)

    waist = ring(foot * random.uniform(0.8, 1), rim * random.uniform(0.3, 0.5), heel)
    bowl = [ring(0.95, 0.8 * rim, back - 0.04), ring(1, rim, back - 0.06)]
    solids = _turned([ring(foot, 0, heel), waist, *bowl], china)
    seat = _matching(random, china, 0.65)
    solids += _turned([ring(1.04, rim), ring(1.02, rim + 0.03)], seat)
    if random.random() < 0.45:  # Its lid is up.
        hole = [ring(0.65, rim + rise, back + 0.09) for rise in (0.03, 0.036)]
        solids += _turned(hole, (0.6 * china[0], 0.62 * china[1], 0.66 * china[2]))
        flat = [_oval(half, (back - front, 0), rise, squareness) for rise in (0, 0.025)]
        upright = between_rings(*flat)[..., [0, 2, 1]] * (1, -1, 1) + (0, rim + 0.03, back)
        solids.append(Solid(upright, seat))
    return solids + _cistern(random, rim, back, china)


def _cistern(random: Generator, rim: float, depth: float, china: Colour) -> list[Solid]:
    half = random.uniform(0.17, 0.26)
    top = random.uniform(0.68, 0.9)
    style = random.random()
    steel = (0.6, 0.6, 0.6)
    if style < 0.75:
        edges = [
            (random.uniform(0.8, 1) * half, rim - 0.05),
            (half, top),
            (half + 0.01, top + 0.03),
        ]
        rings = [_oval(x, (0, depth), y, random.uniform(0.2, 0.4)) for x, y in edges]
        button = box((-0.025, 0.025), (top, top + 0.045), (0.04, 0.09), steel)
        return [*_turned(rings, china), button]
    if style >= 0.88:  # It is in the wall. Otherwise it is boxed in.
        depth = 0.02
    top += 0.25
    return [
        box((-half - 0.06, half + 0.06), (0, top), (0, depth), china),
        box((-0.1, 0.1), (top - 0.25, top - 0.1), (0, depth + 0.01), steel),
    ]


def tv_monitor(random: Generator) -> list[Solid]:
    brightness = (0.03, 0.25) if random.random() < 0.65 else (0.4, 0.95)
    case = hsv(random, (0, 1), (0, 0.08), brightness)
    is_tube = random.random() < 0.15
    has_stand = random.random() < 0.7 and not is_tube
    is_small = is_tube or random.random() < 0.3
    half = random.uniform(0.22, 0.4) if is_small else random.uniform(0.4, 0.75)
    bottom = 0.0
    back = 0.0
    if is_tube:
        depth = 1.3 * half
        top = 1.6 * half
    else:
        depth = random.uniform(0.03, 0.1)
        if has_stand:
            bottom = random.uniform(0.04, 0.16)
            back = 0.08
        top = bottom + half * random.uniform(1.12, 1.35)
    rim = random.uniform(0.01, 0.06)
    solids = []
    if has_stand and random.random() < 0.7:
        solids.append(box((-0.4 * half, 0.4 * half), (0, 0.02), (0, 0.24), case))
        solids.append(box((-0.05, 0.05), (0.02, bottom + 0.1), (0.05, back), case))
    elif has_stand:
        for x in (-0.7 * half, 0.7 * half):
            solids.append(box((x - 0.02, x + 0.02), (0, bottom), (0, 0.24), case))
    is_on = random.random() < 0.12
    screen = any_colour(random) if is_on else hsv(random, (0.4, 0.75), (0, 0.5), (0.02, 0.3))
    front = back + depth
    chin = bottom + rim * random.uniform(1, 2)
    solids.append(box((-half, half), (bottom, top), (back, front), case))
    solids.append(box((rim - half, half - rim), (chin, top - rim), (front, front + 0.01), screen))
    return solids


def _upholstered(random: Generator, seats: int) -> list[Solid]:
    cloth = any_colour(random)
    soft = random.uniform(0, 1)
    pads = _shade_of(random, cloth, 0.9, 1.15) if random.random() < 0.7 else any_colour(random)
    inner = seats * random.uniform(0.25, 0.36)
    if seats == 2:
        inner += 0.1
    arm = random.uniform(0.05, 0.26)
    seat = random.uniform(0.36, 0.48)
    top = random.uniform(0.65, 1.05)
    depth = random.uniform(0.7, 1.0)
    foot = _zero_or(random, 0.04, 0.24)
    back = random.uniform(0.1, 0.25)
    slope = random.uniform(0, 0.3)
    has_arms = random.random() < 0.85
    half = inner + arm if has_arms else inner

    solids = legs(half - 0.02, (0.03, depth - 0.03), foot + 0.03, 0.05, any_colour(random))
    solids += _padded((-half, half), (foot, seat - 0.1), (0, depth), cloth, soft / 2)
    rest = _padded((-half, half), (seat - 0.12, top), (0, back), cloth, soft)
    pad_count = seats if random.random() < 0.75 else 1
    edges = pairwise(np.linspace(-inner, inner, pad_count + 1))
    spans = [(left + 0.01, right - 0.01) for left, right in edges]
    for span in spans:
        solids += _padded(span, (seat - 0.12, seat), (back, depth + 0.02), pads, soft)
    if random.random() < 0.6:  # Its back has pads too.
        pad_top = top + random.uniform(-0.05, 0.1)
        for span in spans:
            rest += _padded(span, (seat, pad_top), (back, back + 0.14), pads, soft)
    arm_bottom = foot if arm > 0.09 else seat
    arm_top = min(top, seat + random.uniform(0.1, 0.35))
    if has_arms:
        for span in ((-half, -inner), (inner, half)):
            solids += _padded(span, (arm_bottom, arm_top), (0, depth - 0.02), cloth, soft)
    for x in random.uniform(0.2 - inner, inner - 0.2, random.choice([0, 0, seats])):
        cushion = ((x - 0.19, x + 0.19), (seat, seat + 0.35), (back + 0.12, back + 0.26))
        rest += _padded(*cushion, any_colour(random), 1)
    if seats > 2 and random.random() < 0.25:  # One seat is a chaise longue.
        solids += _padded((inner - 0.7, half), (foot, seat), (depth - 0.1, depth + 0.6), pads, soft)
    return solids + _leaning(rest, slope, seat)


def sofa(random: Generator) -> list[Solid]:
    return _upholstered(random, seats=int(random.integers(2, 4)))


def chair(random: Generator) -> list[Solid]:
    if random.random() < 0.3:
        return _upholstered(random, seats=1)
    frame = any_colour(random)
    soft = random.uniform(0, 1)
    cloth = _matching(random, frame, 0.5)
    is_swivel = random.random() < 0.2
    half = random.uniform(0.19, 0.27)
    depth = random.uniform(0.4, 0.52)
    seat = random.uniform(0.42, 0.5)
    top = random.uniform(0.75, 1.25 if is_swivel else 1.1)
    pad = random.uniform(0.03, 0.1)
    solids = _padded((-half, half), (seat - pad, seat), (0, depth), cloth, soft)
    if is_swivel:
        middle = depth / 2
        solids.append(cone((0, middle), (0.05, seat - 0.02), (0.035, 0.035), frame))
        solids.append(box((-0.28, 0.28), (0, 0.08), (middle - 0.03, middle + 0.03), frame))
        solids.append(box((-0.03, 0.03), (0, 0.08), (middle - 0.28, middle + 0.28), frame))
        posts = [-0.02]
        chance_of_arms = 0.65
    else:
        solids += legs(half, (0, depth), seat - 0.02, random.uniform(0.025, 0.06), frame)
        posts = [-half, half - 0.04]
        chance_of_arms = 0.25
    if is_swivel or random.random() < 0.55:
        lowest = seat + _zero_or(random, 0.08, 0.2)
        back = _padded((-half, half), (lowest, top), (0, random.uniform(0.03, 0.1)), cloth, soft)
        back += [box((x, x + 0.04), (seat - 0.02, lowest + 0.05), (0, 0.035), frame) for x in posts]
    else:
        back = _slats(random, half, (seat - 0.02, top), (0, 0.035), frame)
    if random.random() < chance_of_arms:
        for x in (-half - 0.03, half - 0.01):
            arm = (x, x + 0.04)
            solids.append(box(arm, (seat + 0.18, seat + 0.22), (0, 0.85 * depth), frame))
            solids.append(box(arm, (seat, seat + 0.2), (0.75 * depth, 0.85 * depth), frame))
    return solids + _leaning(back, random.uniform(0, 0.25), seat)


def bed(random: Generator) -> list[Solid]:
    frame = any_colour(random)
    soft = random.uniform(0.1, 1)
    is_white = random.random() < 0.7
    sheet = hsv(random, (0, 1), (0, 0.12), (0.8, 1)) if is_white else any_colour(random)
    half = random.uniform(0.42, 0.95)
    length = random.uniform(1.9, 2.15)
    top = random.uniform(0.38, 0.65)
    foot = _zero_or(random, 0.05, top - 0.22)
    rim = half + random.choice([0.01, 0.05, 0.12])
    solids = legs(rim, (0, length), foot + 0.02, 0.06, frame)
    solids.append(box((-rim, rim), (foot, top - 0.16), (0, length + rim - half), frame))
    solids += _padded((-half, half), (top - 0.2, top), (0.06, length), sheet, soft / 2)
    headboard = (0.85, (0, 0.06), top + random.uniform(0.2, 0.75))
    footboard = (0.35, (length, length + 0.05), top + random.uniform(0, 0.35))
    for chance, z, height in (headboard, footboard):
        if random.random() >= chance:
            continue
        if random.random() < 0.7:
            solids.append(box((-rim, rim), (foot, height), z, frame))
        else:
            solids += _slats(random, rim, (0, height), z, frame)
    if random.random() < 0.8:  # It has a cover.
        hem = max(0.05, top - random.uniform(0.1, 0.45))
        y = (hem, top + random.uniform(0.02, 0.1))
        z = (random.uniform(0.15, 1.0), length + 0.03)
        solids += _padded((-half - 0.04, half + 0.04), y, z, any_colour(random), soft / 2)
    pillow = _matching(random, sheet, 0.7)
    pillow_count = 2 if half > 0.6 else 1
    for left, right in pairwise(np.linspace(-half, half, pillow_count + 1)):
        y = (top, top + random.uniform(0.12, 0.25))
        if soft > 0.2:
            solids += _padded((left + 0.07, right - 0.07), y, (0.1, 0.5), pillow, 1)
    return solids


def plant(random: Generator) -> list[Solid]:
    """Draw a plant whose leaves are thin diamonds, round a stem or fanning out from the pot."""
    green = hsv(random, (0.17, 0.42), (0.35, 1), (0.2, 0.7))
    top = random.uniform(0.35, 0.75)
    pot = random.uniform(0.1, 0.25)
    radius = random.uniform(0.06, 0.12)
    spread = random.uniform(0.12, 0.26)
    stem = _zero_or(random, 0.2, 1) * (top - pot)
    solids = [
        cone((0, 0), (0, pot), (radius * random.uniform(0.6, 1), radius), any_colour(random)),
        cone((0, 0), (pot, pot + stem + 0.01), (0.015, 0.01), (0.35, 0.27, 0.15)),
    ]
    blossom = any_colour(random)
    breadth = random.uniform(0.015, 0.06)
    chance_of_blossom = random.choice([0, 0, 0.3])
    for _ in range(random.integers(8, 45)):
        root = np.array([0, pot + stem * random.uniform(0.4, 1), 0])
        angle = random.uniform(0, 2 * np.pi)
        out = spread * random.uniform(0.3, 1)
        height = random.uniform(root[1] - 0.03, top + 0.05)
        tip = np.array([out * np.cos(angle), height, out * np.sin(angle)])
        middle = root + random.uniform(0.45, 0.8) * (tip - root) + (0, 0.04, 0)
        aside = breadth * np.array([-np.sin(angle), 0, np.cos(angle)])
        left = middle + aside
        right = middle - aside
        leaf = np.array([[root, left, right], [tip, right, left]])
        colour = blossom
        if random.random() >= chance_of_blossom:
            colour = _shade_of(random, green, 0.7, 1.3)
        solids.append(Solid(np.concatenate([leaf, leaf[:, ::-1]]), colour))
    return solids


def table(random: Generator) -> list[Solid]:
    """Draw a table. With these, not every plain shape is one of HM3D's goals."""
    wood = any_colour(random)
    half = random.uniform(0.3, 1)
    depth = random.uniform(0.45, 1)
    top = random.uniform(0.7, 0.8) if random.random() < 0.6 else random.uniform(0.38, 0.55)
    frame = _matching(random, wood, 0.6)
    if random.random() < 0.2:  # It is round, on one foot.
        return [
            *_turned([_oval(depth / 2, (0, depth), y, 1) for y in (top - 0.04, top)], wood),
            cone((0, depth / 2), (0, 0.05), (0.25, 0.05), frame),
            cone((0, depth / 2), (0.05, top - 0.04), (0.05, 0.05), frame),
        ]
    inset = random.uniform(0, 0.08)
    board = top - random.uniform(0.025, 0.12)
    solids = [box((-half, half), (board, top), (0, depth), wood)]
    if random.random() < 0.25:  # It is a desk, with closed sides.
        sides = ((-half, 0.04 - half), (half - random.choice([0.04, 0.6 * half]), half))
        return solids + [box(x, (0, board), (0, depth), frame) for x in sides]
    thickness = random.uniform(0.03, 0.09)
    return solids + legs(half - inset, (inset, depth - inset), board, thickness, frame)


def chest_of_drawers(random: Generator) -> list[Solid]:
    wood = any_colour(random)
    half = random.uniform(0.2, 0.9)
    top = random.uniform(0.42, 1.1)
    depth = random.uniform(0.35, 0.55)
    foot = _zero_or(random, 0.05, 0.18)
    front = _shade_of(random, wood, 0.8, 1.2)
    solids = [box((-half, half), (foot, top), (0, depth), wood)]
    solids += legs(half, (0, depth), foot + 0.01, 0.05, wood)
    for left, right in pairwise(np.linspace(-half, half, 2 + int(half / 0.45))):
        for low, high in pairwise(np.linspace(foot, top, 2 + int(top / 0.35))):
            face = ((left + 0.02, right - 0.02), (low + 0.02, high - 0.02), (depth, depth + 0.015))
            solids.append(box(*face, front))
    return solids


VARIANTS: dict[str, Builder] = {
    each.__name__: each
    for each in (toilet, tv_monitor, sofa, chair, bed, plant, table, chest_of_drawers)
}
