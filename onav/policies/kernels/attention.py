"""Multi-head attention, for padded batches and for packed episodes."""

import math

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.kernels.dropout import drop, has_fast_dropout
from onav.policies.kernels.switch import use_fast_kernels


def split_heads(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "b t (h d) -> b h t d", h=heads)


def merge_heads(x: Tensor) -> Tensor:
    return rearrange(x, "b h t d -> b t (h d)")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    dropout: float,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """[B, T, D] in and out. `bias` is added to the scores, and is -inf where a key is hidden."""
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    if dropout and has_fast_dropout(query):
        # With dropout, torch's CPU kernel falls back to this formula too, but with slow masks.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)  # [B, heads, T, T]
        if causal:
            bias = scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
        if bias is not None:
            scores.add_(bias)
        return merge_heads(drop(scores.softmax(-1), dropout) @ value)
    bias = None if bias is None else bias.to(query.dtype)
    return merge_heads(F.scaled_dot_product_attention(query, key, value, bias, dropout, causal))


def causal_attention(
    steps: Steps,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    dropout: float,
    bias: Tensor | None = None,
) -> Tensor:
    """Packed [N, D] in and out. Any `bias` [1, heads, T, T] must hide later steps itself."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = None if bias is None else bias[..., : query.shape[1], : query.shape[1]]
        return attention(query, key, value, heads, dropout, own, causal=bias is None)

    if not (query.is_cpu and use_fast_kernels()):
        return steps.pack(attend(*map(steps.unpack, (query, key, value))))
    # On a CPU a call for each episode is cheaper than attending to padding.
    episodes = zip(
        *(x[None].split(list(steps.lengths), dim=1) for x in (query, key, value)), strict=True
    )
    return torch.cat([attend(*episode) for episode in episodes], dim=1)[0]
