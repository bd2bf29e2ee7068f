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
    """Return a function that replays `work` as a CUDA graph.

    `work` must leave its results in tensors that already exist, so that graphs can share a `pool`.
    """
    if device.type != "cuda":
        return work
    with torch.cuda.device(device):
        aside = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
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
        device = examples[0].device
        self._step = step
        self._generator = generator_of(device)
        self._inputs = [each.new_zeros(rows, *each.shape[1:]) for each in examples]
        self._to_inputs = [torch.zeros_like(each) for each in self._inputs]
        self._output = torch.zeros_like(self._inputs[0])
        self._from_output = torch.zeros_like(self._inputs[0])
        self._forward = captured(self._work_forward, device, step.pool)
        self._backward = captured(self._work_backward, device, step.pool)

    def _work_forward(self) -> None:
        self._output.copy_(self._step.compute(self._inputs)[0].detach())

    def _work_backward(self) -> None:
        output, leaves = self._step.compute(self._inputs)
        found = torch.autograd.grad(output, leaves, self._from_output.to(output.dtype))
        torch._foreach_copy_(self._to_inputs, found[: len(self._inputs)])
        torch._foreach_add_(self._step.sums, found[len(self._inputs) :])

    def _fill(self, inputs: Sequence[Tensor]) -> int:
        """Copy the inputs in, and count their rows. Rows never mix, so later ones may be stale."""
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer[: len(given)] = given
        return len(inputs[0])

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the output, and the state that the generator had before it."""
        rows = self._fill(inputs)
        state = self._generator.get_state()
        self._forward()
        return self._output[:rows].clone(), state

    def backward(self, inputs: Sequence[Tensor], state: Tensor, gradient: Tensor) -> list[Tensor]:
        rows = self._fill(inputs)
        self._from_output[:rows] = gradient
        self._from_output[rows:] = 0
        present = self._generator.get_state()
        self._generator.set_state(state)
        self._backward()
        self._generator.set_state(present)
        return [each[:rows].clone() for each in self._to_inputs]


class _Replay(torch.autograd.Function):
    """One time step, which leaves its weights' gradients to `_HandOver`."""

    @staticmethod
    def forward(ctx: Any, shape: _Shape, dependency: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.shape = shape
        output, ctx.state = shape.forward(inputs)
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
    """Trains `module`, whose output has the shape of its first input, and whose rows never mix.

    The module must be on its device and in training mode, and must stay on that device.
    """

    def __init__(
        self, module: nn.Module, examples: Sequence[Tensor], most_rows: int, bf16: bool
    ) -> None:
        self._module = module
        self._bf16 = bf16
        self._weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        output, leaves = self.compute(examples)
        found = torch.autograd.grad(output.sum(), leaves[len(examples) :], allow_unused=True)
        used = zip(self._weights.items(), found, strict=True)
        self._weights = {name: p for (name, p), gradient in used if gradient is not None}
        self.sums = [torch.zeros_like(weight) for weight in self._weights.values()]
        self.pool = torch.cuda.graph_pool_handle() if examples[0].is_cuda else None
        self.sizes = [2**power for power in range((most_rows - 1).bit_length() + 1)]
        """These are the shapes' numbers of rows."""
        self._shapes = [_Shape(self, rows, examples) for rows in self.sizes]
        torch._foreach_zero_(self.sums)  # Warming up has added to them.

    @property
    def weights(self) -> list[Tensor]:
        return list(self._weights.values())

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the inputs and weights that it was made from.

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
        """Return the step for one pass through the recurrence. It takes up to `sizes[-1]` rows."""
        dependency = _HandOver.apply(self.sums, *self.weights)

        def step(*inputs: Tensor) -> Tensor:
            shape = self._shapes[(len(inputs[0]) - 1).bit_length()]
            output: Tensor = _Replay.apply(shape, dependency, *inputs)
            return output

        return step
