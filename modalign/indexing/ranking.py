"""One query against every row of an index, by the rules of `modalign.models.scoring`."""

import numpy as np
import torch

from modalign.errors import ModalignError
from modalign.indexing.arrays import damaged
from modalign.indexing.queries import Query
from modalign.indexing.table import Table
from modalign.models.model import Model
from modalign.models.scoring import RERANK_DEPTH, head_scores, resolve_rule
from modalign.models.spec import Rule


def rule_for(model: Model, query: Query, rule: str | None) -> Rule:
    if query.modality == "text":
        return resolve_rule(model, rule)
    if rule not in (None, "cosine"):
        raise ModalignError(f"A picture or sound as the query is scored by cosine, not by the rule {rule!r}.")
    return "cosine"


def candidate_rows(table: Table, modality: str | None) -> np.ndarray:
    if modality is None:
        return np.arange(len(table))
    kinds = table["files"]["modality"]
    if not len(rows := np.flatnonzero(kinds == modality.encode())):
        held = " and ".join(kind.decode("latin-1") for kind in np.unique(kinds))
        raise ModalignError(f"{table.index} holds only {held} files, and none of the modality {modality!r}.")
    return rows


def best_rows(
    model: Model, table: Table, candidates: np.ndarray, query: Query, rule: Rule, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `top` best candidates and their scores, best first."""
    vectors, words = model.embed({query.modality: [query.raw]}, with_tokens=rule == "reranked")
    # Unlike a matrix product, `vecdot` rounds alike in every row, so copies of a file tie.
    blocks = table.arrays["embeddings"].blocks()
    scores = np.concatenate([np.vecdot(block, vectors[0].numpy()) for block in blocks])
    if rule != "cosine":
        scores -= table["corrections"]
    if not np.isfinite(scores).all():
        raise damaged(table.index)
    rows = candidates[_best_first(scores[candidates], max(top, RERANK_DEPTH))]
    scores = scores[rows]
    if rule == "reranked":
        tokens = torch.tensor(table["tokens"][rows[:RERANK_DEPTH]])
        bonus = model.spec.scoring.rerank_weight * head_scores(model, list(tokens), words).numpy()
        # Rows past the shortlist get its least bonus, which keeps them behind it and in their order.
        scores += np.pad(bonus, (0, len(rows) - len(bonus)), mode="minimum")
    order = _best_first(scores, top)
    return rows[order], scores[order]


def _best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores. Ties keep their order."""
    count = min(count, len(scores))
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
