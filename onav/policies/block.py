"""The transformer block that the causal transformer and RIM share."""

import math
from collections.abc import Callable

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.kernels.dropout import Dropout, drop, has_fast_dropout
from onav.support.errors import OnavError

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values [..., D] to what each query reads [..., D]."""
ApplyLinear = Callable[[nn.Linear, Tensor], Tensor]


def plain_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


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
        # With dropout, torch's CPU kernel gives way to this same formula with its dear masks.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)  # [B, heads, T, T]
        if causal:
            bias = scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
        if bias is not None:
            scores.add_(bias)
        return merge_heads(drop(scores.softmax(-1), dropout) @ value)
    bias = None if bias is None else bias.to(query.dtype)
    return merge_heads(F.scaled_dot_product_attention(query, key, value, bias, dropout, causal))


class Block(nn.Module):
    """Post-norm, with GELU."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise OnavError(f"policy.width {width} must be a multiple of policy.heads {heads}.")
        self.query_key = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, feedforward)
        self.contract = nn.Linear(feedforward, width)
        self.feedforward_norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        attend: Attend,
        position: Tensor | None = None,
        linear: ApplyLinear = plain_linear,
    ) -> Tensor:
        """`x` is [..., D]. `position`, of the same shape, is added to queries and keys only."""
        query, key = linear(self.query_key, x if position is None else x + position).chunk(2, -1)
        read = attend(query, key, linear(self.value, x))
        x = self.attention_norm(x + self.dropout(linear(self.output, read)))
        hidden = self.dropout(F.gelu(linear(self.expand, x)))
        return self.feedforward_norm(x + self.dropout(linear(self.contract, hidden)))
