"""What training minimises: a policy's own losses and any auxiliary ones, weighted and summed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onav.data.batch import Batch, Steps
from onav.data.plan import time_chunks
from onav.policies.base import BasePolicy, Losses, Memory, fresh_memory, is_memory
from onav.policies.losses.loss import Loss
from onav.support.errors import OnavError

T = TypeVar("T")


class Sums(NamedTuple):
    """The sums over any partition of a global batch add up to those of the whole."""

    losses: Tensor
    """Each loss, summed over demonstrations, in the order of `Objective.loss_weights`."""
    tally: Tensor
    """What the policy's `step_metric` counted."""


class Objective(nn.Module):
    """A policy with the heads of its auxiliary losses. A checkpoint holds this module's weights."""

    def __init__(
        self,
        policy: BasePolicy,
        budget: int,
        losses: Mapping[str, tuple[Loss, float]] | None = None,
    ) -> None:
        """`budget` is the most steps whose activations are held. `losses` come with weights."""
        super().__init__()
        losses = losses or {}
        _require_loss_names(policy, losses)
        self.policy = policy
        self.budget = budget
        self.loss_names = self._names_of_own_losses()
        self.auxiliary = [loss for loss, _ in losses.values()]
        self.heads = nn.ModuleList(self.auxiliary)
        self.loss_weights = {f"{name}_loss": 1.0 for name in self.loss_names}
        self.loss_weights |= {f"{name}_loss": weight for name, (_, weight) in losses.items()}

    def _names_of_own_losses(self) -> Sequence[str]:
        return self.policy.loss_names

    def _compute_loss(self, span: Batch, memory: Memory) -> Losses:
        return self.policy.compute_loss(span, memory)

    def forward(self, batch: Batch) -> Sums:
        if backbones := self.policy.backbones:  # They run once, however the pass is cut in time.
            batch = replace(batch, steps=backbones(batch.steps))
        if not self.policy.recurrent:
            is_too_long = sum(batch.steps.lengths) > self.budget and torch.is_grad_enabled()
            with _checkpointing(self.policy.separable_layers() if is_too_long else ()):
                sums, _ = self._sum_span(batch, batch, ())
            return sums

        lengths = batch.steps.lengths
        memory = fresh_memory(self.policy, len(lengths))
        spans = []
        for rows, start, stop in time_chunks(lengths, self.budget):
            span = batch.chunk(rows, start, stop)
            memory = tuple(part[:rows] for part in memory)
            # Every span but the last is computed again in the backward pass.
            if stop < lengths[0] and torch.is_grad_enabled():
                sums, memory = _checkpointed(self._sum_span, span, batch, memory)
            else:
                sums, memory = self._sum_span(span, batch, memory)
            spans.append(sums)
        losses = torch.stack([sums.losses for sums in spans]).sum(0)
        tally = torch.stack([sums.tally for sums in spans]).sum(0)
        return Sums(losses, tally)

    def weighted(self, losses: Tensor) -> Tensor:
        """Return the weighted sum of `Sums.losses`."""
        pairs = zip(losses, self.loss_weights.values(), strict=True)
        return torch.stack([loss * weight for loss, weight in pairs]).sum()

    def losses_at_steps(self, spans: Sequence[Batch]) -> Tensor:
        """Return the policy's own losses [L, T] over consecutive spans of one demonstration."""
        owner = type(self.policy).__name__
        backbones = self.policy.backbones
        memory = fresh_memory(self.policy, 1) if self.policy.recurrent else ()
        losses = []
        for span in spans:
            if backbones:
                span = replace(span, steps=backbones(span.steps))
            own = self._own_losses(span, memory)
            values = _in_order_of_names(own, self.loss_names, owner)
            losses.append(torch.stack([_at_real_steps(each, span.steps, owner) for each in values]))
            memory = own.memory if self.policy.recurrent else ()
        return torch.cat(losses, dim=1)

    def _own_losses(self, span: Batch, memory: Memory) -> Losses:
        """Call the policy's `compute_loss`, and refuse a result of another form."""
        own = self._compute_loss(span, memory)
        owner = type(self.policy).__name__
        if not isinstance(own, Losses):
            raise OnavError(f"{owner}.compute_loss must return Losses(values, memory).")
        is_whole_memory = is_memory(own.memory) and len(own.memory) == len(memory)
        if self.policy.recurrent and not is_whole_memory:
            raise OnavError(
                f"{owner}.compute_loss must return the memory after the last step, as a tuple of "
                f"{len(memory)} tensor(s) like that of initial_memory. A policy that attends to "
                "earlier steps sets `recurrent = False` instead."
            )
        return own

    def _sum_span(self, span: Batch, whole: Batch, memory: Memory) -> tuple[Sums, Memory]:
        """Return the sums over one span of time of `whole`, and the memory after it."""
        for loss in self.auxiliary:
            span = replace(span, steps=loss.prepare_steps(span))
        steps = span.steps
        targets = span.packed_targets
        owner = type(self.policy).__name__

        own = self._own_losses(span, memory)
        sums = []
        for values in _in_order_of_names(own, self.loss_names, owner):
            sums.append((_at_real_steps(values, steps, owner) * targets["weights"]).sum())
        if self.auxiliary and own.output is None:
            raise OnavError(f"{owner}.compute_loss must pass on the `output` for auxiliary losses.")
        for loss in self.auxiliary:
            values = loss(*loss.forward_arguments(own.output, span, whole))
            values = _at_real_steps(values, steps, type(loss).__name__)
            sums.append((values * targets["shares"]).sum())

        metric = self.policy.step_metric
        if own.guesses is None:
            tally = torch.zeros(metric.size, device=steps.gps.device)
        else:
            guesses = own.guesses
            if guesses.ndim <= 2:  # Those of waypoints have further axes, and are never padded.
                guesses = _at_real_steps(guesses, steps, owner)
            tally = metric.tally(guesses, targets)
        return Sums(torch.stack(sums), tally), own.memory


def _require_loss_names(policy: BasePolicy, auxiliary: Mapping[str, object]) -> None:
    names = [*policy.loss_names, *auxiliary, "total"]
    if names[0] != "action" or len(set(names)) < len(names):
        raise OnavError(
            f"The loss_names of {type(policy).__name__} must begin with action, and differ from "
            f"each other, from total and from the recipe's losses. They are {policy.loss_names}."
        )


def _in_order_of_names(losses: Losses, names: Sequence[str], owner: str) -> list[Tensor]:
    """Return the values of what `compute_loss` gave, after checking that they are as declared."""
    values = losses.values
    if not isinstance(values, Mapping):
        values = {"action": values}
    if values.keys() != set(names):
        raise OnavError(
            f"{owner} gave the losses {', '.join(values)}, and its loss_names are "
            f"{', '.join(names)}. List each loss there."
        )
    return [values[name] for name in names]


def _at_real_steps(values: Tensor, steps: Steps, owner: str) -> Tensor:
    """Return [N] from a value for each step, whether that is padded or not."""
    padded = (len(steps.lengths), steps.lengths[0])
    if values.shape == padded:
        return steps.pack(values)
    if values.shape != (sum(steps.lengths),):
        raise OnavError(
            f"{owner} must give a value for each of {sum(steps.lengths)} steps, not a tensor of "
            f"shape {list(values.shape)}. Do not reduce it over steps."
        )
    return values


@contextmanager
def _checkpointing(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Let layers keep only their inputs, and compute all else again in the backward pass."""
    for layer in layers:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _checkpointed(function: Callable[..., T], span: Batch, *arguments: object) -> T:
    """Call `function` under activation checkpointing, with the same dropout masks both times.

    torch restores a GPU's generator only if it finds a tensor on that GPU among the arguments,
    and it does not look inside a Batch.
    """
    marker = torch.empty(0, device=span.steps.gps.device)
    return checkpoint(lambda _: function(span, *arguments), marker, use_reentrant=False)
