"""The scoring rules that `evaluate` and `search` share. None of them looks at another query.

- cosine: the plain similarity.
- corrected: less a share of how close the candidate lies to training queries in general.
- reranked: the best corrected candidates, re-ordered by the model's token-level head.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.evaluation import Ranks, hubness, rank_embeddings
from modalign.models.model import Model
from modalign.models.spec import Rule

RERANK_DEPTH = 20
QUERIES_PER_BLOCK = 128


class Embedded(NamedTuple):
    """Embeddings [n, E] and, where the model re-ranks, each entry's tokens [N, D] for that."""

    vectors: Tensor
    tokens: Sequence[Tensor] = ()


def available_rules(model: Model) -> list[Rule]:
    if not model.training_queries:
        return ["cosine"]
    return ["cosine", "corrected", "reranked"] if model.reranker else ["cosine", "corrected"]


def resolve_rule(model: Model, rule: str | None) -> Rule:
    """None stands for the rule that did best on the model's validation split."""
    for available in available_rules(model):
        if available == (rule or model.spec.scoring.rule):
            return available
    raise ModalignError(f"This model has no rule {rule!r}. It offers: {', '.join(available_rules(model))}.")


def correction(model: Model, gallery: Tensor, query_view: str) -> Tensor:
    """[G]: what the corrected rule takes off each gallery entry's cosine with a query of that view."""
    return model.spec.scoring.correction_weight * hubness(gallery, model.training_queries[query_view])


@torch.no_grad()
def head_scores(model: Model, media: Sequence[Tensor], words: Sequence[Tensor]) -> Tensor:
    """[P]: the re-ranker's score for each of P pairs. Either side may be one entry, for all pairs."""
    assert model.reranker is not None
    stacked = torch.stack(list(media)).to(model.device, torch.float32)
    return model.reranker(stacked, Tokens.pad([row.float() for row in words]).to(model.device)).cpu()


def rank(model: Model, media: Embedded, texts: Embedded, links: Tensor, view: str, rule: Rule) -> Ranks:
    """Where the right answers stand, in both directions."""
    if rule == "reranked":
        return Shortlists(model, media, texts, links, view).ranks(model.spec.scoring.rerank_weight)
    biases = _corrections(model, media, texts, view) if rule == "corrected" else ()
    return rank_embeddings(media.vectors.to(model.device), texts.vectors, links, *biases)


def _corrections(model: Model, media: Embedded, texts: Embedded, view: str) -> tuple[Tensor, Tensor]:
    return correction(model, media.vectors, "text"), correction(model, texts.vectors, view)


class Shortlists:
    """Each query's best corrected candidates with their head scores, to be mixed at any weight."""

    def __init__(self, model: Model, media: Embedded, texts: Embedded, links: Tensor, view: str) -> None:
        media_bias, text_bias = _corrections(model, media, texts, view)
        self.corrected = rank_embeddings(media.vectors, texts.vectors, links, media_bias, text_bias)
        self.to_text = _shortlist(model, media, texts, text_bias, links, queries_are_media=True)
        self.to_media = _shortlist(model, texts, media, media_bias, links.flip(1), queries_are_media=False)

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
    model: Model, queries: Embedded, gallery: Embedded, bias: Tensor, links: Tensor, queries_are_media: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Corrected scores, head scores and whether each is a right answer, all [queries, depth]."""
    size = len(gallery.vectors)
    depth = min(RERANK_DEPTH, size)
    tops = [
        (block @ gallery.vectors.T - bias).topk(depth) for block in queries.vectors.split(QUERIES_PER_BLOCK)
    ]
    candidates = torch.cat([top.indices for top in tops])
    owners = torch.arange(len(candidates))[:, None].expand_as(candidates)
    head = []
    for asked, found in zip(
        owners.split(QUERIES_PER_BLOCK), candidates.split(QUERIES_PER_BLOCK), strict=True
    ):
        query_tokens = [queries.tokens[index] for index in asked.flatten().tolist()]
        found_tokens = [gallery.tokens[index] for index in found.flatten().tolist()]
        sides = (query_tokens, found_tokens) if queries_are_media else (found_tokens, query_tokens)
        head.append(head_scores(model, *sides).view(-1, depth))
    right = torch.isin(owners * size + candidates, links[:, 0] * size + links[:, 1])
    return torch.cat([top.values for top in tops]), torch.cat(head), right
