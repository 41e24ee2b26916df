"""From tokens to one embedding, the same way for every strategy."""

import torch
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.encoders.layers import masked_softmax


class Readout(nn.Module):
    """Attention pooling by one learned query, then a linear map."""

    def __init__(self, width: int, embedding_dim: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(width))
        self.output = nn.Linear(width, embedding_dim)

    def forward(self, tokens: Tokens) -> Tensor:
        """Tokens [B, K, D] -> [B, E]."""
        weights = masked_softmax(tokens.values @ self.query, tokens.mask)
        return self.output((weights[:, None] @ tokens.values)[:, 0])
