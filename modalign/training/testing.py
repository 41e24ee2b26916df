"""Scoring a finished model on one split."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from modalign.evaluation import Ranks, Statistic, caption_scores, ratio_statistic
from modalign.models import scoring
from modalign.models.model import Model
from modalign.progress import progress
from modalign.training.captioning import caption_losses, prefixes
from modalign.training.corpus import Corpus
from modalign.training.embedding import embed_view

GENERATION_BATCH = 64


@dataclass
class Scores:
    """`figures` is what gets printed. `statistics` has the first view's metrics by item, for intervals."""

    figures: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, Statistic] = field(default_factory=dict)
    control: dict[str, Statistic] = field(default_factory=dict)
    ranks: Ranks | None = None
    rerank_ms: float = 0.0
    captions: list[str] = field(default_factory=list)


@torch.no_grad()
def score(model: Model, corpus: Corpus, beams: int = 1) -> Scores:
    views = [view for view in model.spec.views if corpus.has(view).any()]
    return (
        _score_captions(model, corpus, views, beams)
        if model.spec.language
        else _score_recall(model, corpus, views)
    )


def _score_recall(model: Model, corpus: Corpus, views: list[str]) -> Scores:
    scores = Scores({"by_view": {}})
    for view in views:
        embedded = embed_view(model, corpus, view, with_tokens=model.reranker is not None)
        for rule in scoring.available_rules(model):
            started = time.perf_counter()
            ranks = scoring.rank(model, *embedded, view, rule)
            figures = scores.figures if rule == "cosine" else scores.figures.setdefault(rule, {})
            figures |= ranks.metrics(view)
            if rule == "cosine":
                figures["by_view"][view] = ranks.mean_recall
            if view != views[0]:
                continue
            figures["mean_recall"] = ranks.mean_recall
            prefix = "" if rule == "cosine" else f"{rule} "
            scores.statistics[f"{prefix}mean_recall"] = ranks.statistic()
            scores.statistics[f"{prefix}{view}_to_text R@1"] = ranks.statistic("to_text", 1)
            scores.statistics[f"{prefix}text_to_{view} R@1"] = ranks.statistic("to_media", 1)
            if rule == "cosine":
                scores.ranks = ranks
            elif rule == "reranked":
                queries = len(ranks.to_text) + len(ranks.to_media)
                figures["rule"] = model.spec.reranker
                scores.rerank_ms = 1000 * (time.perf_counter() - started) / queries
    return scores


def _score_captions(model: Model, corpus: Corpus, views: list[str], beams: int) -> Scores:
    scores = Scores({"by_view": {}})
    for view in views:
        items = corpus.members(view)
        references = [list(corpus.items[item].captions) for item in items.tolist()]
        written = _write_captions(model, corpus, items, view, beams)
        if view != views[0]:
            scores.figures["by_view"][view] = caption_scores(written, references).cider
            continue
        # The control gives each item another's media. Shuffled, since files are often sorted by class.
        order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
        others = order.roll(1)[order.argsort()]
        for target, shown in ((scores.statistics, torch.arange(len(items))), (scores.control, others)):
            text = caption_scores([written[place] for place in shown.tolist()], references)
            loss = ratio_statistic(*caption_losses(model, corpus, items[shown], references, view))
            target |= {"cider": text.cider_statistic, "bleu4": text.bleu4_statistic, "loss": loss}
        scores.figures |= {name: statistic.value for name, statistic in scores.statistics.items()}
        scores.figures["by_view"][view] = scores.figures["cider"]
        scores.figures["wrong_media"] = {name: statistic.value for name, statistic in scores.control.items()}
        scores.captions = written
    return scores


def _write_captions(model: Model, corpus: Corpus, items: torch.Tensor, view: str, beams: int) -> list[str]:
    assert model.spec.language is not None
    length = model.spec.language.max_new_tokens
    written: dict[int, str] = {}
    with progress(f"Captioning with {model.spec.fusion}", len(items)) as advance:
        for places, media, prefix in prefixes(model, corpus, items, view, GENERATION_BATCH):
            lines = model.language_model.generate(prefix, media, model.prompt_for(media), beams, length)
            written.update(zip(places.tolist(), lines, strict=True))
            advance(len(places))
    return [written[place] for place in range(len(items))]
