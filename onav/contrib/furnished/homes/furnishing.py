"""What each kind of room holds, and how its pieces stand to each other."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onav.contrib.furnished.homes.arrangement import LOWEST_OBSTACLE, Arrangement
from onav.contrib.furnished.homes.categories import GOALS, SCENERY
from onav.contrib.furnished.homes.models import Model, Piece, Stock
from onav.contrib.furnished.homes.shell import picture, rug

# These are ranges of sizes, in metres.
_STANDING = (LOWEST_OBSTACLE + 0.04, 2.4)
_SMALL = (0, 0.55)
_ON_A_TABLE = (0, 0.75)
_TABLE_HEIGHT = (0.66, 0.9)
_LOW = (LOWEST_OBSTACLE, 0.66)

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
"""A room has each of these with its chance, after the pieces that make it what it is."""
_LARGE_ROOM = 18  # A room of more square metres gets two draws of each.
_LEFT_LYING = ("box", "clutter", "stool")
_SURFACES = ("table", "chest_of_drawers", "counter", "shelves", "washing_machine")


def furnish(room: Arrangement, kind: str, stock: Stock) -> list[Piece]:
    """Furnish a room. Return any rug, and then all that has been placed in it."""
    furnisher = _Furnisher(room, stock)
    if kind in _MAIN_PIECES:
        _MAIN_PIECES[kind](furnisher)
    furnisher.add_extras(kind)
    furnisher.decorate(kind)
    if furnisher.maybe(0.5):
        tries = [rug(room, room.somewhere(is_square=True)) for _ in range(4)]
        for each in tries:
            if each is not None:
                return [each, *room.pieces]
    return room.pieces


class _Furnisher:
    """Draws models from a stock, and arranges them in one room."""

    def __init__(self, room: Arrangement, stock: Stock) -> None:
        self.room = room
        self.random = room.random
        self.draw = partial(stock.draw, room.random)
        self._users_own = [name for name in stock.categories if name not in (*GOALS, *SCENERY)]

    def maybe(self, chance: float) -> bool:
        return bool(self.random.random() < chance)

    def insist(self, category: str, in_corner: float = 0.35) -> Piece | None:
        """Place a piece by a wall, and try other models if one is too large."""
        for _ in range(4):
            piece = self.room.by_wall(self.standing(category), in_corner=in_corner)
            if piece:
                return piece
        return None

    def standing(self, category: str) -> Model | None:
        """Draw a model that can stand on the floor. Plants and lamps are stretched to do so."""
        if category == "plant":
            plant = self.draw(category)
            if plant:
                width, height, _ = plant.size
                return plant.scaled(min(self.random.uniform(0.6, 1.7) / height, 0.9 / width))
        if category == "lamp":
            lamp = self.draw(category, height=(0.4, 2))
            if lamp:
                taller = self.random.uniform(1.3, 1.8) / lamp.size[1]
                wider = min(taller, 0.45 / lamp.size[0])
                return lamp.scaled(np.array([wider, taller, wider]))
        return self.draw(category, height=_STANDING)

    def television(self, seat: Piece | None, chance: float) -> None:
        """Put a screen opposite `seat`, on a stand or else on the wall."""
        screen = self.draw("tv_monitor", width=(0.7, 2)) or self.draw("tv_monitor")
        if screen is None or not self.maybe(chance):
            return
        if screen.size[2] > 0.25 or self.maybe(0.7):
            category = "chest_of_drawers" if self.maybe(0.6) else "table"
            width = (0.6 * screen.size[0], 2.2)
            stand = self.draw(category, width, height=(LOWEST_OBSTACLE, 0.95), depth=(0.25, 0.8))
            if self.room.on_top(screen, self.room.opposite(stand, seat)):
                return
        self.room.opposite(screen, seat, self.random.uniform(0.8, 1.35))

    def desk(self) -> None:
        table = self.draw("table", width=(0.8, 1.9), height=(0.66, 1.2), depth=(0.4, 0.95))
        desk = self.room.by_wall(table)
        self.room.round_table(self.draw("chair", width=(0, 0.7)), desk, chance=0.85, sides=1)
        if self.maybe(0.3):
            self.room.on_top(self.draw("tv_monitor", width=(0, 0.8)), desk)

    def dining(self) -> None:
        for widest in (2.4, 1.5, 1.1):
            table = self.draw("table", width=(0.6, widest), height=_TABLE_HEIGHT, depth=(0.6, 1.5))
            placed = None
            if self.maybe(0.7):
                placed = self.room.anywhere(table, is_square=True)
            placed = placed or self.room.by_wall(table)
            if placed:
                self.room.round_table(self.draw("chair", width=(0, 0.62)), placed, chance=0.8)
                return

    def living_room(self) -> None:
        sofa = None
        if self.maybe(0.2):
            sofa = self.room.anywhere(self.standing("sofa"), is_square=True)
        sofa = sofa or self.insist("sofa")
        self.television(sofa, chance=0.9)
        if self.maybe(0.7):
            self.room.before(self.draw("table", width=(0, 1.4), height=_LOW), sofa, gap=0.35)
        if self.maybe(0.35):
            self.room.anywhere(self.draw("chair", width=(0.6, 1.3)))
        if self.maybe(0.15):
            self.room.by_wall(self.standing("sofa"))
        if self.maybe(0.25):
            self.dining()

    def bedroom(self) -> None:
        bed = self.insist("bed")
        stand = self.draw("chest_of_drawers", width=(0, 0.75), height=(0.38, 0.9))
        for _ in range(self.random.integers(3)):
            self.room.beside(stand, bed, gap=0.05)
        self.television(bed, chance=0.15)
        if self.maybe(0.2):
            self.desk()

    def kitchen(self) -> None:
        """Stand the units in a row, which goes on at another wall when it meets something."""
        counter = self.standing("counter")
        upper = self.draw("wall_cabinet", width=(0, 1.3), height=(0, 1))
        sink = self.draw("sink", width=(0.45, 1.4), height=(0.8, 1.3), depth=(0.5, 0.8))
        units = [sink, self.standing("stove")]
        units += [counter] * int(self.random.integers(2, 6))
        self.random.shuffle(units)
        last = None
        for unit in (self.standing("refrigerator"), *units):
            last = self.room.beside(unit, last, gap=0.005) or self.room.by_wall(unit, in_corner=0.8)
            if last and self.maybe(0.7):
                self.room.place(upper, last.frame, elevation=1.45)
        if self.maybe(0.6):
            self.dining()

    def lavatory(self, chance_of_toilet: float = 1.0) -> None:
        if self.maybe(chance_of_toilet):
            self.insist("toilet", in_corner=0.5)
        for widest in (1.6, 0.7):
            basin = self.draw("sink", width=(0, widest))
            elevation = 0.0
            if basin and basin.size[1] < 0.7:  # It hangs on the wall.
                elevation = 0.85 - basin.size[1]
            if self.room.by_wall(basin, elevation):
                return

    def bathroom(self) -> None:
        category = "bathtub" if self.maybe(0.7) else "shower"
        self.room.by_wall(self.standing(category), in_corner=0.9)
        self.lavatory(chance_of_toilet=0.85)
        self.room.by_wall(self.draw("towel"), elevation=self.random.uniform(0.8, 1.2))

    def add_extras(self, kind: str) -> None:
        chances = dict(_EXTRAS[kind])
        if kind in ("living room", "bedroom", "office", "corridor"):
            chances |= dict.fromkeys(self._users_own, 0.4)
        draws = list(chances.items())
        if self.room.floor.area > _LARGE_ROOM:
            draws *= 2
        fullness = self.random.uniform(0.8, 1.8)
        for category, chance in draws:
            model = None
            if self.maybe(chance * fullness):
                model = self.standing(category)
            if category in _LEFT_LYING and self.maybe(0.6):
                self.room.anywhere(model)
            elif category in ("plant", "lamp"):
                self.room.by_wall(model, in_corner=0.7)
            else:
                self.room.by_wall(model)
        if kind != "closet" and self.maybe(0.35):
            self.room.by_wall(self.draw("radiator", height=_STANDING), elevation=0.12)

    def decorate(self, kind: str) -> None:
        """Put small things on the surfaces, pictures on the walls, and a lamp on the ceiling."""
        room = self.room
        if kind == "kitchen":
            names = ["kitchenware"] * 8 + ["plant"]
        else:
            names = ["ornament", "ornament", "lamp", "lamp", "vase", "plant", *self._users_own]
        for support in [piece for piece in room.pieces if piece.category in _SURFACES]:
            for category in self.random.choice(names, self.random.integers(3)).tolist():
                room.on_top(self.draw(category, _SMALL, _ON_A_TABLE, _SMALL), support)
        for _ in range(self.random.integers(1 + math.ceil(room.floor.length / 7))):
            room.by_wall(picture(self.random), self.random.uniform(1.15, 1.5), in_corner=0)
        if self.maybe(0.5):
            lamp = self.draw("ceiling_lamp", height=(0, room.ceiling - 1.7))
            if lamp:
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
