"""The trained controls: if a strategy cannot beat these, its tokens add nothing."""

from collections.abc import Mapping

import torch
from torch import nn

from modalign.encoders import Layout, Tokens
from modalign.features.dataset import summarise
from modalign.fusion.base import Fusion, register_fusion


@register_fusion("pool")
class Pool(Fusion):
    """Class token and mean, then a linear map. It gives one token, whatever the budget."""

    adds_no_padding = True

    def __init__(self, input_dims: Mapping[str, int], output_dim: int, num_tokens: int | None = None) -> None:
        super().__init__(input_dims, output_dim, 1)
        self.projections = nn.ModuleDict(
            {modality: nn.Linear(2 * width, output_dim) for modality, width in input_dims.items()}
        )

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, 1, output_dim]."""
        projected = [
            self.projections[modality](summarise(tokens)) * tokens.mask.any(1, keepdim=True)
            for modality, tokens in self.in_order(inputs).items()
        ]
        return Tokens.unmasked(torch.stack(projected, 1).sum(1, keepdim=True))

    def condense(self, modality: str, tokens: Tokens) -> Tokens:
        """Two tokens with the same class token and the same mean."""
        if not tokens.layout.leading:
            return tokens
        first = tokens.values[:, 0]
        return Tokens(
            torch.stack([first, 2 * tokens.mean() - first], 1), tokens.mask[:, :2], Layout(leading=1)
        )


@register_fusion("blind")
class Blind(Fusion):
    """The same learned tokens for every input, so the language model has the text alone to go by."""

    adds_no_padding = True

    def __init__(self, input_dims: Mapping[str, int], output_dim: int, num_tokens: int = 16) -> None:
        super().__init__(input_dims, output_dim, num_tokens)
        self.tokens = nn.Parameter(torch.randn(1, num_tokens, output_dim))

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, num_tokens, output_dim]."""
        return Tokens.unmasked(self.tokens.repeat(len(next(iter(inputs.values())).values), 1, 1))
