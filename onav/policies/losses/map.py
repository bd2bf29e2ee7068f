"""RIM's map loss: what has been seen so far, around the agent and turned to its heading."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data.batch import Batch, Steps
from onav.mapping.local_map import MAP_SIZE, LocalMapper
from onav.policies.losses.loss import Loss
from onav.policies.policy import Output, Policy
from onav.spec.sensors import State
from onav.spec.streams import Stream

_CODE_PER_CELL = 64
"""The head reduces each cell of a policy's memory to so many values."""
_CODE_WITHOUT_CELLS = 256


class MapLoss(Loss):
    """Has the policy draw the obstacles and the explored area around the agent."""

    stream = Stream("uint8", (2, MAP_SIZE, MAP_SIZE // 8))  # Packed bits.
    needs = ("depth",)
    needs_pose = True

    def target(self, state: State) -> ArrayLike:
        if MapLoss not in state.memory:
            state.memory[MapLoss] = LocalMapper(self.spec.protocol, state)
        mapper: LocalMapper = state.memory[MapLoss]
        return mapper.step(state)

    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(values, axis=-1)[..., ::-1], axis=-1)

    def build(self, policy: Policy) -> None:
        code = _CODE_PER_CELL if policy.cell_count else _CODE_WITHOUT_CELLS
        self.draw = nn.Sequential(
            nn.Linear(policy.width, code),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(policy.dropout),
            nn.Linear(code * max(1, policy.cell_count), 2 * MAP_SIZE * MAP_SIZE),
            nn.Unflatten(1, (2, MAP_SIZE, MAP_SIZE)),
        )

    def prepare_steps(self, batch: Batch) -> Steps:
        return replace(batch.steps, wants_cells=True)

    def forward_arguments(self, output: Output, batch: Batch, whole: Batch) -> tuple[Tensor, ...]:
        cells = output.recall.cells
        if cells is None:
            return super().forward_arguments(output, batch, whole)
        return batch.steps.pack(cells), batch.packed_targets[self.key]

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        logits = self.draw(features)  # [N, 2, 48, 48]
        shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=logits.device)
        bits = ((target[..., None] >> shifts) & 1).flatten(-2)
        errors = F.binary_cross_entropy_with_logits(logits, bits.to(logits.dtype), reduction="none")
        return errors.flatten(1).mean(1)
