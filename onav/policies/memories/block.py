"""The transformer block that the causal transformer and RIM share."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.kernels.dropout import Dropout
from onav.policies.kernels.linear import Linear
from onav.support import limits
from onav.support.errors import OnavError

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It takes queries, keys and values [..., D], and returns what each query reads [..., D]."""


class Block(nn.Module):
    """Attention and then an MLP with GELU, each followed by its norm."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        limits.HIDDEN_WIDTH.check(feedforward, "policy.feedforward")
        if width % heads:
            raise OnavError(f"policy.width {width} must be a multiple of policy.heads {heads}.")
        self.query_key = Linear(width, 2 * width)
        self.value = Linear(width, width)
        self.output = Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.expand = Linear(width, feedforward)
        self.contract = Linear(feedforward, width)
        self.feedforward_norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, attend: Attend, position: Tensor | None = None) -> Tensor:
        """`x` is [..., D]. `position`, of the same shape, is added to queries and keys only."""
        placed = x if position is None else x + position
        query, key = self.query_key(placed).chunk(2, -1)
        read = attend(query, key, self.value(x))
        x = self.attention_norm(x + self.dropout(self.output(read)))
        hidden = self.dropout(F.gelu(self.expand(x)))
        return self.feedforward_norm(x + self.dropout(self.contract(hidden)))
