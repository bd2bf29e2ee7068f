"""Faster ways to train on a GPU, applied from outside the model.

Each is first compared with the plain way, on this device. If it fails or differs, it is not used.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from onav.policies.base import BasePolicy
from onav.policies.kernels.attention import attention, jagged_attention
from onav.policies.kernels.replay import ReplayedStep, generator_of
from onav.policies.kernels.switch import packed_attention
from onav.policies.memories.rim import RIM
from onav.policies.memories.transformer import Transformer
from onav.spec.recipe import Recipe
from onav.support.errors import OnavError, log, reason_of

_TOLERANCES = {False: 5e-3, True: 5e-2}
"""The key says whether it is bf16. Float32's tolerance leaves room for TF32."""
_PROBE_LENGTHS = (70, 33, 2, 1)


def attention_without_plans() -> AbstractContextManager[Any]:
    """Rule out cuDNN's attention, which torch prefers on H100s. It plans each new length."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others)


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the length of their difference over that of `expected`, each taken as one vector."""
    difference = _as_vector(found) - _as_vector(expected)
    return float((difference.norm() / _as_vector(expected).norm()).nan_to_num(torch.inf))


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten().float().cpu() for each in tensors])


def can_replay_steps(policy: BasePolicy, recipe: Recipe) -> bool:
    return isinstance(policy, RIM) and not recipe.compile


def can_pack_attention(policy: BasePolicy) -> bool:
    return isinstance(policy, Transformer) and policy.slopes is None


def _require_same(
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    bf16: bool,
) -> None:
    """Require the same outputs and gradients, when both draw the same random numbers."""
    device = inputs[0].device
    upstream = torch.randn_like(inputs[0])
    state = generator_of(device).get_state()
    results = []
    for way in (fast, plain):
        generator_of(device).set_state(state)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            output = way(*inputs)
        found = torch.autograd.grad(output, [*inputs, *weights], upstream.to(output.dtype))
        of_inputs = found[: len(inputs)]
        of_weights = found[len(inputs) :] or [output]
        results.append([[output], of_inputs, of_weights])
    error = max(map(relative_error, *results))
    if error > _TOLERANCES[bf16]:
        raise OnavError(f"its results differ from the plain ones by {error:.1%}")


class _Read(nn.Module):
    """RIM's time step as a module, whatever has been put in its place on the policy."""

    def __init__(self, policy: RIM) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, x: Tensor, position: Tensor | None = None) -> Tensor:
        return type(self.policy).read(self.policy, x, position)


@contextmanager
def replaying_steps(policy: BasePolicy, recipe: Recipe, bf16: bool) -> Iterator[None]:
    """Run RIM's time step as CUDA graphs in training."""
    if not can_replay_steps(policy, recipe):
        raise OnavError("it is for RIM, without compile")
    assert isinstance(policy, RIM)
    like = next(policy.parameters())
    plain = _Read(policy)
    queries = 1 if recipe.auxiliary.view else 0
    shape = (policy.cell_count + 1 + queries, policy.width)

    def examples(rows: int) -> list[Tensor]:
        count = 2 if policy.recalls_pose else 1
        return [like.new_empty(rows, *shape).normal_().requires_grad_() for _ in range(count)]

    replayed = ReplayedStep(plain, examples(1), recipe.batch_size, bf16)
    for rows in replayed.sizes:
        _require_same(replayed.begin(), plain, examples(rows), replayed.weights, bf16)
    step = None

    def begin_pass(*_: Any) -> None:
        nonlocal step
        step = replayed.begin() if policy.training and torch.is_grad_enabled() else None

    def read(x: Tensor, position: Tensor | None, *options: Any) -> Tensor:
        if step is None or x.shape[1:] != shape or len(x) > replayed.sizes[-1]:
            return type(policy).read(policy, x, position, *options)
        return step(x) if position is None else step(x, position)

    with policy.register_forward_pre_hook(begin_pass):
        vars(policy)["read"] = read
        try:
            yield
        finally:
            del vars(policy)["read"]


@contextmanager
def packing_attention(policy: BasePolicy, recipe: Recipe, bf16: bool) -> Iterator[None]:
    """Let a transformer attend within episodes that are packed end to end, with no padding."""
    like = next(policy.parameters())
    if not (can_pack_attention(policy) and like.is_cuda):
        raise OnavError("it is for a Transformer without recency, on a GPU")
    assert isinstance(policy, Transformer)
    heads = policy.head_count
    shape = (sum(_PROBE_LENGTHS), policy.width)

    def plain(*packed: Tensor) -> Tensor:
        episodes = zip(*(x[None].split(_PROBE_LENGTHS, dim=1) for x in packed), strict=True)
        return torch.cat([attention(q, k, v, heads, 0, causal=True)[0] for q, k, v in episodes])

    inputs = [like.new_empty(shape).normal_().requires_grad_() for _ in range(3)]
    fast = partial(jagged_attention, _PROBE_LENGTHS, heads=heads, dropout=0)
    _require_same(fast, plain, inputs, [], bf16)
    with packed_attention():
        yield


PATHS: dict[str, Callable[[BasePolicy, Recipe, bool], AbstractContextManager[None]]] = {
    "cuda_graphs": replaying_steps,
    "packed_attention": packing_attention,
}
"""Each is named by the recipe's setting that asks for it."""


@contextmanager
def gpu_paths(
    policy: BasePolicy, recipe: Recipe, device: torch.device, bf16: bool
) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(attention_without_plans())
        for name, path in PATHS.items():
            if not getattr(recipe, name):
                continue
            try:
                stack.enter_context(path(policy.to(device), recipe, bf16))
            except (OnavError, RuntimeError) as error:
                log.warning(f"Training goes on without {name}: {reason_of(error)}.")
        yield
