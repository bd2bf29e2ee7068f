"""Faster ways to train on a GPU, applied from outside the model after Lightning's set-up.

Each is first compared with the plain way, in the run's own process and precision, and with dropout.
If it fails or differs, it is not used.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onav.encoders.devices import is_gpu
from onav.policies.base import BasePolicy
from onav.policies.kernels.attention import attention, variable_length_attention
from onav.policies.kernels.switch import packed_attention
from onav.policies.memories.rim import RIM
from onav.policies.memories.transformer import Transformer
from onav.spec.recipe import Recipe
from onav.support.errors import OnavError, log, reason_of
from onav.training.graphs import SPAN, GraphedRecurrence, Unrolling

_TOLERANCES = {False: 5e-3, True: 5e-2}
"""The key says whether it is bf16. Float32's tolerance leaves room for TF32."""
_PROBE_LENGTHS = (150, 70, 33, 2, 1)
_PROBE_DROPOUT = 0.5
_WINDOWS_A_DEMONSTRATION = 2
"""Graphs have rows for so many. A span with more rows than that runs plainly."""


def attention_without_plans() -> AbstractContextManager[Any]:
    """Rule out cuDNN's attention, which torch prefers on H100s. It plans each new length."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others)


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the length of their difference over that of `expected`, each taken as one vector."""
    difference = _as_vector(found) - _as_vector(expected)
    return float((difference.norm() / _as_vector(expected).norm()).nan_to_num(torch.inf))


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten().float() for each in tensors])


def can_pack_attention(policy: BasePolicy) -> bool:
    return isinstance(policy, Transformer) and policy.slopes is None


def can_replay_steps(policy: BasePolicy) -> bool:
    return isinstance(policy, RIM) and type(policy).read is RIM.read


def _results(way: Callable[..., Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """Return the output and each argument's gradient, with the same random numbers every time."""
    torch.manual_seed(0)
    output = way(*arguments)
    output.backward(torch.randn_like(output))
    gradients = [each.grad for each in arguments if each.grad is not None]
    for argument in arguments:
        argument.grad = None
    return [output, *gradients]


def _require_small(error: float, bf16: bool, fault: str) -> None:
    if not error <= _TOLERANCES[bf16]:
        raise OnavError(f"{fault} by {error:.1%}")


def _require_same(
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    arguments: Sequence[Tensor],
    inputs: int,
    bf16: bool,
) -> None:
    """Require the same output and gradients. The arguments after the first `inputs` are weights."""
    found = _results(fast, arguments)
    expected = _results(plain, arguments)
    parts = [slice(place, place + 1) for place in range(1 + inputs)]
    if len(arguments) > inputs:
        parts.append(slice(1 + inputs, None))
    error = max(relative_error(found[part], expected[part]) for part in parts)
    _require_small(error, bf16, "its results differ from the plain ones")


@contextmanager
def replaying_steps(policy: BasePolicy, recipe: Recipe, bf16: bool) -> Iterator[None]:
    """Run RIM's recurrence as CUDA graphs in training."""
    assert isinstance(policy, RIM)
    tokens_a_step = 2 if recipe.auxiliary.view else 1
    within_budget = max(1, recipe.step_budget // SPAN)
    most_rows = min(_WINDOWS_A_DEMONSTRATION * recipe.batch_size, within_budget)
    graphed = GraphedRecurrence(policy, tokens_a_step, most_rows, bf16)

    # In two spans, the second would show any result of the first that it overwrites.
    arguments = graphed.example(graphed.row_counts[0], 2 * SPAN)
    fast, plain = (Unrolling(policy, way, bf16).with_weights for way in (graphed, policy.unroll))
    inputs = len(arguments) - len(list(policy.blocks.parameters()))
    _require_same(fast, plain, arguments, inputs, bf16)

    vars(policy)["unroll"] = graphed
    try:
        yield
    finally:
        del vars(policy)["unroll"]


@contextmanager
def packing_attention(policy: BasePolicy, recipe: Recipe, bf16: bool) -> Iterator[None]:
    """Let a transformer attend within episodes that are packed end to end, with no padding."""
    assert isinstance(policy, Transformer)
    if not bf16:  # In float32, torch's kernel may draw other dropout masks backwards.
        raise OnavError("it needs bf16")
    heads = policy.head_count
    like = next(policy.parameters()).bfloat16()
    shape = (sum(_PROBE_LENGTHS), policy.width)
    query, key, value = (like.new_empty(shape).normal_().requires_grad_() for _ in range(3))

    def plain(*packed: Tensor) -> Tensor:
        episodes = zip(*(x[None].split(_PROBE_LENGTHS, dim=1) for x in packed), strict=True)
        return torch.cat([attention(q, k, v, heads, 0, causal=True)[0] for q, k, v in episodes])

    fast = partial(variable_length_attention, _PROBE_LENGTHS, heads=heads, dropout=0)
    _require_same(fast, plain, (query, key, value), inputs=3, bf16=bf16)
    if policy.dropout:
        # What is read is linear in the values, so these sums are equal if the masks are.
        read = fast(query, key, value, dropout=_PROBE_DROPOUT)
        (gradient,) = torch.autograd.grad(read, value, read.detach())
        ratio = (gradient.float() * value.detach()).sum() / read.detach().float().square().sum()
        fault = "its backward pass draws other dropout masks, which changes a gradient"
        _require_small(abs(float(ratio) - 1), bf16, fault)
    with packed_attention():
        yield


class FasterPaths(Callback):
    """Compiles the policy, and puts it on the GPU's faster paths that the recipe asks for.

    Lightning's set-up frees cuBLAS's workspaces, so a graph from before it would use freed memory.
    """

    def __init__(
        self, policy: BasePolicy, recipe: Recipe, bf16: bool, has_callbacks: bool, stack: ExitStack
    ) -> None:
        """`has_callbacks` says that the user gave some. `stack` takes the paths off again."""
        self._policy = policy
        self._recipe = recipe
        self._bf16 = bf16
        self._has_callbacks = has_callbacks
        self._stack = stack
        self.left_out: dict[str, str] = {}
        """The reason for each path that failed its comparison."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recipe.compile:
            self._policy.compile_for_training()
        if not is_gpu(pl_module.device):
            return
        # A graph would keep the addresses of weights that sharding gathers anew for each pass.
        if not isinstance(trainer.strategy, ModelParallelStrategy) and self._wants_graphs():
            self._try("cuda_graphs", replaying_steps)
        if self._recipe.packed_attention and can_pack_attention(self._policy):
            self._try("packed_attention", packing_attention)

    def _wants_graphs(self) -> bool:
        """A graph repeats what it first saw, so by default it takes none of the user's code."""
        if self._recipe.cuda_graphs != "auto":
            return bool(self._recipe.cuda_graphs) and can_replay_steps(self._policy)
        if type(self._policy) is not RIM or self._recipe.kernels == "plain":
            return False
        if self._has_callbacks:
            log.info("If no callback changes RIM's layers, `cuda_graphs: true` will train faster.")
        return not self._has_callbacks

    def _try(
        self, name: str, path: Callable[[BasePolicy, Recipe, bool], AbstractContextManager[None]]
    ) -> None:
        weight = next(self._policy.parameters())
        try:
            # The comparison seeds the generators, and callbacks must find them as they were.
            with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
                self._stack.enter_context(path(self._policy, self._recipe, self._bf16))
        except (OnavError, RuntimeError) as error:
            self.left_out[name] = reason_of(error)
            log.warning(f"Training goes on without {name}: {reason_of(error)}.")
