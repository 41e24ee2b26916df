"""The transformer's parts: attention, position codes, the encoder layer and a stack of them."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.errors import ModalignError

POSITION_KINDS = ("sinusoidal", "learned", "none")


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Softmax over the last axis, among the places where `mask` is True."""
    if mask is not None:
        # The lowest finite score, not -inf, so that a row with no real place gives no NaN.
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    return scores.softmax(-1)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """query [..., K, D], key and value [..., N, D] -> output [..., K, D], weights [..., K, N].

    `mask` broadcasts to the weights, and is True where a query may attend.
    """
    weights = masked_softmax(query @ key.mT / math.sqrt(query.shape[-1]), mask)
    return weights @ value, weights


class SelfAttention(nn.Module):
    """Multi-head self-attention. Its weights have the names and layout of torch's own."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        if width % heads:
            raise ModalignError(f"A width of {width} does not divide among {heads} attention heads.")
        self.heads = heads
        self.dropout = dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def project(self, values: Tensor) -> tuple[Tensor, ...]:
        """[B, N, D] -> queries, keys and values, each [B, H, N, D / H]."""
        projected = F.linear(values, self.in_proj_weight, self.in_proj_bias)
        return projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, N, D] -> [B, N, D]. `mask` is [B, N] for padding, or [B or 1, N, N] for pairs."""
        if mask is not None:
            mask = mask[:, None, None] if mask.dim() == 2 else mask[:, None]
        query, key, value = self.project(values)
        dropout = self.dropout if self.training else 0.0
        if query.is_cpu and query.dtype == torch.bfloat16:  # There the kernel is 3 times as fast in float32.
            query, key, value = query.float(), key.float(), value.float()
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
            mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)
        return self.out_proj(mixed.transpose(1, 2).flatten(2).to(values.dtype))


def sinusoidal(length: int, width: int, longest_period: float = 10_000.0) -> Tensor:
    """[N, D]: sines and cosines, interleaved, of geometrically spaced frequencies."""
    frequencies = longest_period ** (-torch.arange(0, width, 2) / width)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]


def sinusoidal_grid(rows: int, columns: int, width: int) -> Tensor:
    """[rows * columns, D], row by row: half of the width codes the row, and half the column."""
    down = sinusoidal(rows, width // 2, longest_period=2.0 * rows)
    across = sinusoidal(columns, width - width // 2, longest_period=2.0 * columns)
    return torch.cat([down.repeat_interleave(columns, 0), across.repeat(rows, 1)], 1)


class Positions(nn.Module):
    """Adds a code to each token: the given sinusoids, a table learned from that start, or nothing."""

    def __init__(self, kind: str, sinusoids: Tensor) -> None:
        super().__init__()
        if kind not in POSITION_KINDS:
            raise ModalignError(f"Unknown positions {kind!r}. Choose from: {', '.join(POSITION_KINDS)}.")
        table = torch.zeros_like(sinusoids) if kind == "none" else sinusoids
        self.table = nn.Parameter(table) if kind == "learned" else nn.Buffer(table, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """[B, N, D] -> [B, N, D]."""
        return values + self.table[: values.shape[1]]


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
