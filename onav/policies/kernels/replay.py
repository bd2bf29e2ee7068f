"""A recurrence's time step at a few static shapes, so that a GPU can replay it as CUDA graphs.

A graph has one set of activations, and a recurrence needs a set for each step. So the backward
graph computes its step again, with the same dropout masks, and adds up the weights' gradients.
On the CPU the same functions are called on the same buffers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_WARM_UPS = 3


def captured(work: Callable[[], None], device: torch.device, pool: Any) -> Callable[[], None]:
    """`work` must leave its results in tensors that already exist, so graphs can share a `pool`."""
    if device.type != "cuda":
        return work
    with torch.cuda.device(device):
        aside, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            for _ in range(_WARM_UPS):
                work()
        torch.cuda.current_stream().wait_stream(aside)
        # Loader threads may pin memory meanwhile.
        with torch.cuda.graph(graph, pool, aside, capture_error_mode="thread_local"):
            work()
    return graph.replay


def generator_of(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


class _Shape:
    """The buffers and the two graphs for so many rows."""

    def __init__(self, step: "ReplayedStep", rows: int, examples: Sequence[Tensor]) -> None:
        self._step, self._generator = step, generator_of(examples[0].device)
        self._inputs = [each.new_zeros(rows, *each.shape[1:]) for each in examples]
        self._to_inputs = [torch.zeros_like(each) for each in self._inputs]
        self._output, self._from_output = (torch.zeros_like(self._inputs[0]) for _ in range(2))
        self._forward, self._backward = (
            captured(work, examples[0].device, step.pool)
            for work in (self._work_forward, self._work_backward)
        )

    def _work_forward(self) -> None:
        self._output.copy_(self._step.compute(self._inputs)[0].detach())

    def _work_backward(self) -> None:
        output, leaves = self._step.compute(self._inputs)
        found = torch.autograd.grad(output, leaves, self._from_output.to(output.dtype))
        torch._foreach_copy_(self._to_inputs, found[: len(self._inputs)])
        torch._foreach_add_(self._step.sums, found[len(self._inputs) :])

    def _fill(self, inputs: Sequence[Tensor]) -> int:
        """Rows never mix, so those beyond may keep what they had."""
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[: len(given)] = given
        return len(inputs[0])

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The output, and the state of the generator before it."""
        rows, state = self._fill(inputs), self._generator.get_state()
        self._forward()
        return self._output[:rows].clone(), state

    def backward(self, inputs: Sequence[Tensor], state: Tensor, gradient: Tensor) -> list[Tensor]:
        rows, present = self._fill(inputs), self._generator.get_state()
        self._from_output[:rows], self._from_output[rows:] = gradient, 0
        self._generator.set_state(state)
        self._backward()
        self._generator.set_state(present)
        return [each[:rows].clone() for each in self._to_inputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: _Shape, dependency: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.shape, (output, ctx.state) = shape, shape.forward(inputs)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.shape.backward(ctx.saved_tensors, ctx.state, gradients[0])


class _HandOver(torch.autograd.Function):
    """Every step depends on its empty output, so its backward runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, sums: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.sums = sums
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [each.clone() for each in ctx.sums]
        torch._foreach_zero_(ctx.sums)
        return None, *gradients


class ReplayedStep:
    """Trains `module`, whose output has the shape of its first input, and whose rows never mix."""

    def __init__(
        self, module: nn.Module, examples: Sequence[Tensor], most_rows: int, bf16: bool
    ) -> None:
        """The module must be on its device and in training mode, and must stay on that device."""
        self._module, self._bf16, device = module, bf16, examples[0].device
        self._weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        output, leaves = self.compute(examples)
        found = torch.autograd.grad(output.sum(), leaves[len(examples) :], allow_unused=True)
        used = zip(self._weights.items(), found, strict=True)
        self._weights = {name: p for (name, p), gradient in used if gradient is not None}
        self.sums = [torch.zeros_like(weight) for weight in self._weights.values()]
        self.pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.sizes = [2**power for power in range((most_rows - 1).bit_length() + 1)]
        """Of the shapes, in rows."""
        self._shapes = [_Shape(self, rows, examples) for rows in self.sizes]
        torch._foreach_zero_(self.sums)  # Warming up has added to them.

    @property
    def weights(self) -> list[Tensor]:
        return list(self._weights.values())

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The output, and the inputs and weights that it was made from.

        Those are aliases, so that neither DDP nor activation checkpointing notices this pass.
        """
        given = tuple(each.detach().requires_grad_() for each in inputs)
        weights = {name: p.detach().requires_grad_() for name, p in self._weights.items()}
        with (
            torch.enable_grad(),
            torch.autocast(given[0].device.type, torch.bfloat16, self._bf16, cache_enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            output = torch.func.functional_call(self._module, weights, given)
        return output, [*given, *weights.values()]

    def begin(self) -> Callable[..., Tensor]:
        """The step, for one pass through the recurrence. It takes at most `sizes[-1]` rows."""
        dependency = _HandOver.apply(self.sums, *self.weights)

        def step(*inputs: Tensor) -> Tensor:
            shape = self._shapes[(len(inputs[0]) - 1).bit_length()]
            output: Tensor = _Replay.apply(shape, dependency, *inputs)
            return output

        return step
