"""A few latents attending to many tokens."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.encoders.layers import masked_softmax


class CrossAttention(nn.Module):
    """Multi-head attention over the tokens of several modalities at once.

    Projecting N tokens to keys and values would be most of the work. Since q·(Wx) = (Wᵀq)·x and
    Σ a(Wx) = W(Σ ax), the same result comes from applying both projections on the latents' side,
    and the tokens are only ever read.
    """

    def __init__(self, input_dims: Mapping[str, int], width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.keys = nn.ModuleDict(
            {name: nn.Linear(dim, width, bias=False) for name, dim in input_dims.items()}
        )
        self.values = nn.ModuleDict(
            {name: nn.Linear(dim, width, bias=False) for name, dim in input_dims.items()}
        )
        self.output = nn.Linear(width, width)

    def forward(self, latents: Tensor, inputs: Mapping[str, Tokens]) -> tuple[Tensor, Tensor]:
        """latents [B or 1, K, width] -> output [B, K, width], weights [B, H, K, all tokens]."""
        queries = self.query(latents).unflatten(-1, (self.heads, -1))
        queries = queries / math.sqrt(queries.shape[-1])
        scores = []
        for name, tokens in inputs.items():
            folded = torch.einsum("bkhe,hed->bhkd", queries, self._by_head(self.keys[name])).flatten(1, 2)
            scores.append(folded.expand(tokens.values.shape[0], -1, -1) @ tokens.values.mT)
        mask = torch.cat([tokens.mask for tokens in inputs.values()], 1)
        padded = torch.compiler.is_exporting() or not mask.all()
        weights = masked_softmax(torch.cat(scores, -1), mask[:, None] if padded else None)

        mixed, start = [], 0
        for name, tokens in inputs.items():
            count = tokens.values.shape[1]
            read = (weights.narrow(-1, start, count) @ tokens.values).unflatten(1, (self.heads, -1))
            mixed.append(torch.einsum("bhkd,hed->bkhe", read, self._by_head(self.values[name])).flatten(2))
            start += count
        return self.output(sum(mixed[1:], mixed[0])), weights.unflatten(1, (self.heads, -1))

    def _by_head(self, projection: nn.Module) -> Tensor:
        return projection.get_parameter("weight").unflatten(0, (self.heads, -1))
