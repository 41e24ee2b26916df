"""The network that writes text: a language model reads the fused tokens as if they were words."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.features.dataset import CaptionBatch
from modalign.models.connector import Connector, Encoded, Loss
from modalign.models.spec import LANGUAGE_TOWER, ModelSpec

WORD_LOGIT_SCALE = 16.0


class Writer(Connector):
    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        assert spec.language is not None
        self.prompt = spec.language.prompt
        self.embedding_scale = spec.language.embedding_scale
        self.prefix_norm = nn.RMSNorm(spec.output_dim, eps=1e-6)
        self.prefix_offset = nn.Buffer(torch.zeros(spec.output_dim))

    def forward(self, batch: CaptionBatch) -> Loss:
        """The cross-entropy of each item's captions, given its fused tokens."""
        losses, token_counts = self.item_losses(batch)
        return Loss(batch.weight * losses.sum(), batch.weight * token_counts.sum())

    def item_losses(self, batch: CaptionBatch) -> tuple[Tensor, Tensor]:
        media = self.encode(batch.media)  # {modality: Tokens [B, N, D]}
        prefix = self.output_tokens(media)  # Tokens [B, K, the language model's width]
        language_model = self.towers[LANGUAGE_TOWER]
        return language_model.caption_loss(prefix, list(media), batch.captions, self.prompt_for(media))

    def output_tokens(self, media: Mapping[str, Encoded]) -> Tokens:
        """The prefix: the fused tokens, moved to where the language model's word embeddings lie."""
        fused = self.fuse(media)
        return fused.with_values(
            self.prefix_offset + self.embedding_scale * self.prefix_norm(fused.values.float())
        )

    def prompt_for(self, modalities: Iterable[str]) -> str | None:
        """The training prompt, less the placeholders of modalities that are absent."""
        prompt = self.prompt
        for absent in set(self.token_norms) - set(modalities):
            prompt = prompt and prompt.replace(f"<{absent}>", "")
        return prompt

    def centre_on(self, word_embeddings: Tensor) -> None:
        """Give the prefix the mean and the spread of `word_embeddings` [W, D]."""
        mean = word_embeddings.mean(0)
        self.prefix_offset.copy_(mean)
        self.prefix_norm.weight.fill_((word_embeddings - mean).square().mean().sqrt() / self.embedding_scale)

    def word_log_probabilities(self, media: Mapping[str, Encoded], word_embeddings: Tensor) -> Tensor:
        """[B, W]: each fused token votes for the words that it points at, and the votes are averaged.

        This needs no pass through the language model, so it is a cheap first target for the fusion.
        """
        values, mask = self.fuse(media)
        words = F.normalize(word_embeddings - self.prefix_offset, dim=-1)
        votes = (WORD_LOGIT_SCALE * F.normalize(values, dim=-1) @ words.T).float().softmax(-1)
        with torch.autocast(votes.device.type, enabled=False):
            return Tokens(votes, mask).mean().clamp(min=1e-12).log()
