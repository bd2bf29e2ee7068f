"""The goal as an input. Goals are matched by name, in files of vectors and between policies."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.support.errors import OnavError
from onav.support.json_files import read_json

GOAL_VECTORS = "tokens.parts.goal.vectors"
GOAL_EMBEDDINGS = "tokens.parts.goal.weight"
GOAL_TABLE = "goal table"
"""What the goal's module offers: every goal's embedding, [G, width]."""


class GoalInput(InputModule):
    """A learned embedding of each goal, or else a learned projection of its fixed vector."""

    vectors: Tensor

    def __init__(self, spec: PolicySpec, **options: Any) -> None:
        super().__init__(spec, **options)
        self._count, self._has_vectors = len(spec.goals), bool(spec.goal_vector_size)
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

    def offer(self, shared: Shared) -> None:
        shared[GOAL_TABLE] = self(torch.arange(self._count, device=next(self.parameters()).device))

    def read(self, steps: Steps, shared: Shared) -> Tensor:
        return F.embedding(steps.packed("goal"), shared[GOAL_TABLE].to(steps.gps.dtype))


def read_goal_vectors(path: Path, goals: Sequence[str]) -> Tensor:
    """[goals, size], from a .npz or .json file that maps each name to a vector."""
    if not path.is_file() or path.suffix not in (".npz", ".json"):
        raise OnavError(f"Goal vectors come from a .npz or .json file, and {path} is not one.")
    try:
        table = np.load(path) if path.suffix == ".npz" else read_json(path, dict[str, list[float]])
        if missing := [goal for goal in goals if goal not in table]:
            raise OnavError(f"{path} has no vector for {', '.join(missing)}.")
        vectors = np.array([table[goal] for goal in goals], np.float32)
        if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
            raise ValueError(f"they make an array of shape {vectors.shape}")
    except (ValueError, zipfile.BadZipFile) as error:
        raise OnavError(f"{path} must hold finite vectors of one length ({error}).") from None
    return torch.from_numpy(vectors)


def with_goals(
    weights: dict[str, Tensor], old: Sequence[str], new: Sequence[str]
) -> dict[str, Tensor]:
    """A policy's weights for other goals. A goal that it never had starts as the mean of all."""
    changed = dict(weights)
    for name in weights.keys() & {GOAL_VECTORS, GOAL_EMBEDDINGS}:
        rows = dict(zip(old, weights[name], strict=True))
        changed[name] = torch.stack([rows.get(goal, weights[name].mean(0)) for goal in new])
    return changed
