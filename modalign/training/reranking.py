"""The stages of a re-ranker: it learns to tell right pairs from the wrong ones that rank highest.

They follow the contrastive stage and leave its weights alone, so that plain scores stay comparable.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from modalign.encoders import Tokens
from modalign.features.dataset import Chunk, FeatureDataset
from modalign.models.connector import Loss
from modalign.models.embedder import EXCLUDED, Embedder, contrastive_loss
from modalign.models.model import RetrievalModel
from modalign.models.rerankers import build_reranker
from modalign.models.scoring import Shortlists, embed_dataset
from modalign.training.loop import ClosedForm, Stage, seed_torch
from modalign.training.objective import Objective, fit_token_norms

HARD_ITEMS_PER_TEXT = 6
HARD_TEXTS_PER_ITEM = 8
LOGIT_SCALE = 20.0
RERANK_WEIGHTS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 2.0)


class MatchingBatch(NamedTuple):
    """`scored` [items, texts] marks the positives and the hard negatives. The head is small, so every
    process takes the whole batch."""

    media: list[Chunk]
    texts: list[Chunk]
    positives: Tensor
    scored: Tensor


def reranker_stages(objective: Objective) -> Iterator[Stage | ClosedForm]:
    experiment, model, network = objective.experiment, objective.model, objective.network
    train, validation = experiment.dataset("train"), experiment.dataset("val")
    recipe = experiment.recipe("rerank")

    def initialise() -> None:
        seed_torch(model.device, objective.seed, 3)
        network.reranker = build_reranker(model.spec, recipe.dropout).to(model.device).eval()  # type: ignore[union-attr]
        fit_token_norms(network.reranker.norms, model, train)
        if objective.continues and objective.source and objective.source.spec.reranker:
            network.reranker.load_state_dict(objective.source.network.get_part("reranker").state_dict())

    def calibrate() -> None:
        weight, _ = _best_weight(model, validation)
        scoring = replace(model.spec.scoring, rerank_weight=weight)
        model.spec = replace(model.spec, scoring=replace(scoring, rule="reranked") if weight else scoring)

    yield ClosedForm("matching statistics", initialise)
    with torch.no_grad():
        everything = ((objective.train.members(side), side) for side in (model.spec.modality_sets[0], "text"))
        item_vectors, text_vectors = (
            network.embed_chunks(objective.train.chunks(*each)).cpu() for each in everything
        )
    pooled = train.condensed(network.reranker.media.condense)

    def batches(items: Tensor, step: int) -> list[MatchingBatch]:
        texts, positives = pooled.texts_of(items)
        scored = _hard_pairs(item_vectors[items] @ text_vectors[texts].T, positives).to(model.device)
        return [
            MatchingBatch(list(pooled.chunks(items)), list(pooled.chunks(texts, "text")), positives, scored)
        ]

    yield Stage(
        "matching",
        lambda batch: matching_loss(network, batch),
        ("reranker",),
        batches,
        lambda: _best_weight(model, validation)[1],
        recipe,
    )
    yield ClosedForm("matching weight", calibrate)


def matching_loss(network: Embedder, batch: MatchingBatch) -> Loss:
    assert network.reranker is not None
    media = torch.stack(network.reranker_tokens(batch.media))
    words = Tokens.pad(network.reranker_tokens(batch.texts))
    rows, columns = batch.scored.nonzero().T
    paired_words = Tokens(words.values.index_select(0, columns), words.mask[columns])
    scores = LOGIT_SCALE * network.reranker(media.index_select(0, rows), paired_words).float()
    logits = scores.new_full(batch.scored.shape, EXCLUDED).index_put((rows, columns), scores)
    return Loss(contrastive_loss(logits, batch.positives))


def _hard_pairs(cosines: Tensor, positives: Tensor) -> Tensor:
    """[B, T]: the positives, and each item's and each text's nearest negatives."""
    cosines[positives[:, 0], positives[:, 1]] = EXCLUDED
    pairs = cosines == cosines.new_tensor(EXCLUDED)
    for axis, count in enumerate((HARD_ITEMS_PER_TEXT, HARD_TEXTS_PER_ITEM)):
        pairs.scatter_(axis, cosines.topk(min(count, pairs.shape[axis]), axis).indices, True)
    return pairs


def _best_weight(model: RetrievalModel, validation: FeatureDataset) -> tuple[float, float]:
    """The best weight for the re-ranker's score, and the mean recall that it gives."""
    modality_set = model.spec.modality_sets[0]
    with torch.autocast(model.device.type, enabled=False):
        shortlists = Shortlists(
            model, *embed_dataset(model, validation, modality_set, with_tokens=True), modality_set
        )
    recalls = {weight: shortlists.ranks(weight).mean_recall for weight in RERANK_WEIGHTS}
    return max(recalls.items(), key=lambda pair: pair[1])
