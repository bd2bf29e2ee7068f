"""Losses on how much of a frame, or of each part of it, each goal category fills."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Batch
from onav.encoders.encoder import Encoder
from onav.policies.inputs.frames import FrameEncoder
from onav.policies.losses.loss import Loss
from onav.policies.policy import Output, Policy
from onav.spec.data_spec import DataSpec
from onav.spec.goal_names import GoalNames
from onav.spec.sensors import State
from onav.spec.streams import Arrays, Stream, flipped, goal_streams, has_few_categories
from onav.support.compiling import compiled
from onav.support.errors import OnavError

_GRID = (6, 8)
_MOST_INSTANCES = 1 << 20


class CategoriesLoss(Loss):
    """Say, from the frame alone, which categories are in view and how much of it each fills."""

    needs = ("semantic",)

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self.stream = Stream("float16", (max(1, len(spec.categories)),))

    def targets_of(self, states: Sequence[State]) -> ArrayLike:
        instances = np.stack([state.frames["semantic"][state.crop] for state in states])
        return category_shares(instances, states[0].category_ids, ())

    def stored_target(self, stored: Arrays, categories: Sequence[str], goal: str) -> np.ndarray:
        return _by_name(stored[self.key], categories, self.spec.categories)

    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return values

    def build(self, policy: Policy) -> None:
        visual = {
            name: part.width
            for name, part in policy.tokens.inputs.items()
            if {"rgb", "depth"} & set(part.streams)
        }
        if not visual:
            raise OnavError("The categories task needs rgb or depth among policy.inputs.")
        if policy.backbones and "rgb" in policy.backbones.encoder_of:
            _require_uncropped(policy.backbones.encoder_of["rgb"])
        self._parts = tuple(visual)
        self.tell = nn.Sequential(
            nn.Dropout(policy.dropout),
            nn.Linear(sum(visual.values()), 2 * len(self.spec.categories)),
        )

    def forward_arguments(self, output: Output, batch: Batch, whole: Batch) -> tuple[Tensor, ...]:
        visual_parts = torch.cat([output.parts[name] for name in self._parts], dim=-1)
        return visual_parts, batch.packed_targets[self.key].to(batch.steps.gps.dtype)

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        presence, share = self.tell(features).chunk(2, dim=-1)  # [N, C]
        errors = (share.sigmoid() - target).square() + F.binary_cross_entropy_with_logits(
            presence, (target > 0).to(presence.dtype), reduction="none"
        )
        known = target >= 0
        return (errors * known).sum(1) / known.sum(1).clamp(min=1)


class SegmentationLoss(Loss):
    """Teach the frame encoder where each goal is, which actions alone teach it slowly.

    Unless goals are a few categories, it is taught only where the episode's own is.
    """

    needs = ("semantic",)

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self._marks_all = has_few_categories(spec.categories, spec.streams)
        marked = len(spec.categories) if self._marks_all else 1
        self.stream = Stream("float16", (*_GRID, max(1, marked)))

    def targets_of(self, states: Sequence[State]) -> ArrayLike:
        instances = np.stack([state.frames["semantic"] for state in states])
        if self._marks_all:
            return category_shares(instances, states[0].category_ids, _GRID)
        return category_shares(instances, [states[0].goal_ids or None], _GRID)

    def stored_target(self, stored: Arrays, categories: Sequence[str], goal: str) -> np.ndarray:
        shares = stored[self.key]
        names = categories if shares.shape[-1] == len(categories) else [goal]
        return _by_name(shares, names, self._goals or [goal])

    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return flipped(values)

    def build(self, policy: Policy) -> None:
        cnns = (part for part in policy.tokens.inputs.values() if isinstance(part, FrameEncoder))
        main = next((cnn for cnn in cnns if {"rgb", "depth"} & set(cnn.streams)), None)
        if main is None or not {"goal", *goal_streams(policy.spec.streams)} & set(policy.reads):
            raise OnavError(
                "The segmentation task needs stored frames and the goal among policy.inputs. It "
                "teaches the small CNN, so the frames cannot go through a backbone."
            )
        self._segments = main.segments_key
        self._goals: Sequence[str] = ()
        if has_few_categories(policy.spec.goals, policy.spec.streams):
            self._goals = policy.spec.goals

    def forward_arguments(self, output: Output, batch: Batch, whole: Batch) -> tuple[Tensor, ...]:
        target = batch.packed_targets[self.key].to(batch.steps.gps.dtype)
        return output.parts[self._segments], target

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        """The features are the CNN's logits [N, h, w, G], and the target is [N, 6, 8, G]."""
        logits = features
        if logits.shape != target.shape:
            logits = F.interpolate(logits.movedim(3, 1), target.shape[1:3], mode="area")
            logits = logits.movedim(1, 3)
        errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean((1, 2))
        return (errors * (target[:, 0, 0] >= 0)).sum(1)


def _require_uncropped(encoder: Encoder) -> None:
    """Refuse a backbone that crops, since the targets of stored frames count the whole frame."""
    frame = np.empty((encoder.camera.height, encoder.camera.width), bool)
    if frame[encoder.crop()].shape != frame.shape:
        raise OnavError(
            "auxiliary.categories would ask the backbone about what it crops away. Set "
            "encoders.rgb.preprocessing to whole, or backbone.mode to ahead."
        )


def _by_name(shares: np.ndarray, stored: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Reorder the last axis as `wanted`, with -1 for a category that the dataset does not know."""
    if tuple(stored) == tuple(wanted):
        return shares
    columns = list(map(GoalNames(stored).row, wanted))
    chosen = shares.take([column or 0 for column in columns], axis=-1)
    chosen[..., [column is None for column in columns]] = -1
    return chosen


def category_shares(
    instances: np.ndarray, object_ids: Sequence[tuple[int, ...] | None], grid: tuple[int, ...]
) -> np.ndarray:
    """Return how much of each cell each category fills, as float16 [N, *grid, C].

    `instances` are ids [N, H, W], and an empty `grid` stands for the whole frame. A category
    whose `object_ids` are not known gets -1.
    """
    highest = min(max(0, int(instances.max())), _MOST_INSTANCES)
    category_of = np.full(highest + 1, -1)
    for category, ids in enumerate(object_ids):
        in_range = [each for each in ids or () if 0 <= each <= highest]
        category_of[in_range] = category
    counts = np.zeros((len(instances), *(grid or (1, 1)), len(object_ids) + 1), np.float32)
    width = instances.shape[2]
    cell_of_column = np.arange(width) * counts.shape[2] // width
    _count(instances, category_of, cell_of_column, counts)
    shares = counts[..., :-1] / counts.sum(-1, keepdims=True).clip(min=1)
    shares[..., [ids is None for ids in object_ids]] = -1
    return shares.astype(np.float16).reshape(len(instances), *grid, -1)


@compiled
def _count(
    instances: np.ndarray, category_of: np.ndarray, cell_of_column: np.ndarray, counts: np.ndarray
) -> None:
    """Count each cell's pixels by category. The last count is of those that have none."""
    frames, height, width = instances.shape
    for frame in range(frames):
        for row in range(height):
            cells = counts[frame, row * counts.shape[1] // height]
            for column in range(width):
                instance = instances[frame, row, column]
                category = category_of[instance] if 0 <= instance < len(category_of) else -1
                cells[cell_of_column[column], category] += 1
