"""The transformer encoder layer, and a stack of them."""

import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders.attention import SelfAttention


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward network; each with dropout, a residual and LayerNorm.

    `norm_first` normalises before each block instead of after it. `gated` widens the first linear
    map to twice `dim_feedforward`, one half gating the other. Ungated, the layer loads the state
    of `torch.nn.TransformerEncoderLayer`.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = 0.1,
        *,
        norm_first: bool = False,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.gated = gated
        self.self_attn = SelfAttention(d_model, nhead, dropout)
        self.linear1 = nn.Linear(d_model, dim_feedforward * (2 if gated else 1))
        self.linear2 = nn.Linear(dim_feedforward, d_model)
        self.norm1 = nn.LayerNorm(d_model)
        self.norm2 = nn.LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, N, D] -> [B, N, D]. `mask` is True where attention may go: [B, N] or [B or 1, N, N]."""
        if self.norm_first:
            values = values + self.dropout(self.self_attn(self.norm1(values), mask))
            return values + self.dropout(self._feed_forward(self.norm2(values)))
        values = self.norm1(values + self.dropout(self.self_attn(values, mask)))
        return self.norm2(values + self.dropout(self._feed_forward(values)))

    def _feed_forward(self, values: Tensor) -> Tensor:
        hidden = self.linear1(values)
        if self.gated:
            gate, content = hidden.chunk(2, -1)
            return self.linear2(self.dropout(F.silu(gate) * content))
        return self.linear2(self.dropout(F.relu(hidden)))


class EncoderStack(nn.Module):
    """Identical layers in a row: by default six, post-norm."""

    def __init__(
        self,
        width: int,
        layers: int = 6,
        heads: int = 4,
        dropout: float = 0.1,
        norm_first: bool = False,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            EncoderLayer(width, heads, 4 * width, dropout, norm_first=norm_first, gated=gated)
            for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width) if norm_first else nn.Identity()

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, N, D] -> [B, N, D]."""
        for layer in self.layers:
            values = layer(values, mask)
        return self.final_norm(values)
