"""Models, as they are drawn from a split's stock, and pieces, as they stand in a home."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from onav.scenes.shapes import Builder, Colour, Solid, Span, hsv, joined
from onav.sim.builtin.raster import face_normals

_OWN_COLOURS = ("plant", "tv_monitor")
_MOSTLY_OWN_COLOURS = ("toilet", "sink", "bathtub", "stove", "washing_machine", "refrigerator")
_ANY: Span = (0, math.inf)
_VARIANTS_WORTH = 12
_MOST_VARIANTS = 2 / 3
"""onav's own shapes of a category are drawn as often as so many models, up to that share."""
_PALETTES = (
    ((0.04, 0.12), (0.25, 0.75), (0.2, 0.85)),
    ((0, 1), (0, 0.1), (0.08, 0.98)),
    ((0, 1), (0.15, 0.85), (0.25, 0.95)),
)
"""These are the ranges of hue, saturation and value of woods, of greys, and of all the rest."""


class Model(NamedTuple):
    """A shape with Y up. Furniture is centred on x = 0, stands on y = 0, and backs on z = 0.

    Attributes:
        triangles: The corners [N, 3, 3], in metres.
        colours: The triangles' colours [N, 3], from 0 to 1.
        key: The name of its row in credits.csv. onav's own shapes have none.
    """

    category: str
    triangles: np.ndarray
    colours: np.ndarray
    key: str = ""

    @classmethod
    def of_solids(cls, category: str, solids: Sequence[Solid]) -> "Model":
        return cls(category, *joined(solids))

    @property
    def size(self) -> np.ndarray:
        """Return its width, height and depth."""
        return np.asarray(np.ptp(self.triangles.reshape(-1, 3), axis=0))

    def scaled(self, factors: float | np.ndarray) -> "Model":
        return self._replace(triangles=self.triangles * factors)


class Frame(NamedTuple):
    """A place on the plan, with the way that a model's front faces there."""

    x: float = 0.0
    z: float = 0.0
    yaw: float = 0.0

    @property
    def axes(self) -> np.ndarray:
        """Return its own x and z [2, 2], on the plan."""
        sin = round(math.sin(self.yaw), 12)
        cos = round(math.cos(self.yaw), 12)
        return np.array([[cos, -sin], [sin, cos]])

    def on_plan(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points @ self.axes + (self.x, self.z))

    def from_plan(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points - (self.x, self.z)) @ self.axes.T)

    def moved(self, x: float, z: float, turn: float = 0.0) -> "Frame":
        x, z = self.on_plan(np.array([x, z])).tolist()
        return Frame(x, z, self.yaw + turn)

    def rectangle(self, x: Span, z: Span) -> shapely.Polygon:
        corners = np.array([(x[0], z[0]), (x[1], z[0]), (x[1], z[1]), (x[0], z[1])])
        return shapely.polygons(self.on_plan(corners))


class Piece(NamedTuple):
    """A model in its place in a home."""

    model: Model
    room: int
    frame: Frame = Frame()
    elevation: float = 0.0

    @property
    def category(self) -> str:
        return self.model.category

    @property
    def triangles(self) -> np.ndarray:
        placed = np.add(self.model.triangles, (0, self.elevation, 0))
        placed[..., ::2] = self.frame.on_plan(placed[..., ::2])
        return np.asarray(placed)


def any_colour(random: np.random.Generator) -> Colour:
    """Draw a colour. Woods and greys are as common as in homes, and every other one occurs."""
    return hsv(random, *_PALETTES[random.integers(len(_PALETTES))])


class Stock:
    """The models of one split. `variants` add to the categories that have a model."""

    def __init__(self, models: Sequence[Model], variants: Mapping[str, Builder]) -> None:
        self._variants = variants
        self._models: dict[str, list[tuple[Model, np.ndarray]]] = {}
        for model in models:
            self._models.setdefault(model.category, []).append((model, model.size))
        self.categories = sorted(self._models)

    def draw(
        self,
        random: np.random.Generator,
        category: str,
        width: Span = _ANY,
        height: Span = _ANY,
        depth: Span = _ANY,
    ) -> Model | None:
        """Draw a model of about these sizes, and stretch, mirror and recolour it at random."""
        lower, upper = np.transpose([width, height, depth])
        offered = self._models.get(category, [])
        build = self._variants.get(category)
        share = min(_MOST_VARIANTS, _VARIANTS_WORTH / (_VARIANTS_WORTH + len(offered)))
        if build and offered and random.random() < share:
            variant = Model.of_solids(category, build(random))
            corner = np.add(variant.triangles.min(axis=(0, 1)), (variant.size[0] / 2, 0, 0))
            if ((lower <= variant.size) & (variant.size <= upper)).all():
                offered = [(variant._replace(triangles=variant.triangles - corner), variant.size)]
        fitting = [each for each, size in offered if ((lower <= size) & (size <= upper)).all()]
        if not fitting:
            return None
        model = fitting[random.integers(len(fitting))]
        triangles = model.triangles * random.uniform(0.92, 1.1, 3)
        if random.random() < 0.5:
            triangles = triangles[:, ::-1] * (-1, 1, 1)
        return model._replace(triangles=triangles, colours=_recoloured(random, model))


def _recoloured(random: np.random.Generator, model: Model) -> np.ndarray:
    """Tint a model, and maybe replace its main colour. Its shades and other colours stay."""
    colours = model.colours * random.uniform(0.85, 1.15) * random.uniform(0.95, 1.05, 3)
    chance = 0.2 if model.category in _MOSTLY_OWN_COLOURS else 0.65
    if model.category not in _OWN_COLOURS and random.random() < chance:
        areas = np.linalg.norm(face_normals(model.triangles), axis=1)
        main = colours[random.choice(len(areas), p=areas / areas.sum())]
        likeness = np.exp(-np.square(colours - main).sum(axis=1, keepdims=True) / 0.15)
        shades = (colours.mean(axis=1, keepdims=True) + 0.1) / (main.mean() + 0.1)
        colours += likeness * (shades * any_colour(random) - colours)
    return np.asarray(colours.clip(0.02, 1))
