"""Refusing a whole policy whose loss at a step depends on how its demonstration is cut."""

import torch
from torch import Tensor

from onav.data.batch import Batch
from onav.encoders.devices import tf32
from onav.support.errors import OnavError
from onav.training.objective import Objective

STEPS_TRIED = 12
_TOLERANCE = 1e-3


@torch.no_grad()
def require_causal(objective: Objective, batch: Batch) -> None:
    """Compare the first steps of a demonstration in one pass with the same in two.

    A policy that draws random numbers even in eval mode, or computes in half precision, cannot be
    compared, and is let through.
    """
    policy = objective.policy
    length = min(STEPS_TRIED, batch.steps.lengths[0])
    if length < 2 or any(weight.itemsize < 4 for weight in policy.parameters()):
        return
    half = length // 2
    modes = {module: module.training for module in policy.modules()}
    policy.eval()
    with tf32(False):
        whole = objective.losses_at_steps([batch.chunk(1, 0, length)])
        again = objective.losses_at_steps([batch.chunk(1, 0, length)])
        halves = objective.losses_at_steps([batch.chunk(1, 0, half), batch.chunk(1, half, length)])
    for module, is_training in modes.items():
        module.training = is_training

    owner = type(policy).__name__
    if not _are_close(whole, again):
        return
    if not _are_close(whole[:, :half], halves[:, :half]):
        raise OnavError(
            f"The loss of {owner} at a step depends on later steps, which an acting agent has not "
            "seen. Mask its attention causally, and normalise no value over time."
        )
    if policy.recurrent and not _are_close(whole[:, half:], halves[:, half:]):
        raise OnavError(
            f"{owner} reads earlier steps other than through its memory, so step_budget would "
            "change what it learns. Return the memory after the last step from compute_loss, or "
            "set `recurrent = False`."
        )


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, _TOLERANCE, _TOLERANCE, equal_nan=True)
