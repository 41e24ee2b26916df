"""The network that writes text: a language model reads the fused tokens as if they were words."""

from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign.encoders import Tokens
from modalign.encoders.batching import restore_order
from modalign.features.conversations import ConversationBatch, Turns
from modalign.features.dataset import CaptionBatch, Chunk
from modalign.fusion import PrefixScale
from modalign.language.prompts import Turn, padding_mask
from modalign.models.connector import Connector, Encoded, Loss
from modalign.models.spec import LANGUAGE_TOWER, ModelSpec

WORD_LOGIT_SCALE = 16.0


class Writer(Connector):
    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        assert spec.language is not None and self.fusion is not None
        self.prompt = spec.language.prompt
        self.prefix_norm = PrefixScale(
            spec.output_dim, spec.language.embedding_scale, self.fusion.normalised_prefix
        )

    def forward(self, batch: CaptionBatch | ConversationBatch) -> Loss:
        """The cross-entropy of the captions, or of the assistant's turns, given the fused tokens."""
        losses, token_counts = self.losses(batch)
        return Loss(batch.weight * losses.sum(), batch.weight * token_counts.sum())

    def losses(self, batch: CaptionBatch | ConversationBatch) -> tuple[Tensor, Tensor]:
        """The summed loss of each item or conversation, and its number of target tokens."""
        language_model = self.towers[LANGUAGE_TOWER]
        if isinstance(batch, ConversationBatch):
            return language_model.conversation_loss(self.prefixes(batch.media), as_turns(batch.conversations))
        media = self.encode(batch.media)  # {modality: Tokens [B, N, D]}
        prefix = self._prefix(media)  # Tokens [B, K, the language model's width]
        return language_model.caption_loss(prefix, list(media), batch.captions, self.prompt_for(media))

    def output_tokens(self, media: Mapping[str, Encoded]) -> Tokens:
        """The prefix: the fused tokens, moved to where the language model's word embeddings lie."""
        fused = self.fuse(media)
        return fused.with_values(self.prefix_norm(fused.values))

    def _prefix(self, media: Mapping[str, Encoded]) -> Tokens:
        """The same with its mask on the CPU, where prompts are laid out. Reading it would wait for a GPU."""
        values, mask = self.output_tokens(media)
        assert self.fusion is not None
        fills_budget = self.fusion.num_tokens and not self.token_rate
        are_grids = all(tokens.layout.grid for tokens, _ in media.values())
        is_full = self.fusion.adds_no_padding and (fills_budget or are_grids)
        return Tokens(values, torch.ones(mask.shape, dtype=torch.bool) if is_full else mask.cpu())

    def prefixes(self, chunks: Sequence[Chunk]) -> Tokens | None:
        """A row for each picture or sound of some conversations, or None if they have none."""
        rows = restore_order(
            (chunk.places.tolist(), self._prefix(self.encode(chunk)).rows()) for chunk in chunks
        )
        return (
            Tokens(Tokens.pad(rows).values, padding_mask(rows, torch.device("cpu")).bool()) if rows else None
        )

    def prompt_for(self, modalities: Iterable[str]) -> str | None:
        """The training prompt, less the placeholders of modalities that are absent."""
        prompt = self.prompt
        for absent in set(self.token_norms) - set(modalities):
            prompt = prompt and prompt.replace(f"<{absent}>", "")
        return prompt

    def word_logits(self, media: Mapping[str, Encoded], word_embeddings: Tensor) -> Tokens:
        """Tokens [B, K, W]: how well each fused token points at each word.

        This needs no pass through the language model, so it makes a cheap first target for the fusion.
        """
        fused = self.fuse(media)
        words = F.normalize(word_embeddings - self.prefix_norm.offset, dim=-1)
        return fused.with_values((WORD_LOGIT_SCALE * F.normalize(fused.values, dim=-1) @ words.T).float())


def as_turns(conversations: Sequence[Turns]) -> list[list[Turn]]:
    return [[Turn(*turn) for turn in turns] for turns in conversations]
