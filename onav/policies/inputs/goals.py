"""The goal as an input. Goals are matched by name, in files of vectors and between policies."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.spec.goal_names import GoalNames
from onav.spec.streams import has_few_categories
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.json_files import read_json

GOAL_VECTORS = "tokens.parts.goal.vectors"
GOAL_TABLE = "goal table"
"""With few categories, the goal's module offers every goal's embedding, [G, width]."""
WANTED = "wanted goal"
"""Otherwise, the modules of the goal's streams add up one embedding a step, [N, goal_width]."""


def wanted_goal(steps: Steps, shared: Shared, width: int) -> Tensor:
    """Return each step's goal, [N, width]. It is zeros in a policy that reads no goal."""
    goal = steps.packed("goal")
    if GOAL_TABLE in shared:
        return F.embedding(goal, shared[GOAL_TABLE].to(steps.gps.dtype))
    if WANTED in shared:
        return shared[WANTED]
    return steps.gps.new_zeros(len(goal), width)


def add_to_wanted(shared: Shared, embedding: Tensor) -> None:
    if WANTED in shared:
        embedding = shared[WANTED] + embedding
    shared[WANTED] = embedding


class GoalInput(InputModule):
    """A learned embedding of each goal, or else a learned projection of its fixed vector."""

    vectors: Tensor

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        self._count = len(spec.goals)
        self._has_vectors = bool(spec.goal_vector_size)
        self._offers_all = has_few_categories(spec.goals, spec.streams)
        self.table_name = "vectors" if spec.goal_vector_size else "weight"
        """The name of its tensor that has a row for each goal."""
        if spec.goal_vector_size:
            self.register_buffer("vectors", torch.zeros(self._count, spec.goal_vector_size))
            self.projection = nn.Linear(spec.goal_vector_size, self.width)
        else:
            self.weight = nn.Parameter(nn.init.normal_(torch.empty(self._count, self.width)))

    def forward(self, goal: Tensor) -> Tensor:
        if self._has_vectors:
            projected: Tensor = self.projection(self.vectors[goal])
            return projected
        return F.embedding(goal, self.weight)

    def offer(self, steps: Steps, shared: Shared) -> None:
        if self._offers_all:
            shared[GOAL_TABLE] = self(torch.arange(self._count, device=steps.gps.device))
        else:
            add_to_wanted(shared, self(steps.packed("goal")))

    def read(self, steps: Steps, shared: Shared) -> Tensor:
        if self._offers_all:
            return wanted_goal(steps, shared, self.width)
        part: Tensor = self(steps.packed("goal")).to(steps.gps.dtype)
        return part


def _vector_table(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.suffix not in (".npz", ".json"):
        raise OnavError(f"Goal vectors come from a .npz or .json file, and {path} is not one.")
    if path.suffix == ".json":
        return read_json(path, dict[str, list[float]])
    table = {}
    try:
        with np.load(path) as archive:
            unpacked = sum(member.file_size for member in archive.zip.infolist())
            limits.JSON_SIZE.check(unpacked / limits.MEBIBYTE, "unpacked, it")
            for name in archive:
                with suppress(ValueError):  # Notes beside the vectors are often pickled.
                    table[name] = archive[name]
    except (ValueError, MemoryError, zipfile.BadZipFile) as error:
        raise OnavError(f"{path} must hold finite vectors of one length ({error}).") from None
    return table


class GoalVectors:
    """A .npz or .json file that maps names, in any spelling, to vectors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._table = _vector_table(path)
        self._names = GoalNames(self._table)

    def of(self, goals: Sequence[str]) -> Tensor:
        """Return the vectors of these goals, [goals, size]."""
        missing = [goal for goal in goals if goal not in self._names]
        if missing:
            raise OnavError(f"{self._path} has no vector for {', '.join(missing)}.")
        try:
            rows = [self._table[self._names.spelling(goal)] for goal in goals]
            vectors = np.array(rows, np.float32)
            if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
                raise ValueError(f"they make an array of shape {vectors.shape}")
        except ValueError as error:
            raise OnavError(
                f"{self._path} must hold finite vectors of one length ({error})."
            ) from None
        return torch.from_numpy(vectors)

    def of_size(self, size: int) -> dict[str, Tensor]:
        """Return all its finite vectors of this size."""
        arrays = ((name, np.asarray(value)) for name, value in self._table.items())
        return {
            name: torch.from_numpy(array.astype(np.float32))
            for name, array in arrays
            if array.shape == (size,) and array.dtype.kind in "fiu" and np.isfinite(array).all()
        }


def with_goals(
    weights: dict[str, Tensor],
    tables: Iterable[str],
    old: Sequence[str],
    new: Sequence[str],
    vectors: Mapping[str, Tensor] = {},
) -> dict[str, Tensor]:
    """Return a policy's weights with the rows of its `tables` laid out for other goals.

    A new goal that is not among `vectors` starts as the mean of the old ones.
    """
    changed = dict(weights)
    for name in weights.keys() & set(tables):
        rows = {**vectors, **dict(zip(old, weights[name], strict=True))}
        mean = weights[name].mean(0)
        changed[name] = torch.stack([rows.get(goal, mean) for goal in new])
    return changed
