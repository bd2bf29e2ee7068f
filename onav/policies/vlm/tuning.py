"""Which of a base model's weights learn, and which are therefore stored."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn

from onav.encoders.vlm.base_model import leave_out_of_state
from onav.support.errors import OnavError

Tune = Literal["lora", "language", "all"]


def add_lora(language_model: Any, rank: int, alpha: int, dropout: float) -> None:
    """Freeze a language model, and give each of its linear layers an adapter."""
    from peft import LoraConfig, inject_adapter_in_model

    linear = [name for name, each in language_model.named_modules() if isinstance(each, nn.Linear)]
    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=linear)
    inject_adapter_in_model(config, language_model)


def merged_weights(language_model: Any) -> dict[str, torch.Tensor]:
    """Add any adapters into their layers, and return the weights under the model's own names."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(language_model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            language_model.set_submodule(name, layer.get_base_layer())
    weights: dict[str, torch.Tensor] = language_model.state_dict()
    return weights


def freeze(policy: nn.Module, pretrained: Sequence[nn.Module], patterns: Sequence[str]) -> None:
    """Freeze those weights of the `pretrained` parts whose names in the policy match a pattern."""
    offered = {weight for part in pretrained for weight in part.parameters()}
    named = [pair for pair in policy.named_parameters(remove_duplicate=False) if pair[1] in offered]
    learning = [name for name, weight in named if weight.requires_grad]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in learning):
            raise OnavError(
                f"policy.keep_frozen: {pattern} matches no weight that would be tuned. They have "
                f"names such as {learning[0]} and {learning[-1]}, and * stands for anything."
            )
    for name, weight in named:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            weight.requires_grad_(False)


def store_only_what_learns(
    policy: nn.Module, pretrained: Sequence[nn.Module], frozen_dtype: torch.dtype
) -> None:
    """Give weights their types, and leave frozen ones and tied names out of the state."""
    offered = {weight for part in pretrained for weight in part.parameters()}
    for weight in offered:
        weight.data = weight.data.to(torch.float32 if weight.requires_grad else frozen_dtype)
    first_names = dict(policy.named_parameters())
    left_out = [
        name
        for name, weight in policy.named_parameters(remove_duplicate=False)
        if weight in offered and not (weight.requires_grad and name in first_names)
    ]
    leave_out_of_state(policy, left_out)
