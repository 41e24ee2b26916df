"""The perceiver: learned latents read all tokens of all modalities, and become the output tokens."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import EncoderLayer, Tokens
from modalign.encoders.layers import sinusoidal, sinusoidal_grid
from modalign.errors import ModalignError
from modalign.fusion.base import Fusion, register_fusion
from modalign.fusion.cross_attention import CrossAttention
from modalign.fusion.layout import grid_of

POSITION_WIDTH = 30
TAG_WIDTH = POSITION_WIDTH + 2
CLASS_FLAG = 16.0  # As strong as a token's whole content, so that one token in hundreds is easy to find.


class PerceiverLayer(nn.Module):
    """Latents attend to the tokens, and then to each other."""

    def __init__(self, input_dims: Mapping[str, int], width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.cross_attention = CrossAttention(input_dims, width, heads)
        self.among_latents = EncoderLayer(width, heads, 2 * width, dropout=0.0, norm_first=True)

    def forward(self, latents: Tensor, inputs: Mapping[str, Tokens]) -> tuple[Tensor, Tensor]:
        """latents [B or 1, K, width] -> latents [B, K, width], weights [B, H, K, all tokens]."""
        read, weights = self.cross_attention(self.norm(latents), inputs)
        return self.among_latents(latents + read), weights


@register_fusion("perceiver")
class Perceiver(Fusion):
    """Gives `num_tokens` tokens whatever comes in. It is `width` wide inside."""

    def __init__(
        self,
        input_dims: Mapping[str, int],
        output_dim: int,
        num_tokens: int = 16,
        width: int = 192,
        layers: int = 2,
        heads: int = 3,
    ) -> None:
        super().__init__(input_dims, output_dim, num_tokens)
        if min(width, layers, heads) < 1:
            raise ModalignError("A perceiver's width, layers and heads must each be at least 1.")
        tagged_dims = {modality: dim + TAG_WIDTH for modality, dim in input_dims.items()}
        self.latents = nn.Parameter(0.1 * torch.randn(1, num_tokens, width))
        self.layers = nn.ModuleList(PerceiverLayer(tagged_dims, width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, output_dim)

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, num_tokens, output_dim]."""
        return Tokens.unmasked(self.output(self.norm(self.attend(inputs)[0])))

    def attend(self, inputs: Mapping[str, Tokens]) -> tuple[Tensor, list[Tensor]]:
        """The last latents [B, K, width], and each layer's weights [B, H, K, all tokens]."""
        tagged = {modality: _tag(modality, tokens) for modality, tokens in self.in_order(inputs).items()}
        latents: Tensor = self.latents
        maps = []
        for layer in self.layers:
            latents, weights = layer(latents, tagged)
            maps.append(weights)
        return latents, maps


def _tag(modality: str, tokens: Tokens) -> Tokens:
    """Append to each token its position, a flag on the class token, and a constant.

    Each modality has key and value projections of its own, which turn the position into a position
    embedding and the constant into a modality embedding.
    """
    values = tokens.values
    count = values.shape[1]
    leading, side = grid_of(modality, tokens) or (0, 0)
    if side:
        positions = F.pad(sinusoidal_grid(side, POSITION_WIDTH), (0, 0, leading, 0))
    else:
        positions = sinusoidal(count, POSITION_WIDTH)
    flag = CLASS_FLAG * (torch.arange(count)[:, None] < min(leading, 1))
    tags = torch.cat([positions, flag, torch.ones(count, 1)], 1).to(values)
    return Tokens(torch.cat([values, tags.expand(values.shape[0], -1, -1)], -1), tokens.mask)
