"""The perceiver: latents read all tokens of all modalities, and become the output tokens."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import EncoderLayer, Tokens
from modalign.encoders.layers import masked_softmax, sinusoidal, sinusoidal_grid
from modalign.errors import ModalignError
from modalign.fusion.base import Fusion, register_fusion
from modalign.fusion.regions import Skip, average_regions, share_budget, shrink_grid
from modalign.hardware import upload

POSITION_WIDTH = 30
TAG_WIDTH = POSITION_WIDTH + 2
CLASS_FLAG = 16.0  # As strong as a token's whole content, so that one token in hundreds is easy to find.


@register_fusion("perceiver")
class Perceiver(Fusion):
    """Gives `num_tokens` tokens whatever comes in.

    Args:
        width: The width of the latents.
        layers: How often they read the input, and then each other.
        heads: Attention heads.
        anchored: Whether each latent begins from one region of the input, which also reaches its output
            token by a linear path. Without that, all latents first read the same average.
        grid: Average a larger grid down to this many rows and columns before reading it. 0 reads it whole.
    """

    adds_no_padding = True

    def __init__(
        self,
        input_dims: Mapping[str, int],
        output_dim: int,
        num_tokens: int = 16,
        width: int = 192,
        layers: int = 2,
        heads: int = 3,
        anchored: bool = True,
        grid: int = 0,
    ) -> None:
        super().__init__(input_dims, output_dim, num_tokens)
        if min(width, layers, heads, grid + 1) < 1:
            raise ModalignError(
                "A perceiver's width, layers and heads must each be at least 1, and its grid 0."
            )
        self.grid = grid
        tagged_dims = {name: dim + TAG_WIDTH for name, dim in input_dims.items()}
        self.latents = nn.Parameter(0.1 * torch.randn(1, num_tokens, width))
        self.layers = nn.ModuleList(PerceiverLayer(tagged_dims, width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, output_dim)
        anchored_dims = input_dims if anchored else {}
        self.anchors = nn.ModuleDict({name: nn.Linear(dim, width) for name, dim in anchored_dims.items()})
        self.skips = nn.ModuleDict({name: Skip(dim, output_dim) for name, dim in anchored_dims.items()})
        if anchored:  # At step 0 each token is a linear map of its region, and attention adds to that.
            for parameter in self.output.parameters():
                nn.init.zeros_(parameter)

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, num_tokens, output_dim]."""
        return self.attend(inputs, fused=not self.latents.is_cpu)[0]

    def attend(self, inputs: Mapping[str, Tokens], fused: bool = False) -> tuple[Tokens, list[Tensor]]:
        """The output and, unless `fused`, each layer's attention weights [B, H, K, all tokens read]."""
        inputs = {name: self.condense(name, tokens) for name, tokens in self.in_order(inputs).items()}
        latents: Tensor = self.latents
        skipped: Tensor | float = 0.0
        if self.anchors:
            count = latents.shape[1]
            shares = zip(inputs, share_budget(count, len(inputs)), strict=True)
            regions = {name: average_regions(inputs[name], share) for name, share in shares}
            anchors = [self.anchors[name](each.values) for name, each in regions.items()]
            latents = latents + _lay_out(anchors, count)
            skipped = _lay_out([self.skips[name](each) for name, each in regions.items()], count)
        tagged = {name: _tag(tokens) for name, tokens in inputs.items()}
        maps = []
        for layer in self.layers:
            latents, weights = layer(latents, tagged, fused)
            maps += [] if weights is None else [weights]
        return Tokens.unmasked(self.output(self.norm(latents)) + skipped), maps

    def condense(self, modality: str, tokens: Tokens) -> Tokens:
        return shrink_grid(tokens, self.grid) if self.grid else tokens


class PerceiverLayer(nn.Module):
    """Latents attend to the tokens, and then to each other."""

    def __init__(self, input_dims: Mapping[str, int], width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.cross_attention = CrossAttention(input_dims, width, heads)
        self.among_latents = EncoderLayer(width, heads, 2 * width, dropout=0.0, norm_first=True)

    def forward(
        self, latents: Tensor, inputs: Mapping[str, Tokens], fused: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """latents [B or 1, K, width] -> latents [B, K, width], weights [B, H, K, all tokens]."""
        attention, normed = self.cross_attention, self.norm(latents)
        read, weights = (attention.fused(normed, inputs), None) if fused else attention(normed, inputs)
        return self.among_latents(latents + read), weights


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

    def fused(self, latents: Tensor, inputs: Mapping[str, Tokens]) -> Tensor:
        """The same output by torch's fused kernel. On a GPU, projections cost less than launches."""
        keys, values = (
            torch.cat([projections[name](tokens.values) for name, tokens in inputs.items()], 1)
            for projections in (self.keys, self.values)
        )
        queries = self.query(latents).expand(len(keys), -1, -1)
        mask = torch.cat([tokens.mask for tokens in inputs.values()], 1)
        queries, keys, values = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (queries, keys, values)
        )
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask[:, None, None])
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _by_head(self, projection: nn.Module) -> Tensor:
        return projection.get_parameter("weight").unflatten(0, (self.heads, -1))


def _lay_out(by_modality: list[Tensor], count: int) -> Tensor:
    """[B, count, D]: the modalities' regions end to end or, with too few latents for that, summed."""
    joined = torch.cat(by_modality, 1)
    return joined if joined.shape[1] == count else joined.sum(1, keepdim=True).expand(-1, count, -1)


def _tag(tokens: Tokens) -> Tokens:
    """Append to each token its position, a flag on the class token, and a constant.

    Each modality has key and value projections of its own, which turn the position into a position
    embedding and the constant into a modality embedding.
    """
    values, layout = tokens.values, tokens.layout
    count = values.shape[1]
    if layout.grid:
        positions = F.pad(sinusoidal_grid(*layout.grid, POSITION_WIDTH), (0, 0, layout.leading, 0))
    else:
        positions = sinusoidal(count, POSITION_WIDTH)
    flag = CLASS_FLAG * (torch.arange(count)[:, None] < min(layout.leading, 1))
    tags = upload(torch.cat([positions, flag, torch.ones(count, 1)], 1), values.device).to(values.dtype)
    return Tokens(torch.cat([values, tags.expand(values.shape[0], -1, -1)], -1), tokens.mask)
