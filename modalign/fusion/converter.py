"""The converter: each token is projected on its own into the language model's embedding space."""

from collections.abc import Mapping

from torch import nn

from modalign.encoders import Tokens
from modalign.fusion.base import Fusion, register_fusion
from modalign.fusion.layout import pool_to_budget


@register_fusion("converter")
class Converter(Fusion):
    """No token sees another, so a budget of `num_tokens` is met by averaging neighbours first.

    Modalities share the budget equally, and are laid end to end. With no budget, as many tokens
    come out as went in. A `hidden_dim` of 0 makes the projection one linear map.
    """

    def __init__(
        self,
        input_dims: Mapping[str, int],
        output_dim: int,
        num_tokens: int | None = None,
        hidden_dim: int = 512,
    ) -> None:
        super().__init__(input_dims, output_dim, num_tokens)
        self.projections = nn.ModuleDict(
            {modality: _projection(width, hidden_dim, output_dim) for modality, width in input_dims.items()}
        )

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, K, output_dim]."""
        parts = []
        for place, (modality, tokens) in enumerate(self.in_order(inputs).items()):
            if self.num_tokens:
                share = max((self.num_tokens + place) // len(inputs), 1)
                tokens = pool_to_budget(modality, tokens, share)
            parts.append(Tokens(self.projections[modality](tokens.values), tokens.mask))
        return Tokens.join(parts)

    def condense(self, modality: str, tokens: Tokens) -> Tokens:
        return pool_to_budget(modality, tokens, self.num_tokens) if self.num_tokens else tokens


@register_fusion("converter-linear")
class LinearConverter(Converter):
    """The converter at its natural size."""

    def __init__(self, input_dims: Mapping[str, int], output_dim: int, num_tokens: int | None = None) -> None:
        super().__init__(input_dims, output_dim, num_tokens, hidden_dim=0)


def _projection(width: int, hidden_dim: int, output_dim: int) -> nn.Module:
    if not hidden_dim:
        return nn.Linear(width, output_dim)
    return nn.Sequential(nn.Linear(width, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, output_dim))
