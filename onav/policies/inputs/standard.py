"""The input modules for vectors and categories."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.inputs.module import InputModule, PolicySpec


def as_direction(compass: Tensor) -> Tensor:
    """Return the cosine and the sine of each angle, along a last axis."""
    return torch.stack([compass.cos(), compass.sin()], dim=-1)


class Vector(InputModule):
    """A linear layer on the flattened streams.

    Args:
        spec: What the policy takes from its data.
        relu: Whether a ReLU follows.
        norm: Whether a LayerNorm comes last. With `join: sum` it always does.
        **options: The options of `InputModule`.
    """

    def __init__(
        self, spec: PolicySpec, *, relu: bool = False, norm: bool = False, **options: Any
    ) -> None:
        super().__init__(spec, **options)
        layers: list[nn.Module] = [nn.Linear(self._size(spec), self.width)]
        if relu:
            layers.append(nn.ReLU())
        if norm:
            layers.append(nn.LayerNorm(self.width))
        for number, layer in enumerate(layers):  # Stored weights have these names.
            self.add_module(str(number), layer)

    def _size(self, spec: PolicySpec) -> int:
        return sum(math.prod(spec.stream(name).shape) for name in self.streams)

    def _features(self, *values: Tensor) -> Tensor:
        flat = [each.reshape(len(each), -1) for each in values]
        if len(flat) == 1:
            return flat[0]  # Joining would copy it.
        return torch.cat(flat, dim=1)

    def forward(self, *values: Tensor) -> Tensor:
        dtype = next(self.parameters()).dtype
        x = self._features(*(each.to(dtype) for each in values))
        for layer in self.children():
            x = layer(x)
        return x


class Heading(Vector):
    """Reads an angle as its cosine and sine."""

    def _size(self, spec: PolicySpec) -> int:
        return 2

    def _features(self, *values: Tensor) -> Tensor:
        return as_direction(values[0])


class TrailInput(Vector):
    """Reads the trail, whose values are mostly near 0, after scaling it to about unit size."""

    def _features(self, *values: Tensor) -> Tensor:
        return 4 * values[0] - 1


class Category(InputModule):
    """A learned embedding of each class."""

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        classes = spec.stream(self.streams[0]).classes or 0
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(classes, self.width)))

    def forward(self, category: Tensor) -> Tensor:
        return F.embedding(category.long(), self.weight)
