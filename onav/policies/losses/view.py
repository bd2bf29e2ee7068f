"""RIM's contrastive loss on the view from a queried pose."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Batch, Queries, Steps
from onav.policies.inputs.standard import as_direction
from onav.policies.losses.loss import Loss
from onav.policies.policy import Output, Policy
from onav.spec.data_spec import DataSpec
from onav.spec.sensors import State
from onav.spec.streams import FLOOR_GAP, HEIGHT, Arrays, Stream, flipped
from onav.support.errors import OnavError

_TEMPERATURE = 0.1
_QUERY_HORIZON = 20
_THUMBNAIL = (6, 8)


def _on_the_same_floor(
    heights: np.ndarray, ends: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Draw for each step one that comes before its end. A query has no height to name a floor."""
    asked = []
    for height, end in zip(heights, ends, strict=True):
        on_floor = np.flatnonzero(abs(heights[:end] - height) <= FLOOR_GAP)
        asked.append(on_floor[random.integers(len(on_floor))])
    return np.array(asked)


class ViewLoss(Loss):
    """Given a pose on the path, pick the view from there among all the views of the window."""

    needs_pose = True

    def __init__(self, spec: DataSpec) -> None:
        """The view is the frozen rgb features, or else a thumbnail of the frame."""
        super().__init__(spec)
        if "rgb" not in spec.streams:
            raise OnavError("The auxiliary view task needs an rgb encoder.")
        if spec.streams["rgb"].kind != "vector":
            self.stream = Stream("float16", (*_THUMBNAIL, 3))
            self.needs = ("rgb",)
            self.mirrored = flipped
        else:
            self.stream = spec.streams["rgb"]
            self.source = "rgb"

    def target(self, state: State) -> ArrayLike:
        small = Image.fromarray(state.frames["rgb"]).resize(_THUMBNAIL[::-1], Image.Resampling.BOX)
        return np.asarray(small) / 255 - 0.5

    @property
    def may_draw_from_frames(self) -> bool:
        return type(self).draw_for_window is not ViewLoss.draw_for_window

    def draw_for_window(self, window: Arrays, random: np.random.Generator) -> Arrays:
        steps = len(window["gps"])
        ends = np.minimum(np.arange(steps) + _QUERY_HORIZON, steps)
        if HEIGHT in window:
            asked = _on_the_same_floor(window[HEIGHT], ends, random)
        else:
            asked = random.integers(ends)
        pose = {f"query_{name}": np.asarray(window[name])[asked] for name in ("gps", "compass")}
        return {"query": asked, **pose}

    def build(self, policy: Policy) -> None:
        width = policy.width
        self.query = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width))
        self.answer = None if policy.answers_queries else nn.Linear(2 * width, width)
        self.view = nn.Sequential(
            nn.Dropout(policy.dropout), nn.Linear(width, math.prod(self.stream.shape))
        )

    def prepare_steps(self, batch: Batch) -> Steps:
        gps = batch.targets["query_gps"]
        compass = batch.targets["query_compass"]
        tokens = self.query(torch.cat([gps, as_direction(compass)], dim=-1))
        return replace(batch.steps, queries=Queries(tokens, gps, compass))

    def forward_arguments(self, output: Output, batch: Batch, whole: Batch) -> tuple[Tensor, ...]:
        """The features are each step's scores for all the views of its window, [N, whole T]."""
        steps = batch.steps
        answers = output.recall.answers
        if self.answer is not None and steps.queries is not None:
            both = torch.cat([output.recall.features, steps.queries.tokens], dim=-1)
            answers = F.gelu(self.answer(both))
        guesses = F.normalize(self.view(answers), dim=-1)  # [B, T, F]

        rows = len(steps.lengths)
        views = whole.targets[self.key][:rows].flatten(2).to(steps.gps.dtype)
        scores = torch.einsum("btf,bsf->bts", guesses, F.normalize(views, dim=-1)) / _TEMPERATURE
        is_padding = whole.targets["shares"][:rows, None] == 0
        return steps.pack(scores.masked_fill(is_padding, -math.inf)), batch.packed_targets["query"]

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(features, target, reduction="none")
