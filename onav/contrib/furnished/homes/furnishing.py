"""What each kind of room holds, and how its pieces stand to each other."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onav.contrib.furnished.homes.arrangement import LOWEST_OBSTACLE, Arrangement
from onav.contrib.furnished.homes.categories import GOALS, SCENERY
from onav.contrib.furnished.homes.models import Model, Piece, Stock
from onav.contrib.furnished.homes.shell import picture, rug

_STANDING, _SMALL, _ON_A_TABLE = (LOWEST_OBSTACLE + 0.04, 2.4), (0, 0.55), (0, 0.75)
_TABLE_HEIGHT, _LOW = (0.66, 0.9), (LOWEST_OBSTACLE, 0.66)
_EXTRAS = {
    "living room": {"shelves": 0.6, "chest_of_drawers": 0.4, "piano": 0.2, "stool": 0.25,
                    "plant": 0.45, "lamp": 0.5, "vase": 0.3, "clutter": 0.5},
    "bedroom": {"wardrobe": 0.85, "chest_of_drawers": 0.4, "shelves": 0.25, "chair": 0.15,
                "gym_equipment": 0.15, "plant": 0.1, "box": 0.25, "lamp": 0.2, "clutter": 0.5},
    "kitchen": {"trash_can": 0.6, "stool": 0.3, "washing_machine": 0.25, "plant": 0.1},
    "dining room": {"chest_of_drawers": 0.6, "shelves": 0.3, "plant": 0.4, "piano": 0.15,
                    "vase": 0.3, "lamp": 0.3},
    "office": {"shelves": 0.85, "chest_of_drawers": 0.5, "trash_can": 0.5, "sofa": 0.1,
               "plant": 0.3, "gym_equipment": 0.25, "box": 0.4, "clutter": 0.5},
    "bathroom": {"washing_machine": 0.3, "trash_can": 0.4, "stool": 0.1},
    "lavatory": {"trash_can": 0.2},
    "utility room": {"washing_machine": 1, "shelves": 0.6, "box": 0.7, "trash_can": 0.4,
                     "refrigerator": 0.2, "gym_equipment": 0.3, "clutter": 0.8},
    "closet": {"shelves": 0.6, "box": 0.8, "wardrobe": 0.3, "clutter": 0.7},
    "corridor": {"chest_of_drawers": 0.4, "shelves": 0.2, "plant": 0.25, "vase": 0.2, "box": 0.25,
                 "clutter": 0.5},
}  # fmt: skip
"""The chance of each, after the pieces that make the room what it is."""
_LARGE_ROOM = 18  # In square metres. It gets two draws of each.
_LEFT_LYING = ("box", "clutter", "stool")
_SURFACES = ("table", "chest_of_drawers", "counter", "shelves", "washing_machine")


def furnish(room: Arrangement, kind: str, stock: Stock) -> list[Piece]:
    """Returns the pieces that take no room. The others are in `room`."""
    furnisher = _Furnisher(room, stock)
    if main := _MAIN_PIECES.get(kind):
        main(furnisher)
    furnisher.add_extras(kind)
    furnisher.decorate(kind)
    rugs = (rug(room, room.somewhere(is_square=True)) for _ in range(4 * furnisher.maybe(0.5)))
    return list(filter(None, rugs))[:1]


class _Furnisher:
    def __init__(self, room: Arrangement, stock: Stock) -> None:
        self.room, self.random, self._stock = room, room.random, stock
        self.draw = partial(stock.draw, room.random)

    def maybe(self, chance: float) -> bool:
        return bool(self.random.random() < chance)

    def insist(self, category: str, in_corner: float = 0.35) -> Piece | None:
        """By a wall, trying other models where one is too large."""
        tries = (self.room.by_wall(self.standing(category), 0, in_corner) for _ in range(4))
        return next(filter(None, tries), None)

    def standing(self, category: str) -> Model | None:
        if category == "plant" and (plant := self.draw(category)):
            width, height, _ = plant.size  # The same kinds grow to any size.
            return plant.scaled(min(self.random.uniform(0.6, 1.7) / height, 0.9 / width))
        if category == "lamp" and (lamp := self.draw(category, height=(0.4, 2))):
            taller = self.random.uniform(1.3, 1.8) / lamp.size[1]
            wider = min(taller, 0.45 / lamp.size[0])
            return lamp.scaled(np.array([wider, taller, wider]))
        return self.draw(category, height=_STANDING)

    def television(self, seat: Piece | None, chance: float) -> None:
        screen = self.draw("tv_monitor", width=(0.7, 2)) or self.draw("tv_monitor")
        if screen is None or not self.maybe(chance):
            return
        if screen.size[2] > 0.25 or self.maybe(0.7):
            category = "chest_of_drawers" if self.maybe(0.6) else "table"
            wide, low = (0.6 * screen.size[0], 2.2), (LOWEST_OBSTACLE, 0.95)
            stand = self.room.opposite(self.draw(category, wide, low, (0.25, 0.8)), seat)
            if self.room.on_top(screen, stand):
                return
        self.room.opposite(screen, seat, self.random.uniform(0.8, 1.35))

    def desk(self) -> None:
        desk = self.room.by_wall(self.draw("table", (0.8, 1.9), (0.66, 1.2), (0.4, 0.95)))
        self.room.round_table(self.draw("chair", (0, 0.7)), desk, 0.85, sides=1)
        self.room.on_top(self.draw("tv_monitor", (0, 0.8)) if self.maybe(0.3) else None, desk)

    def dining(self) -> None:
        for widest in (2.4, 1.5, 1.1):
            table = self.draw("table", (0.6, widest), _TABLE_HEIGHT, (0.6, 1.5))
            placed = self.room.anywhere(table, is_square=True) if self.maybe(0.7) else None
            if placed := placed or self.room.by_wall(table):
                self.room.round_table(self.draw("chair", (0, 0.62)), placed, 0.8)
                return

    def living_room(self) -> None:
        room = self.room
        sofa = room.anywhere(self.standing("sofa"), is_square=True) if self.maybe(0.2) else None
        sofa = sofa or self.insist("sofa")
        self.television(sofa, 0.9)
        room.before(self.draw("table", (0, 1.4), _LOW) if self.maybe(0.7) else None, sofa, 0.35)
        room.anywhere(self.draw("chair", (0.6, 1.3)) if self.maybe(0.35) else None)
        room.by_wall(self.standing("sofa") if self.maybe(0.15) else None)
        if self.maybe(0.25):
            self.dining()

    def bedroom(self) -> None:
        bed, stand = self.insist("bed"), self.draw("chest_of_drawers", (0, 0.75), (0.38, 0.9))
        for _ in range(self.random.integers(3)):
            self.room.beside(stand, bed, 0.05)
        self.television(bed, 0.15)
        if self.maybe(0.2):
            self.desk()

    def kitchen(self) -> None:
        """Its units stand in a row, which goes on at another wall when it meets something."""
        room, last = self.room, None
        counter, upper = self.standing("counter"), self.draw("wall_cabinet", (0, 1.3), (0, 1))
        units = [self.draw("sink", (0.45, 1.4), (0.8, 1.3), (0.5, 0.8)), self.standing("stove")]
        units += [counter] * int(self.random.integers(2, 6))
        ordered = (units[i] for i in self.random.permutation(len(units)))
        for unit in (self.standing("refrigerator"), *ordered):
            last = room.beside(unit, last, 0.005) or room.by_wall(unit, in_corner=0.8)
            if last and self.maybe(0.7):
                room.place(upper, last.frame, 1.45)
        if self.maybe(0.6):
            self.dining()

    def lavatory(self, chance_of_toilet: float = 1.0) -> None:
        if self.maybe(chance_of_toilet):
            self.insist("toilet", in_corner=0.5)
        for basin in filter(None, (self.draw("sink", (0, widest)) for widest in (1.6, 0.7))):
            hangs = basin.size[1] < 0.7
            if self.room.by_wall(basin, 0.85 - basin.size[1] if hangs else 0):
                return

    def bathroom(self) -> None:
        self.room.by_wall(self.standing("bathtub" if self.maybe(0.7) else "shower"), in_corner=0.9)
        self.lavatory(0.85)
        self.room.by_wall(self.draw("towel"), self.random.uniform(0.8, 1.2))

    def add_extras(self, kind: str) -> None:
        chances = dict(_EXTRAS[kind])
        if kind in ("living room", "bedroom", "office", "corridor"):
            chances |= dict.fromkeys(self._users_own(), 0.4)
        fullness = self.random.uniform(0.8, 1.8)
        for category, chance in list(chances.items()) * (1 + (self.room.floor.area > _LARGE_ROOM)):
            model = self.standing(category) if self.maybe(chance * fullness) else None
            if category in _LEFT_LYING and self.maybe(0.6):
                self.room.anywhere(model)
            else:
                self.room.by_wall(model, in_corner=0.7 if category in ("plant", "lamp") else 0.35)
        if kind != "closet" and self.maybe(0.35):
            self.room.by_wall(self.draw("radiator", height=_STANDING), 0.12)

    def _users_own(self) -> list[str]:
        return [name for name in self._stock.categories if name not in (*GOALS, *SCENERY)]

    def decorate(self, kind: str) -> None:
        room = self.room
        names = ["ornament", "ornament", "lamp", "lamp", "vase", "plant", *self._users_own()]
        names = [*["kitchenware"] * 8, "plant"] if kind == "kitchen" else names
        for support in [piece for piece in room.pieces if piece.category in _SURFACES]:
            for category in self.random.choice(names, self.random.integers(3)).tolist():
                room.on_top(self.draw(category, _SMALL, _ON_A_TABLE, _SMALL), support)
        for _ in range(self.random.integers(1 + math.ceil(room.floor.length / 7))):
            room.by_wall(picture(self.random), self.random.uniform(1.15, 1.5), in_corner=0)
        if self.maybe(0.5) and (lamp := self.draw("ceiling_lamp", height=(0, room.ceiling - 1.7))):
            room.anywhere(lamp, elevation=room.ceiling - lamp.size[1])


_MAIN_PIECES: dict[str, Callable[[_Furnisher], None]] = {
    "living room": _Furnisher.living_room,
    "bedroom": _Furnisher.bedroom,
    "kitchen": _Furnisher.kitchen,
    "dining room": _Furnisher.dining,
    "office": _Furnisher.desk,
    "bathroom": _Furnisher.bathroom,
    "lavatory": _Furnisher.lavatory,
}
