"""Auxiliary tasks for any policy: RIM's three, and segmentation. Heads serve training only."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Batch, Queries, Steps
from onav.data.targets import MAP_SIZE
from onav.policies.inputs.tokens import as_direction
from onav.policies.policy import Output, Policy
from onav.support.errors import OnavError

_TEMPERATURE = 0.1
_MAP_CODE_PER_CELL = 64


class Task(nn.Module):
    def ask(self, steps: Steps, batch: Batch) -> Steps:
        """Add what the policy must be told."""
        return steps

    def losses(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        """[N], for the real steps of `chunk`, which is a span of time of `whole`."""
        raise NotImplementedError


class ViewTask(Task):
    """Given a pose on the path, pick the view from there among all the views of the window."""

    def __init__(self, policy: Policy, view_shape: tuple[int, ...]) -> None:
        super().__init__()
        width = policy.width
        self.query = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width))
        self.answer = None if policy.answers_queries else nn.Linear(2 * width, width)
        self.view = nn.Sequential(
            nn.Dropout(policy.dropout), nn.Linear(width, math.prod(view_shape))
        )

    def ask(self, steps: Steps, batch: Batch) -> Steps:
        gps, compass = batch.targets["query_gps"], batch.targets["query_compass"]
        tokens = self.query(torch.cat([gps, as_direction(compass)], dim=-1))
        return replace(steps, queries=Queries(tokens, gps, compass))

    def losses(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        answers = output.recall.answers
        if self.answer is not None and steps.queries is not None:
            both = torch.cat([output.recall.features, steps.queries.tokens], dim=-1)
            answers = F.gelu(self.answer(both))
        rows = len(steps.lengths)
        guesses = F.normalize(self.view(answers), dim=-1)  # [B, T, F]
        views = F.normalize(whole.targets["view"][:rows].flatten(2).to(steps.gps.dtype), dim=-1)
        scores = torch.einsum("btf,bsf->bts", guesses, views) / _TEMPERATURE  # [B, T, whole T]
        is_padding = whole.targets["shares"][:rows, None] == 0
        scores = steps.pack(scores.masked_fill(is_padding, -math.inf))
        return F.cross_entropy(scores, steps.pack(chunk.targets["query"]), reduction="none")


class MapTask(Task):
    """Draw the obstacles and the explored area around the agent."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        code = _MAP_CODE_PER_CELL if policy.cell_count else 4 * _MAP_CODE_PER_CELL
        self.draw = nn.Sequential(
            nn.Linear(policy.width, code),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(policy.dropout),
            nn.Linear(code * max(1, policy.cell_count), 2 * MAP_SIZE * MAP_SIZE),
            nn.Unflatten(1, (2, MAP_SIZE, MAP_SIZE)),
        )

    def ask(self, steps: Steps, batch: Batch) -> Steps:
        return replace(steps, wants_cells=True)

    def logits(self, output: Output, steps: Steps) -> Tensor:
        cells = output.recall.cells
        return self.draw(steps.pack(output.recall.features if cells is None else cells))

    def losses(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        logits = self.logits(output, steps)  # [N, 2, 48, 48]
        shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=logits.device)
        bits = (steps.pack(chunk.targets["map"])[..., None] >> shifts & 1).flatten(-2)
        errors = F.binary_cross_entropy_with_logits(logits, bits.to(logits.dtype), reduction="none")
        return errors.flatten(1).mean(1)


class CategoriesTask(Task):
    """Say, from the frame alone, which categories are in view and how much of it each fills."""

    def __init__(self, policy: Policy, categories: int) -> None:
        super().__init__()
        if not policy.tokens.visual_width:
            raise OnavError("The categories task needs rgb or depth among policy.inputs.")
        self.tell = nn.Sequential(
            nn.Dropout(policy.dropout), nn.Linear(policy.tokens.visual_width, 2 * categories)
        )

    def losses(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        told = self.tell(torch.cat(output.sight.parts, dim=-1))
        presence, share = told.chunk(2, dim=-1)  # [N, C]
        target = steps.pack(chunk.targets["categories"]).to(steps.gps.dtype)
        errors = (share.sigmoid() - target).square() + F.binary_cross_entropy_with_logits(
            presence, (target > 0).to(presence.dtype), reduction="none"
        )
        known = target >= 0
        return (errors * known).sum(1) / known.sum(1).clamp(min=1)


class SegmentationTask(Task):
    """Teach the frame encoder where each goal is, which actions alone teach it slowly."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if not {"frames", "goal"} <= set(policy.tokens.parts):
            raise OnavError(
                "The segmentation task needs stored frames and the goal among policy.inputs."
            )

    def losses(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        logits = output.sight.segments
        assert logits is not None
        target = steps.pack(chunk.targets["segmentation"]).to(steps.gps.dtype)  # [N, 6, 8, G]
        if logits.shape != target.shape:
            logits = F.interpolate(logits.movedim(3, 1), target.shape[1:3], mode="area")
            logits = logits.movedim(1, 3)
        errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean((1, 2))
        return (errors * (target[:, 0, 0] >= 0)).sum(1)
