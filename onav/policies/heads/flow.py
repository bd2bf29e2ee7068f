"""The head that draws waypoints by flow matching."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onav.policies.base import Losses, Proposal
from onav.policies.heads.waypoints import PathHead
from onav.policies.inputs.module import PolicySpec
from onav.support import limits
from onav.support.settings import PositiveInt

_USUAL_STEPS = 5


class FlowHead(PathHead):
    """Draws waypoints by moving noise along straight lines, and so can choose between ways.

    It predicts where the line from a noisy path ends. Its acting option `euler_steps` says in how
    many steps that line is followed.

    Args:
        spec: What the policy takes from its data.
        width: The width of the features.
        hidden: The width of its hidden layers.
        **options: `horizon`, the number of waypoints, and `spacing`, the steps between them.
    """

    is_earlier: Tensor

    def __init__(
        self, spec: PolicySpec, width: int, *, hidden: PositiveInt = 48, **options: Any
    ) -> None:
        super().__init__(spec, width, **options)
        limits.LAYER_WIDTH.check(hidden, "The head's hidden")
        horizon = self.horizon
        self.noise_shape = (horizon + 1, 3)
        self.condition = nn.Linear(width, horizon * hidden)
        self.noisy = nn.Linear(1 + 3 * horizon, horizon * hidden, bias=False)
        self.clean = nn.Sequential(
            nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 3)
        )
        # A move sees the time and no later move. Those may be masked, which acting cannot know.
        move_of_input = torch.arange(-1, 3 * horizon) // 3
        move_of_output = torch.arange(horizon * hidden) // hidden
        self.register_buffer(
            "is_earlier", move_of_input <= move_of_output[:, None], persistent=False
        )

    def _end_of_line(self, condition: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """Return the moves [N, horizon, 3] that `noisy` leads to. `time` [N, 1] is 0 for noise."""
        inputs = torch.cat([4 * time - 2, 2 * time * noisy.flatten(1)], dim=1)
        hidden = condition + inputs @ (self.noisy.weight * self.is_earlier).T
        moves: Tensor = self.clean(hidden.unflatten(1, (self.horizon, -1)))
        return moves.float()

    def _drawn(self, condition: Tensor, noise: Tensor, steps: int) -> Tensor:
        moves = noise[:, 1:]
        for step in range(steps):
            time = torch.full_like(noise[:, 0, :1], step / steps)
            moves = moves + (self._end_of_line(condition, moves, time) - moves) / (steps - step)
        return moves

    def compute_loss(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> Losses:
        noise = targets["noise"]
        true = self._true_moves(targets)
        # Most times are early. Later, the noisy path gives the answer away.
        time = (noise[:, 0, :1] - 1).sigmoid()
        noisy = torch.lerp(noise[:, 1:], true, time[..., None])
        condition = self.condition(predictions)
        errors = (self._end_of_line(condition, noisy, time) - true).square().sum(2)
        guess = None
        if not self.training:
            guess = self._drawn(condition, noise, _USUAL_STEPS)
        return self._losses(predictions, errors, guess, targets)

    def choose_actions(  # type: ignore[override]
        self, predictions: Tensor, noise: Tensor, *, euler_steps: PositiveInt = _USUAL_STEPS
    ) -> Proposal:
        limits.HORIZON.check(euler_steps, "The acting option euler_steps")
        moves = self._drawn(self.condition(predictions), noise, euler_steps)
        return self._proposal(predictions, moves)
