"""Scaled dot-product attention: the plain reference, and the multi-head layer on the fused kernel."""

import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.errors import ModalignError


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
