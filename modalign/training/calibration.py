"""Choosing the scoring rule and its weights, on the validation split."""

from dataclasses import replace

import torch

from modalign.evaluation import hubness, rank_embeddings
from modalign.models.model import Model
from modalign.models.scoring import Shortlists
from modalign.training.corpus import Corpus
from modalign.training.embedding import embed_items, embed_texts, embed_view

KEPT_QUERIES = {"media": 4096, "text": 8192}
CORRECTION_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
RERANK_WEIGHTS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 2.0)


@torch.no_grad()
def calibrate_correction(model: Model, train: Corpus, validation: Corpus) -> None:
    """Keep a sample of training queries, and pick how much of the hubness to take off."""
    queries = {"text": embed_texts(model, train, train.sample("text", KEPT_QUERIES["text"]))}
    for view in model.spec.views:
        queries[view] = embed_items(model, train, train.sample(view, KEPT_QUERIES["media"]), [view])[:, 0]
    model.training_queries = {
        view: vectors.half().float().cpu() for view, vectors in queries.items()
    }  # As saved.

    view = model.spec.views[0]
    media, texts, links = embed_view(model, validation, view)
    media_hubness = hubness(media.vectors, model.training_queries["text"])
    text_hubness = hubness(texts.vectors, model.training_queries[view])

    def recall(weight: float) -> float:
        biases = weight * media_hubness, weight * text_hubness
        return rank_embeddings(media.vectors, texts.vectors, links, *biases).mean_recall

    weight = max(CORRECTION_WEIGHTS, key=recall)
    scoring = replace(model.spec.scoring, rule="corrected" if weight else "cosine", correction_weight=weight)
    model.spec = replace(model.spec, scoring=scoring)


def choose_rerank_weight(model: Model, validation: Corpus) -> tuple[float, float]:
    """The best weight for the re-ranker's score, and the mean recall that it gives."""
    view = model.spec.views[0]
    with torch.autocast(model.device.type, enabled=False):
        shortlists = Shortlists(model, *embed_view(model, validation, view, with_tokens=True), view)
    recalls = {weight: shortlists.ranks(weight).mean_recall for weight in RERANK_WEIGHTS}
    return max(recalls.items(), key=lambda pair: pair[1])


def calibrate_reranking(model: Model, validation: Corpus) -> None:
    weight, _ = choose_rerank_weight(model, validation)
    scoring = replace(model.spec.scoring, rerank_weight=weight)
    model.spec = replace(model.spec, scoring=replace(scoring, rule="reranked") if weight else scoring)
