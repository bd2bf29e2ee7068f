"""`--strategy fsdp`: each rank holds a slice of every weight, its gradient and its moments.

Ranks meet whenever a layer's weights are gathered. So all must make equally many passes, which the
loader sees to, and must reduce the same gradients, which `Sharding` does.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from onav.training.launch.watchdog import mark_meeting
from onav.training.objective import Objective, Sums


class Sharding:
    """Shards an objective in place, with torch's FSDP2.

    Each of the policy's `separable_layers` is gathered by itself, and all other weights together.
    A weight that is a single number cannot be cut, so every rank keeps it.
    """

    def __init__(self, objective: Objective, mesh: DeviceMesh, device: torch.device) -> None:
        self._objective = objective
        self._device = device
        layers = objective.policy.separable_layers()
        # Holding the weights themselves would keep each whole on the device until all are sharded.
        in_layers = {id(weight) for layer in layers for weight in layer.parameters()}
        self._outer_names = [
            name
            for name, weight in objective.named_parameters()
            if weight.requires_grad and (id(weight) not in in_layers or weight.ndim == 0)
        ]
        self._used: set[str] = set()

        numbers = {weight for weight in objective.parameters() if weight.ndim == 0}
        for weight in objective.parameters():
            weight.data = weight.data.contiguous()
        objective.register_forward_hook(self._use_every_weight)
        for module in (*layers, objective):
            fully_shard(module, mesh=mesh, ignored_params=numbers)
            module.register_forward_pre_hook(lambda *_: mark_meeting(), prepend=True)
        register_fsdp_forward_method(objective, "losses_at_steps")

    def _use_every_weight(self, objective: nn.Module, _: Any, sums: Sums) -> Sums:
        """Give a gradient of zero to the weights that a pass left out, and note those it used."""
        if not sums.losses.requires_grad:
            return sums
        reached = _weights_behind(sums.losses)
        weights = {name: objective.get_parameter(name) for name in self._outer_names}
        self._used |= {name for name, weight in weights.items() if weight in reached}
        zeros = [weight.flatten()[:0].sum() for weight in weights.values() if weight not in reached]
        return sums._replace(losses=sum(zeros, sums.losses))

    def finish_gradients(self) -> None:
        """Leave the gradients as DDP would. A weight that no rank has used has none."""
        flags = [float(name in self._used) for name in self._outer_names]
        users = torch.tensor(flags, device=self._device)
        self._used.clear()
        dist.all_reduce(users)
        for name, count in zip(self._outer_names, users.tolist(), strict=True):
            weight = self._objective.get_parameter(name)
            if not count:
                weight.grad = None
            elif weight.grad is not None and not isinstance(weight, DTensor):
                dist.all_reduce(weight.grad.div_(dist.get_world_size()))


def _weights_behind(result: Tensor) -> set[Tensor]:
    """Return the weights that a backward pass from `result` will reach."""
    nodes = {result.grad_fn}
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                waiting.append(node)
    return {node.variable for node in nodes if hasattr(node, "variable")}  # type: ignore[union-attr]


def clip_gradients(weights: Iterable[Tensor], limit: float) -> Tensor:
    """Scale all gradients down to a joint norm of at most `limit`, and return the norm they had."""
    weights = [weight for weight in weights if weight.grad is not None]
    sharded: list[Tensor] = [weight for weight in weights if isinstance(weight, DTensor)]
    if not sharded:
        return torch.nn.utils.clip_grad_norm_(weights, limit)
    kinds = [sharded, [weight for weight in weights if not isinstance(weight, DTensor)]]
    norms = [whole(get_total_norm([each.grad for each in kind])) for kind in kinds if kind]  # type: ignore[misc]
    norm: Tensor = torch.stack(norms).norm()
    for kind in kinds:
        clip_grads_with_norm_(kind, limit, norm)
    return norm


def whole(tensor: Tensor) -> Tensor:
    """Return a tensor with all its slices. If it is sharded, every rank must ask together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sliced_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """Return this rank's slice of a tensor that every rank has, if `weight` is sharded."""
    if not isinstance(weight, DTensor):
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


def gathered_on_first_rank(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return whole weights on rank 0's CPU, and nothing elsewhere. A device holds one at a time."""
    gathered = {}
    for name, weight in weights.items():
        tensor = whole(weight)
        if dist.get_rank() == 0:
            gathered[name] = tensor.cpu()
    return gathered


def most_on_any_rank(count: int, device: torch.device) -> int:
    most = torch.tensor(count, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
