"""Heads that score a picture or sound against a caption, token by token, to re-order the top candidates.

Both see the same: each side's tokens, projected once, so that a gallery can store them.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.encoders.layers import attention, masked_softmax
from modalign.fusion import Converter, Standardise
from modalign.models.connector import Encoded, feed_forward
from modalign.models.spec import ModelSpec, RerankerKind

WIDTH = 128
MEDIA_TOKENS = 16
LATENTS = 4
RERANKER_OF_FUSION: dict[str, RerankerKind] = {"converter": "late-interaction", "perceiver": "matching"}


class Reranker(nn.Module):
    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__()
        self.norms = nn.ModuleDict(
            {name: Standardise(encoder.width, dropout) for name, encoder in spec.encoders.items()}
        )
        self.media = Converter(
            spec.media_dims, WIDTH, MEDIA_TOKENS, hidden_dim=2 * WIDTH, stack=1, skip=False
        )
        self.words = feed_forward(spec.encoders["text"].width, WIDTH)

    def project(self, inputs: Mapping[str, Encoded]) -> Tokens:
        """Encoders' tokens, of a text or of an item's media -> Tokens [B, N, WIDTH]."""
        standard = {
            name: tokens.with_values(self.norms[name](tokens.values)) for name, (tokens, _) in inputs.items()
        }
        if "text" in standard:
            return Tokens(self.words(standard["text"].values), standard["text"].mask)
        return self.media(standard)

    def forward(self, media: Tensor, words: Tokens) -> Tensor:
        """media [..., K, WIDTH] and words [..., N, WIDTH], which broadcast -> scores [...]."""
        raise NotImplementedError


class LateInteraction(Reranker):
    """The converter's way: each word finds its most similar token, and the matches are averaged."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        self.importance = nn.Parameter(torch.zeros(WIDTH))

    def project(self, inputs: Mapping[str, Encoded]) -> Tokens:
        values, mask = super().project(inputs)
        return Tokens(F.normalize(values, dim=-1).to(values.dtype), mask)

    def forward(self, media: Tensor, words: Tokens) -> Tensor:
        weights = masked_softmax(math.sqrt(WIDTH) * words.values @ self.importance, words.mask)
        return ((words.values @ media.mT).max(-1).values * weights).sum(-1)


class MatchingHead(Reranker):
    """The perceiver's way: latents read the caption, look for what they read, and judge the fit."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        self.latents = nn.Parameter(torch.randn(LATENTS, WIDTH))
        self.judge = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH // 2), nn.GELU(), nn.Linear(WIDTH // 2, 1))

    def project(self, inputs: Mapping[str, Encoded]) -> Tokens:
        """Reading a caption does not depend on the candidate, so it is done here, once."""
        tokens = super().project(inputs)
        if "text" not in inputs:
            return tokens
        return Tokens.unmasked(attention(self.latents, tokens.values, tokens.values, tokens.mask[:, None])[0])

    def forward(self, media: Tensor, words: Tokens) -> Tensor:
        seen, _ = attention(words.values, media, media)
        said, seen = (F.normalize(side, dim=-1) for side in (words.values, seen))
        evidence = math.sqrt(WIDTH) * torch.cat([said * seen, (said - seen).abs() / 8], -1)
        fits = (said * seen).sum(-1) + self.judge(evidence)[..., 0]
        return (fits * words.mask).sum(-1) / words.mask.sum(-1)


def build_reranker(spec: ModelSpec, dropout: float = 0.0) -> Reranker | None:
    if spec.reranker is None:
        return None
    return {"late-interaction": LateInteraction, "matching": MatchingHead}[spec.reranker](spec, dropout)
