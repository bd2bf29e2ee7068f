"""Asking a policy what to do, in one form whichever it answers in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onav.data.batch import Steps
from onav.data.collator import collate
from onav.data.pipeline import Pipeline
from onav.policies.base import BasePolicy, Memory, Proposal
from onav.spec.actions import Action
from onav.spec.streams import Arrays
from onav.support.errors import OnavError


def propose(
    policy: BasePolicy, steps: Steps, memory: Memory, options: Mapping[str, Any]
) -> Proposal:
    """Return a proposal that has either logits [B, K, 6] or actions [B, K]."""
    if backbones := policy.backbones:
        steps = backbones(steps)
    proposal = policy.choose_actions(steps, memory, **options)

    owner = f"{type(policy).__name__}.choose_actions"
    if not isinstance(proposal, Proposal) or (proposal.logits is None) == (
        proposal.actions is None
    ):
        raise OnavError(f"{owner} must return a Proposal with either logits or actions.")
    if len(proposal.memory) != len(memory):
        raise OnavError(
            f"{owner} was given a memory of {len(memory)} tensor(s), and returned "
            f"{len(proposal.memory)}. Return the memory after the step."
        )
    rows = len(steps.lengths)
    if proposal.logits is not None:
        logits = _with_steps(proposal.logits, rows, (len(Action),), f"The logits of {owner}")
        return proposal._replace(logits=logits)
    assert proposal.actions is not None
    if proposal.actions.is_floating_point():
        raise OnavError(f"The actions of {owner} must be integers. Give scores as its logits.")
    actions = _with_steps(proposal.actions, rows, (), f"The actions of {owner}")
    return proposal._replace(actions=actions.long())


def proposed(proposal: Proposal) -> torch.Tensor:
    """Return whichever of logits and actions a checked proposal has."""
    values = proposal.actions if proposal.logits is None else proposal.logits
    assert values is not None
    return values


def _with_steps(values: torch.Tensor, rows: int, one: tuple[int, ...], owner: str) -> torch.Tensor:
    """Return [B, K, *one] from that or from [B, *one]."""
    if values.shape == (rows, *one):
        return values[:, None]
    has_steps = values.ndim == len(one) + 2 and values.shape[1] > 0
    if has_steps and values.shape[0] == rows and values.shape[2:] == one:
        return values
    ending = "".join(f", {size}" for size in one)
    raise OnavError(
        f"{owner} must be [B{ending}] or [B, K{ending}]. For B = {rows}, they are "
        f"{list(values.shape)}."
    )


def blank_step(pipeline: Pipeline) -> Arrays:
    """Return the inputs of a first step in which all is zero, [1, ...] each."""
    streams = {name: pipeline.streams[name] for name in pipeline.inputs}
    blank = {name: np.zeros((1, *each.shape), each.dtype) for name, each in streams.items()}
    return blank | {"index": np.zeros(1, np.int64)}


@torch.no_grad()
def first_proposal(policy: BasePolicy, pipeline: Pipeline, options: Mapping[str, Any]) -> Proposal:
    """Try a policy on a blank step, which shows the form of its proposals and any fault in it."""
    device = next(policy.parameters()).device
    steps = collate([blank_step(pipeline)], [""]).to(device).steps
    return propose(policy, steps, policy.initial_memory(1), options)
