"""The furniture of box houses. Sizes and colours vary, and `half` is half of a piece's width."""

from numpy.random import Generator

from onav.scenes.shapes import Builder, Colour, Solid, box, cone, hsv, legs


def _fabric(random: Generator) -> Colour:
    return hsv(random, (0, 1), (0.35, 0.8), (0.45, 0.9))


def _wood(random: Generator) -> Colour:
    return hsv(random, (0.05, 0.11), (0.35, 0.7), (0.35, 0.75))


def _enamel(random: Generator) -> Colour:
    return hsv(random, (0, 1), (0, 0.1), (0.88, 0.98))


def chair(random: Generator) -> list[Solid]:
    half = random.uniform(0.23, 0.28)
    top = random.uniform(0.9, 1.05)
    colour = _fabric(random)
    return [
        *legs(half, (0, 2 * half), 0.4, 0.05, _wood(random)),
        box((-half, half), (0.4, 0.49), (0, 2 * half), colour),
        box((-half, half), (0.49, top), (0, 0.07), colour),
    ]


def bed(random: Generator) -> list[Solid]:
    half = random.uniform(0.55, 0.8)
    length = random.uniform(1.9, 2.1)
    frame = _wood(random)
    sheet = _enamel(random)
    return [
        box((-half, half), (0, random.uniform(0.95, 1.2)), (0, 0.08), frame),
        box((-half, half), (0, 0.34), (0.08, length), frame),
        box((-half, half), (0.34, 0.54), (0.08, 0.7), sheet),
        box((-half, half), (0.34, 0.58), (0.7, length), _fabric(random)),
        box((0.1 - half, -0.04), (0.54, 0.68), (0.14, 0.5), sheet),
        box((0.04, half - 0.1), (0.54, 0.68), (0.14, 0.5), sheet),
    ]


def plant(random: Generator) -> list[Solid]:
    radius = random.uniform(0.26, 0.36)
    top = random.uniform(1.1, 1.6)
    leaves = hsv(random, (0.22, 0.4), (0.55, 0.95), (0.35, 0.7))
    pot = hsv(random, (0, 0.1), (0.2, 0.8), (0.4, 0.85))
    centre = (0, radius)
    return [
        cone(centre, (0, 0.36), (0.14, 0.2), pot),
        cone(centre, (0.36, 0.5), (0.03, 0.03), _wood(random)),
        cone(centre, (0.48, 0.75), (0.08, radius), leaves),
        cone(centre, (0.75, top), (radius, 0.04), leaves),
    ]


def toilet(random: Generator) -> list[Solid]:
    colour = _enamel(random)
    top = random.uniform(0.8, 0.92)
    return [
        box((-0.22, 0.22), (0.36, top), (0, 0.2), colour),
        cone((0, 0.42), (0, 0.42), (0.14, 0.24), colour),
        cone((0, 0.42), (0.42, 0.46), (0.25, 0.25), hsv(random, (0, 1), (0, 0.4), (0.2, 0.7))),
    ]


def tv_monitor(random: Generator) -> list[Solid]:
    half = random.uniform(0.4, 0.6)
    bottom = random.uniform(0.58, 0.7)
    top = bottom + 1.15 * half
    case = hsv(random, (0, 1), (0, 0.1), (0.1, 0.3))
    screen = hsv(random, (0.5, 0.75), (0.2, 0.8), (0.03, 0.25))
    return [
        box((-half, half), (0, 0.45), (0, 0.4), _wood(random)),
        box((-0.08, 0.08), (0.45, bottom), (0.17, 0.23), case),
        box((-half, half), (bottom, top), (0.17, 0.23), case),
        box((0.04 - half, half - 0.04), (bottom + 0.04, top - 0.04), (0.23, 0.24), screen),
    ]


def sofa(random: Generator) -> list[Solid]:
    half = random.uniform(0.8, 1.1)
    depth = random.uniform(0.8, 0.95)
    colour = _fabric(random)
    cushion = (0.8 * colour[0] + 0.18, 0.8 * colour[1] + 0.18, 0.8 * colour[2] + 0.18)
    return [
        box((-half, half), (0, random.uniform(0.8, 0.92)), (0, 0.22), colour),
        box((-half, 0.2 - half), (0, 0.64), (0.22, depth), colour),
        box((half - 0.2, half), (0, 0.64), (0.22, depth), colour),
        box((0.2 - half, half - 0.2), (0, 0.33), (0.22, depth), colour),
        box((0.2 - half, -0.02), (0.33, 0.47), (0.22, depth), cushion),
        box((0.02, half - 0.2), (0.33, 0.47), (0.22, depth), cushion),
    ]


def table(random: Generator) -> list[Solid]:
    half = random.uniform(0.45, 0.75)
    depth = random.uniform(0.6, 0.85)
    colour = _wood(random)
    top = box((-half, half), (0.68, 0.76), (0, depth), colour)
    return [*legs(half, (0, depth), 0.68, 0.05, colour), top]


def cabinet(random: Generator) -> list[Solid]:
    half = random.uniform(0.22, 0.5)
    top = random.uniform(0.5, 0.9)
    return [
        box((-half, half), (0, top), (0, 0.42), _wood(random)),
        box((0.04 - half, half - 0.04), (top - 0.16, top - 0.04), (0.42, 0.43), _wood(random)),
    ]


def wardrobe(random: Generator) -> list[Solid]:
    half = random.uniform(0.4, 0.65)
    top = random.uniform(1.8, 2.1)
    doors = _wood(random)
    return [
        box((-half, half), (0, top), (0, 0.55), _wood(random)),
        box((0.04 - half, -0.02), (0.08, top - 0.06), (0.55, 0.56), doors),
        box((0.02, half - 0.04), (0.08, top - 0.06), (0.55, 0.56), doors),
    ]


def shelf(random: Generator) -> list[Solid]:
    half = random.uniform(0.35, 0.55)
    books = [
        box((0.05 - half, half - 0.05), (y, y + 0.26), (0.3, 0.32), _fabric(random))
        for y in (0.12, 0.52, 0.92, 1.32)
    ]
    return [box((-half, half), (0, 1.7), (0, 0.3), _wood(random)), *books]


def counter(random: Generator) -> list[Solid]:
    half = random.uniform(0.6, 1.0)
    return [
        box((-half, half), (0, 0.82), (0, 0.56), hsv(random, (0, 1), (0, 0.35), (0.5, 0.9))),
        box((-half, half), (0.82, 0.88), (0, 0.6), hsv(random, (0, 1), (0, 0.2), (0.2, 0.6))),
    ]


def refrigerator(random: Generator) -> list[Solid]:
    return [
        box((-0.33, 0.33), (0, random.uniform(1.6, 1.9)), (0, 0.62), _enamel(random)),
        box((0.22, 0.26), (0.8, 1.3), (0.62, 0.65), (0.3, 0.3, 0.32)),
    ]


def bathtub(random: Generator) -> list[Solid]:
    half = random.uniform(0.7, 0.85)
    water = hsv(random, (0.5, 0.6), (0.2, 0.5), (0.7, 0.95))
    return [
        box((-half, half), (0, 0.55), (0, 0.72), _enamel(random)),
        box((0.08 - half, half - 0.08), (0.55, 0.56), (0.08, 0.64), water),
    ]


def sink(random: Generator) -> list[Solid]:
    mirror = hsv(random, (0.5, 0.6), (0.15, 0.3), (0.8, 0.95))
    return [
        box((-0.3, 0.3), (0, 0.76), (0, 0.42), _wood(random)),
        box((-0.32, 0.32), (0.76, 0.88), (0, 0.46), _enamel(random)),
        box((-0.26, 0.26), (1.1, 1.7), (0, 0.02), mirror),
    ]


def lamp(random: Generator) -> list[Solid]:
    top = random.uniform(1.5, 1.8)
    shade = hsv(random, (0.08, 0.17), (0.2, 0.6), (0.85, 0.98))
    return [
        cone((0, 0.2), (0, top - 0.3), (0.1, 0.03), (0.3, 0.3, 0.3)),
        cone((0, 0.2), (top - 0.3, top), (0.2, 0.1), shade),
    ]


def crate(random: Generator) -> list[Solid]:
    half = random.uniform(0.18, 0.3)
    return [box((-half, half), (0, random.uniform(0.42, 0.65)), (0, 2 * half), _fabric(random))]


def picture(random: Generator) -> list[Solid]:
    half = random.uniform(0.2, 0.45)
    top = random.uniform(1.7, 1.95)
    return [
        box((-half, half), (1.3, top), (0, 0.02), _wood(random)),
        box((0.04 - half, half - 0.04), (1.34, top - 0.04), (0.02, 0.03), _fabric(random)),
    ]


FURNISHINGS: dict[str, list[tuple[Builder, float]]] = {
    "living room": [
        (sofa, 1), (tv_monitor, 0.85), (plant, 0.5), (chair, 0.2), (shelf, 0.5), (lamp, 0.6),
        (cabinet, 0.4), (picture, 0.8),
    ],
    "bedroom": [
        (bed, 1), (wardrobe, 0.8), (cabinet, 0.8), (tv_monitor, 0.15), (plant, 0.1), (lamp, 0.4),
        (crate, 0.3), (picture, 0.7),
    ],
    "bathroom": [(toilet, 1), (sink, 1), (bathtub, 0.7), (crate, 0.3)],
    "kitchen": [
        (table, 1), (chair, 1), (chair, 0.6), (counter, 1), (refrigerator, 0.9), (plant, 0.25),
        (crate, 0.3), (picture, 0.4),
    ],
    "office": [
        (table, 1), (chair, 1), (shelf, 0.9), (plant, 0.5), (tv_monitor, 0.25), (cabinet, 0.5),
        (lamp, 0.4), (picture, 0.6),
    ],
    "hall": [(cabinet, 0.7), (plant, 0.4), (shelf, 0.4), (lamp, 0.4), (crate, 0.5), (picture, 1)],
    "storeroom": [(shelf, 1), (wardrobe, 0.6), (crate, 1), (crate, 0.7), (cabinet, 0.5)],
}  # fmt: skip
"""Each kind of room has these pieces, each with its chance."""
