"""From encoders' tokens to an embedding, or to a language model's prefix."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.fusion import Fusion
from modalign.fusion.base import FUSIONS
from modalign.fusion.readout import Readout
from modalign.models.heads import Encoded, Standardise, feed_forward, zero_out
from modalign.models.spec import CLOSED_FORM, ModelSpec

START_NORM = 16.0  # The length of a start's embeddings: weights of the usual size then learn at one pace.
MAX_LOGIT_SCALE = 100.0
# Aligned models are trained at about the highest scale. Below it, training trades recall for wider margins.
START_LOGIT_SCALE = {"cca": 14.0, "random": 14.0, "aligned": MAX_LOGIT_SCALE}


def build_fusion(spec: ModelSpec) -> Fusion:
    try:
        return FUSIONS[spec.fusion](spec.media_dims, spec.output_dim, spec.num_tokens, **spec.fusion_options)
    except TypeError as error:
        raise ModalignError(
            f"The options {spec.fusion_options} do not suit {spec.fusion}: {error}"
        ) from error


class Alignment(nn.Module):
    """Standardises each medium's tokens, and fuses them. Closed-form methods have no fusion."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__()
        self.fusion = None if spec.fusion in CLOSED_FORM else build_fusion(spec)
        self.token_norms = nn.ModuleDict(
            {modality: Standardise(width, dropout) for modality, width in spec.media_dims.items()}
        )

    def standardised(self, media: Mapping[str, Encoded]) -> dict[str, Tokens]:
        return {
            modality: Tokens(self.token_norms[modality](encoded.tokens.values), encoded.tokens.mask)
            for modality, encoded in media.items()
        }

    def fuse(self, media: Mapping[str, Encoded]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, K, output_dim]."""
        if self.fusion is None:
            raise ModalignError("A cca or zero-shot model has no fusion module, and so gives no tokens.")
        return self.fusion(self.standardised(media))


class CaptionAlignment(Alignment):
    """Gives fused tokens the scale of a language model's word embeddings."""

    def __init__(self, spec: ModelSpec, embedding_scale: float, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        self.embedding_scale = embedding_scale
        self.prefix_norm = nn.RMSNorm(spec.output_dim, eps=1e-6)

    def forward(self, media: Mapping[str, Encoded]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> the prefix, Tokens [B, K, output_dim]."""
        fused = self.fuse(media)
        return Tokens(self.embedding_scale * self.prefix_norm(fused.values.float()), fused.mask)


class RetrievalAlignment(Alignment):
    """An embedding is a start, which needs no training, plus what the strategy learns on top of it.

    The `cca` start is a linear map of the summary; the `aligned` one is the encoder's own
    embedding. What is added begins at zero, so step 0 equals the start. With the `random` start,
    a medium reaches its embedding through the fusion module alone.
    """

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        self.start = spec.start
        widths = {modality: 2 * encoder.width for modality, encoder in spec.encoders.items()}
        with_shortcut = ["text"] if spec.start == "random" else [] if spec.fusion == "zero-shot" else widths
        self.summary_norms = nn.ModuleDict(
            {
                name: Standardise(widths[name], dropout / 3 if name == "text" else dropout)
                for name in with_shortcut
            }
        )
        self.shortcuts = nn.ModuleDict(
            {name: nn.Linear(widths[name], spec.embedding_dim, bias=False) for name in with_shortcut}
        )
        if self.fusion is None:
            return
        self.readout = Readout(spec.output_dim, spec.embedding_dim)
        self.text_head = feed_forward(widths["text"], spec.embedding_dim)
        self.log_scale = nn.Parameter(torch.tensor(math.log(START_LOGIT_SCALE[spec.start])))
        if spec.start != "random":
            for layer in (self.readout, self.text_head[-1], self.shortcuts):
                zero_out(layer)

    @property
    def logit_scale(self) -> Tensor:
        return self.log_scale.exp().clamp(max=MAX_LOGIT_SCALE)

    def forward(self, media: Mapping[str, Encoded]) -> Tensor:
        """{modality: Tokens [B, N, D]} -> [B, E], unit length."""
        parts = [] if self.fusion is None else [self.readout(self.fuse(media))]
        for modality, encoded in media.items():
            parts += self._aligned(encoded.summary)
            if modality in self.shortcuts:
                parts.append(self.shortcuts[modality](self.summary_norms[modality](encoded.summary)))
        return _unit_sum(parts)

    def embed_text(self, summary: Tensor) -> Tensor:
        """[T, 2D] -> [T, E], unit length."""
        parts = self._aligned(summary)
        if "text" in self.shortcuts:
            standard = self.summary_norms["text"](summary)
            parts.append(self.shortcuts["text"](standard))
            if self.fusion is not None:
                parts.append(self.text_head(standard))
        return _unit_sum(parts)

    def _aligned(self, summary: Tensor) -> list[Tensor]:
        if self.start != "aligned":
            return []
        return [START_NORM * F.normalize(summary.float().chunk(2, -1)[0], dim=-1)]


def _unit_sum(parts: list[Tensor]) -> Tensor:
    return F.normalize(torch.stack([part.float() for part in parts]).sum(0), dim=-1)


def build_alignment(spec: ModelSpec, dropout: float = 0.0) -> Alignment:
    if spec.language:
        return CaptionAlignment(spec, spec.language.embedding_scale, dropout)
    return RetrievalAlignment(spec, dropout)
