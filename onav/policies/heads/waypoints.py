"""The heads that regress waypoints or velocities, and what all heads of waypoints share."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.data import futures
from onav.policies.base import Losses, Proposal
from onav.policies.heads.head import Head
from onav.policies.heads.waypoint_scores import WaypointScores
from onav.policies.inputs.module import PolicySpec
from onav.spec.streams import POSES, VELOCITIES, Arrays
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.settings import PositiveFloat, PositiveInt

_SMALLEST_SCALE = 1e-3
_BESIDE_BRANCH = 0.3
"""This is the weight of a path's error beside that of choosing its branch."""


class PathHead(Head):
    """A head that predicts the moves from each waypoint to the next, and where to stop.

    Moves are in the agent's frame, and in units of `scale`. A subclass says how they are learned.

    Args:
        spec: What the policy takes from its data.
        width: The width of the features.
        horizon: The number of waypoints.
        spacing: The number of stored steps from one waypoint to the next. The policy looks once
            for each waypoint, in training too.
    """

    learns_from: tuple[str, ...] = ("labels", "actions", POSES)
    loss_names = ("action", "stop")
    proposes_actions = True
    scale: Tensor
    mean_move: Tensor

    def __init__(
        self, spec: PolicySpec, width: int, *, horizon: PositiveInt = 8, spacing: PositiveInt = 1
    ) -> None:
        super().__init__(spec, width)
        limits.HORIZON.check(horizon, "The head's horizon")
        limits.HORIZON.check(spacing, "The head's spacing")
        self.horizon = horizon
        self._spacing = spacing
        self.look_strides = (spacing,)
        self.step_metric = WaypointScores()
        self.stops = nn.Linear(width, horizon)
        self.register_buffer("scale", torch.ones(3))
        self.register_buffer("mean_move", torch.zeros(1))

    def make_targets(self, arrays: Arrays) -> Arrays:
        labels = arrays["labels"]
        return futures.waypoints(
            arrays[POSES], labels, arrays["actions"], self.horizon, self._spacing
        )

    def measure_targets(self, demonstrations: Iterable[Arrays]) -> None:
        """Take the scale from the first waypoints: the root mean square of metres and radians."""
        firsts = [each["waypoints"][each["is_known"][:, 0], 0] for each in demonstrations]
        x, y, heading = np.concatenate(firsts).astype(float).T
        if not len(x):
            raise OnavError(
                f"No demonstration follows its labels for {self._spacing} step(s) in a row, so "
                "there is no waypoint to learn. Lower the head's spacing."
            )
        distances = np.hypot(x, y)
        metres = np.sqrt(np.mean(distances**2))
        radians = np.sqrt(np.mean(heading**2))
        self.scale.copy_(torch.tensor([metres, metres, radians]).clamp(min=_SMALLEST_SCALE))
        self.mean_move.fill_(distances.mean())

    def _true_moves(self, targets: Mapping[str, Tensor]) -> Tensor:
        path = targets["waypoints"]
        moves = path.diff(dim=1, prepend=torch.zeros_like(path[:, :1]))
        return moves * targets["is_known"][..., None] / self.scale

    def _path_of(self, moves: Tensor) -> Tensor:
        return (moves.float() * self.scale).cumsum(1)

    def _losses(
        self, features: Tensor, errors: Tensor, guess: Tensor | None, targets: Mapping[str, Tensor]
    ) -> Losses:
        """Return the losses from the errors [N, horizon] of the moves, and score any guess."""
        stops = targets["stops"]
        logits = self.stops(features).float()
        stop_errors = F.binary_cross_entropy_with_logits(logits, stops.float(), reduction="none")
        values = {
            "action": _nearer_first(errors, targets["is_known"]),
            "stop": _nearer_first(stop_errors, stops != futures.MASKED),
        }
        if guess is None:
            return Losses(values)
        path = self._path_of(guess.detach())
        return Losses(
            values, guesses=WaypointScores.guesses(path, logits[:, 0] > 0, self.mean_move)
        )

    def _proposal(self, features: Tensor, moves: Tensor) -> Proposal:
        """No move is learned past a stop, so the path stays where it is to stop."""
        is_stop = self.stops(features) > 0
        is_moving = is_stop.float().cumsum(1) == 0
        return Proposal(waypoints=self._path_of(moves * is_moving[..., None]), stop=is_stop[:, 0])


def _nearer_first(errors: Tensor, is_known: Tensor) -> Tensor:
    """Sum the known errors [N, K]. The k-th counts 1 / k², since the first decides what is done."""
    order = torch.arange(1, errors.shape[1] + 1, device=errors.device)
    return (errors * is_known / order**2).sum(1)


class WaypointHead(PathHead):
    """Regresses waypoints by their squared error.

    The mean of the ways to the left and to the right of an obstacle leads into it. So paths that
    begin to the right, straight on and to the left each have a branch, and the likeliest is taken.

    Args:
        spec: What the policy takes from its data.
        width: The width of the features.
        hidden: The width of its hidden layer.
        branches: Whether it has those branches. If not, it regresses one mean path, as GNM does.
        **options: `horizon`, the number of waypoints, and `spacing`, the steps between them.
    """

    def __init__(
        self,
        spec: PolicySpec,
        width: int,
        *,
        hidden: PositiveInt = 128,
        branches: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(spec, width, **options)
        limits.LAYER_WIDTH.check(hidden, "The head's hidden")
        count = 3 if branches else 1
        self.branch = nn.Linear(width, count) if branches else None
        self.moves = nn.Sequential(
            nn.Linear(width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, count * self.horizon * 3),
            nn.Unflatten(1, (count, self.horizon, 3)),
        )

    def compute_loss(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> Losses:
        true = self._true_moves(targets)
        moves = self.moves(predictions).float()
        if self.branch is None:
            return self._losses(predictions, _squared(moves[:, 0] - true), moves[:, 0], targets)

        logits = self.branch(predictions).float()
        true_branch = 1 + true[:, 0, 2].round().clamp(-1, 1).long()
        errors = _BESIDE_BRANCH * _squared(_of_branch(moves, true_branch) - true)
        errors[:, 0] += F.cross_entropy(logits, true_branch, reduction="none")
        return self._losses(predictions, errors, _of_branch(moves, logits.argmax(1)), targets)

    def choose_actions(self, predictions: Tensor) -> Proposal:
        moves = self.moves(predictions)
        if self.branch is None:
            return self._proposal(predictions, moves[:, 0])
        likeliest = self.branch(predictions).argmax(1)
        return self._proposal(predictions, _of_branch(moves, likeliest))


def _squared(differences: Tensor) -> Tensor:
    return differences.square().sum(2)


def _of_branch(moves: Tensor, branch: Tensor) -> Tensor:
    """Return one branch [N, horizon, 3] of each step's moves."""
    return moves[torch.arange(len(moves), device=moves.device), branch]


class VelocityHead(WaypointHead):
    """Regresses the logged velocity commands, or else the speeds that lead to the next pose.

    Args:
        spec: What the policy takes from its data.
        width: The width of the features.
        seconds: The time that a stored step takes, for which each velocity is then held. By default
            it is the data's median, or 1 if the data holds no times.
    """

    learns_from = (*WaypointHead.learns_from, VELOCITIES)
    seconds: Tensor

    def __init__(
        self, spec: PolicySpec, width: int, *, seconds: PositiveFloat | None = None
    ) -> None:
        super().__init__(spec, width, horizon=1)
        self._given_seconds = seconds
        self.register_buffer("seconds", torch.ones(1))

    def make_targets(self, arrays: Arrays) -> Arrays:
        """Its one waypoint is the motion of a second, however long the step took."""
        targets = super().make_targets(arrays)
        linear, angular, seconds = arrays[VELOCITIES].T
        durations = np.nan_to_num(seconds, nan=self._given_seconds or 1)
        speeds = targets["waypoints"][:, 0] / durations[:, None]
        commands = np.column_stack([linear, np.zeros_like(linear), angular])
        is_commanded = np.isfinite(commands).all(axis=1) & targets["is_known"][:, 0]
        speeds[is_commanded] = commands[is_commanded]
        return targets | {"waypoints": speeds[:, None], "seconds": np.nan_to_num(seconds)}

    def measure_targets(self, demonstrations: Iterable[Arrays]) -> None:
        targets = list(demonstrations)
        super().measure_targets(targets)
        seconds = np.concatenate([each["seconds"] for each in targets])
        if seconds.any():
            self.seconds.fill_(np.median(seconds[seconds > 0]))

    def choose_actions(self, predictions: Tensor) -> Proposal:
        proposal = super().choose_actions(predictions)
        assert proposal.waypoints is not None
        ahead, _, heading = proposal.waypoints[:, 0].unbind(1)
        seconds = torch.ones_like(ahead) * (self._given_seconds or self.seconds)
        return Proposal(velocities=torch.stack([ahead, heading, seconds], 1), stop=proposal.stop)
