"""Which of a converter's tokens match which words."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from modalign.encoders import Tokens
from modalign.encoders.text import TokenizingEncoder
from modalign.explanation.words import WORD, places_of
from modalign.fusion import Converter
from modalign.fusion.regions import share_budget, stack_regions
from modalign.models.connector import Encoded
from modalign.models.model import RetrievalModel
from modalign.models.rerankers import LateInteraction


@dataclass(frozen=True)
class Matches:
    """`method` names the space that `cosines` [words, K] are taken in."""

    method: str
    words: list[str]
    cosines: Tensor
    regions: Tensor  # [K, N]

    def best_words(self, token: int, count: int = 3) -> list[tuple[str, float]]:
        scored = zip(self.words, self.cosines[:, token].tolist(), strict=True)
        return sorted(scored, key=lambda pair: -pair[1])[:count]

    def heat(self, word: int) -> Tensor:
        """[N]: for each of the encoders' tokens, how far its region is above the word's worst match."""
        members = (self.regions > 0).float()
        return (self.cosines[word] - self.cosines[word].min()) @ members / members.sum(0).clamp(min=1)


def one_hot(tokens: Tokens) -> Tokens:
    """Tokens [1, N, N] in the same layout. Pooling these gives the pooling's own weights."""
    return Tokens.unmasked(torch.eye(tokens.values.shape[1])[None], tokens.layout)


def regions_of(converter: Converter, media: Mapping[str, Encoded]) -> Tensor:
    """[K, N]: the share of each of the encoders' tokens, end to end, in each of the converter's."""
    inputs = [one_hot(encoded.tokens) for encoded in media.values()]
    if converter.num_tokens:
        shares = share_budget(converter.num_tokens, len(inputs))
        stacked = (
            stack_regions(tokens, share, converter.stack)
            for tokens, share in zip(inputs, shares, strict=True)
        )
        inputs = [
            each.with_values(each.values.unflatten(-1, (converter.stack, -1)).mean(-2)) for each in stacked
        ]
    return torch.block_diag(*(tokens.values[0] for tokens in inputs))


def match_words(
    model: RetrievalModel, converter: Converter, media: Mapping[str, Encoded], text: str
) -> list[Matches]:
    """In a retrieval model's embedding space and, if it has one, by its late-interaction head."""
    words = list(dict.fromkeys(WORD.findall(text)))
    # The readout is linear after its pooling, so this is the embedding of each token on its own.
    alone = model.network.readout.output(model.network.fuse(media).values[0]).cpu()
    cosines = model.similarity(model.encode_text(words), alone)
    matches = [Matches("embedding", words, cosines, regions_of(converter, media))]
    encoder = model.encoder("text")
    if isinstance(model.network.reranker, LateInteraction) and isinstance(encoder, TokenizingEncoder):
        matches.append(_late_interaction(model.network.reranker, encoder, media, text))
    return matches


def _late_interaction(
    head: LateInteraction, encoder: TokenizingEncoder, media: Mapping[str, Encoded], text: str
) -> Matches:
    tokens = head.project(media).values[0]
    pieces = head.project({"text": Encoded.of(encoder.encode(text))}).values[0, -len(encoder.prepare(text)) :]
    by_piece = (pieces @ tokens.T).cpu()
    read = [(word[0], places) for word in WORD.finditer(text) if (places := places_of(encoder, word))]
    cosines = torch.stack([by_piece[places].mean(0) for _, places in read])
    return Matches("late-interaction", [word for word, _ in read], cosines, regions_of(head.media, media))
