"""The scoring rules that `evaluate` and `search` share. None of them looks at another query.

- cosine: the plain similarity.
- corrected: less a share of how close the candidate lies to training queries in general.
- reranked: the best corrected candidates, re-ordered by the model's token-level head.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.evaluation import Ranks, hubness, rank_embeddings
from modalign.features.dataset import FeatureDataset
from modalign.models.model import RetrievalModel
from modalign.models.spec import Rule

RERANK_DEPTH = 20
QUERIES_PER_BLOCK = 128


class Embedded(NamedTuple):
    """Embeddings [n, E] and, where the model re-ranks, each entry's tokens [N, D] for that."""

    vectors: Tensor
    tokens: Sequence[Tensor] = ()


@torch.no_grad()
def embed_dataset(
    model: RetrievalModel, dataset: FeatureDataset, modality_set: str, with_tokens: bool = False
) -> tuple[Embedded, Embedded, Tensor]:
    """The distinct items that have `modality_set`, their distinct texts, and the positive pairs."""
    items, network = dataset.members(modality_set), model.network
    texts, pairs = dataset.texts_of(items)
    pairs = dataset.positives_under(modality_set, items, pairs)
    distinct, rows = pairs[:, 0].unique(return_inverse=True)
    sides = []
    for members, side in ((items[distinct], modality_set), (texts, "text")):
        vectors = network.embed_chunks(dataset.chunks(members, side)).cpu()
        tokens = network.reranker_tokens(dataset.chunks(members, side)) if with_tokens else []
        sides.append(Embedded(vectors, [row.cpu() for row in tokens]))
    return sides[0], sides[1], torch.stack([rows, pairs[:, 1]], 1)


def available_rules(model: RetrievalModel) -> list[Rule]:
    if not model.training_queries:
        return ["cosine"]
    return ["cosine", "corrected", "reranked"] if model.network.reranker else ["cosine", "corrected"]


def resolve_rule(model: RetrievalModel, rule: str | None) -> Rule:
    """None stands for the rule that did best on the model's validation split."""
    for available in available_rules(model):
        if available == (rule or model.spec.scoring.rule):
            return available
    raise ModalignError(f"This model has no rule {rule!r}. It offers: {', '.join(available_rules(model))}.")


def correction(model: RetrievalModel, gallery: Tensor, query_modality_set: str) -> Tensor:
    """[G]: what the corrected rule subtracts from each gallery entry's cosine with such a query."""
    return model.spec.scoring.correction_weight * hubness(gallery, model.training_queries[query_modality_set])


@torch.no_grad()
def head_scores(
    model: RetrievalModel, queries: Sequence[Tensor], gallery: Any, shortlists: Tensor, by_text: bool = True
) -> Tensor:
    """[Q, depth]: the re-ranker's score of each query's tokens with those of its `shortlists` [Q, depth].

    `gallery[row]` gives a candidate's tokens. The queries are texts or, without `by_text`, media.
    """
    assert model.network.reranker is not None
    scores = []
    for block in torch.arange(len(shortlists)).split(QUERIES_PER_BLOCK):
        asked = [queries[query].float() for query in block.repeat_interleave(shortlists.shape[1]).tolist()]
        found = [
            torch.asarray(gallery[row], dtype=torch.float32, copy=True)
            for row in shortlists[block].flatten().tolist()
        ]
        media, words = (found, asked) if by_text else (asked, found)
        scores.append(
            model.network.reranker(torch.stack(media).to(model.device), Tokens.pad(words).to(model.device))
        )
    return torch.cat(scores).cpu().view(shortlists.shape)


def rank(
    model: RetrievalModel, media: Embedded, texts: Embedded, positives: Tensor, modality_set: str, rule: Rule
) -> Ranks:
    """Where the right answers stand, in both directions."""
    if rule == "reranked":
        return Shortlists(model, media, texts, positives, modality_set).ranks(
            model.spec.scoring.rerank_weight
        )
    biases = _corrections(model, media, texts, modality_set) if rule == "corrected" else ()
    return rank_embeddings(media.vectors.to(model.device), texts.vectors, positives, *biases)


def _corrections(
    model: RetrievalModel, media: Embedded, texts: Embedded, modality_set: str
) -> tuple[Tensor, Tensor]:
    return correction(model, media.vectors, "text"), correction(model, texts.vectors, modality_set)


class Shortlists:
    """Each query's best corrected candidates with their head scores, to be mixed at any weight."""

    def __init__(
        self, model: RetrievalModel, media: Embedded, texts: Embedded, positives: Tensor, modality_set: str
    ) -> None:
        media_bias, text_bias = _corrections(model, media, texts, modality_set)
        self.corrected = rank_embeddings(media.vectors, texts.vectors, positives, media_bias, text_bias)
        self.to_text = _shortlist(model, media, texts, text_bias, positives, by_text=False)
        self.to_media = _shortlist(model, texts, media, media_bias, positives.flip(1), by_text=True)

    def ranks(self, weight: float) -> Ranks:
        def reordered(before: Tensor, base: Tensor, head: Tensor, right: Tensor) -> Tensor:
            scores = base + weight * head
            best_right = scores.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
            after = 1 + ((scores >= best_right) & ~right).sum(1)
            return torch.where(before <= scores.shape[1], after, before)

        return replace(
            self.corrected,
            to_text=reordered(self.corrected.to_text, *self.to_text),
            to_media=reordered(self.corrected.to_media, *self.to_media),
        )


def _shortlist(
    model: RetrievalModel,
    queries: Embedded,
    gallery: Embedded,
    bias: Tensor,
    positives: Tensor,
    by_text: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Corrected scores, head scores and whether each is a right answer, all [queries, depth]."""
    size = len(gallery.vectors)
    blocks = queries.vectors.split(QUERIES_PER_BLOCK)
    tops = [(block @ gallery.vectors.T - bias).topk(min(RERANK_DEPTH, size)) for block in blocks]
    scores, candidates = map(torch.cat, zip(*tops, strict=True))
    pair_numbers = torch.arange(len(candidates))[:, None] * size + candidates
    right = torch.isin(pair_numbers, positives[:, 0] * size + positives[:, 1])
    return scores, head_scores(model, queries.tokens, gallery.tokens, candidates, by_text), right
