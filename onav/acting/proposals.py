"""Asking a policy what to do, in one form whichever it answers in."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args

import numpy as np
import torch

from onav.data.batch import Steps
from onav.data.collator import collate
from onav.data.pipeline import Pipeline
from onav.policies.base import BasePolicy, Memory, Proposal, fresh_memory, is_memory
from onav.spec.actions import Action
from onav.spec.streams import NOISE, Arrays
from onav.support.errors import OnavError

Kind = Literal["logits", "actions", "waypoints", "velocities"]


class PolicyStep:
    """One step of a policy in several lanes. It keeps each lane's memory between steps."""

    def __init__(self, policy: BasePolicy, lanes: int, options: Mapping[str, Any]) -> None:
        self.device = next(policy.parameters()).device
        self._policy = policy
        self._lanes = lanes
        self._options = options
        self._set_aside: dict[int, Memory] = {}
        self.kind: Kind = "logits"
        """What its last step proposed."""
        with torch.no_grad():
            self._fresh = fresh_memory(policy, 1)
            self.memory = tuple(part.repeat_interleave(lanes, dim=0) for part in self._fresh)

    def clear(self, lane: int) -> None:
        """Give a lane the memory with which an episode starts."""
        self._set_aside.pop(lane, None)
        for part, fresh in zip(self.memory, self._fresh, strict=True):
            part[lane] = fresh[0]

    def __call__(self, steps: Steps, waiting: Collection[int] = ()) -> torch.Tensor:
        """Return each lane's proposal, as `proposed` does.

        The `waiting` lanes keep their memory, and their rows of the result mean nothing.
        """
        self._protect(waiting)
        return self._advance(steps)

    def _protect(self, waiting: Collection[int]) -> None:
        """Set a lane's memory aside when it begins to wait, and put it back when it goes on.

        A policy steps every row, and may write its memory in place.
        """
        for lane in range(self._lanes):
            if lane in waiting and lane not in self._set_aside:
                self._set_aside[lane] = tuple(part[lane].clone() for part in self.memory)
            elif lane not in waiting and lane in self._set_aside:
                for part, kept in zip(self.memory, self._set_aside.pop(lane), strict=True):
                    part[lane] = kept

    def _advance(self, steps: Steps) -> torch.Tensor:
        proposal = propose(self._policy, steps, self.memory, self._options)
        self.kind = kind_of(proposal)
        # What the policy returns may be views of its memory, so all is copied before that changes.
        chosen = proposed(proposal).clone()
        pairs = zip(self.memory, proposal.memory, strict=True)
        updates = [(part, updated.clone()) for part, updated in pairs if updated is not part]
        for part, updated in updates:
            part.copy_(updated)
        return chosen


def propose(
    policy: BasePolicy, steps: Steps, memory: Memory, options: Mapping[str, Any]
) -> Proposal:
    """Return a checked proposal. Its logits or actions have an axis of steps."""
    backbones = policy.backbones
    if backbones:
        steps = backbones(steps)
    proposal = policy.choose_actions(steps, memory, **options)

    owner = f"{type(policy).__name__}.choose_actions"
    if not isinstance(proposal, Proposal) or len(_kinds_in(proposal)) != 1:
        raise OnavError(
            f"{owner} must return a Proposal with either logits or actions, or else with waypoints "
            "or velocities."
        )
    values = getattr(proposal, kind_of(proposal))
    if not isinstance(values, torch.Tensor):
        raise OnavError(f"{owner} must propose a tensor, not {type(values).__name__}.")
    if policy.proposes_actions != (proposal.logits is None):
        raise OnavError(
            f"Set proposes_actions to {not policy.proposes_actions} in the class that defines "
            f"{owner}, or in its head. It says whether proposals hold actions and not logits."
        )
    if _layout_of(proposal.memory) != _layout_of(memory):
        raise OnavError(
            f"{owner} must return the memory after the step, as a tuple of tensors whose shapes "
            f"and kinds never change. It was given {_layout_of(memory)}, and gave "
            f"{_layout_of(proposal.memory)}."
        )
    rows = len(steps.lengths)
    if proposal.logits is not None:
        logits = _with_steps(proposal.logits, rows, (len(Action),), f"The logits of {owner}")
        return proposal._replace(logits=logits)
    if proposal.actions is None:
        return _checked_motion(proposal, rows, owner)
    if proposal.actions.is_floating_point():
        raise OnavError(f"The actions of {owner} must be integers. Give scores as its logits.")
    actions = _with_steps(proposal.actions, rows, (), f"The actions of {owner}")
    return proposal._replace(actions=actions.long())


def _checked_motion(proposal: Proposal, rows: int, owner: str) -> Proposal:
    kind = kind_of(proposal)
    values = _with_steps(getattr(proposal, kind), rows, (3,), f"The {kind} of {owner}")
    if kind == "velocities" and values.shape[1] > 1:
        raise OnavError(f"The velocities of {owner} must be [B, 3], for one velocity each.")
    stop = proposal.stop
    if not isinstance(stop, torch.Tensor) or stop.dtype != torch.bool or stop.shape != (rows,):
        raise OnavError(f"Beside {kind}, {owner} must give `stop`, as a tensor of bool [B].")
    checked: dict[str, Any] = {kind: values.float()}
    return proposal._replace(**checked)


def _layout_of(memory: Memory) -> str:
    if not is_memory(memory):
        return "something else"
    kinds = {True: "floats", False: "integers"}
    parts = [f"{list(part.shape)} {kinds[part.is_floating_point()]}" for part in memory]
    return f"({', '.join(parts)})"


def _kinds_in(proposal: Proposal) -> list[Kind]:
    return [kind for kind in get_args(Kind) if getattr(proposal, kind) is not None]


def kind_of(proposal: Proposal) -> Kind:
    return _kinds_in(proposal)[0]


def proposed(proposal: Proposal) -> torch.Tensor:
    """Return a checked proposal as one tensor: logits [B, K, 6], actions [B, K], or else [B, K, 4].

    The last is waypoints or velocities, and a column that is 1 if the episode is to stop.
    """
    kind = kind_of(proposal)
    values: torch.Tensor = getattr(proposal, kind)
    if kind in ("logits", "actions"):
        return values
    assert proposal.stop is not None
    stop = proposal.stop.float()[:, None, None].expand(-1, values.shape[1], 1)
    return torch.cat([values, stop], dim=2)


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
        f"{list(values.shape)}. K must be at least 1."
    )


def blank_step(pipeline: Pipeline, policy: BasePolicy) -> Arrays:
    """Return the inputs of a first step in which all is zero, [1, ...] each."""
    streams = {name: pipeline.streams[name] for name in pipeline.inputs}
    blank = {name: np.zeros((1, *each.shape), each.dtype) for name, each in streams.items()}
    if policy.noise_shape:
        blank[NOISE] = np.zeros((1, *policy.noise_shape), np.float32)
    return blank | {"index": np.zeros(1, np.int64)}


def require_discrete_proposals(policy: BasePolicy, pipeline: Pipeline, recorder: str) -> None:
    """Refuse a policy whose proposals cannot be carried out by the six actions."""
    if first_proposal(policy, pipeline, policy.acting_options({})).velocities is not None:
        raise OnavError(f"{recorder} records discrete actions, and this policy gives velocities.")


@torch.no_grad()
def first_proposal(policy: BasePolicy, pipeline: Pipeline, options: Mapping[str, Any]) -> Proposal:
    """Try a policy on a blank step, which shows the form of its proposals and any fault in it."""
    device = next(policy.parameters()).device
    steps = collate([blank_step(pipeline, policy)], [""]).to(device).steps
    return propose(policy, steps, fresh_memory(policy, 1), options)
