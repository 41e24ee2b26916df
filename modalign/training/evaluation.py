"""Scoring a finished model on one split, and `modalign.evaluate`."""

import time
from dataclasses import dataclass, field, replace
from functools import singledispatch
from pathlib import Path
from typing import Any

import torch

from modalign.datasets import Item, Pairs, load_pairs
from modalign.datasets.items import canonical_split
from modalign.datasets.splits import carved_as_in_version_1
from modalign.encoders import check_readable
from modalign.errors import ModalignError
from modalign.evaluation import Ranks, Statistic, caption_scores, ratio_statistic
from modalign.features.dataset import FeatureDataset
from modalign.models import scoring
from modalign.models.folder import load
from modalign.models.model import Model, RetrievalModel, TextModel
from modalign.progress import note, progress
from modalign.training.run import unseen_by

GENERATION_BATCH = 64
MUST_BE_NEW_TO = {"train": (), "val": ("train",), "test": ("train", "val"), "all": ("train", "val")}


@dataclass
class Scores:
    """`figures` is what gets printed. `statistics` has the first view's metrics by item, for intervals."""

    figures: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, Statistic] = field(default_factory=dict)
    control: dict[str, Statistic] = field(default_factory=dict)
    ranks: dict[tuple[str, str], Ranks] = field(default_factory=dict)  # By view and scoring rule.
    rerank_ms: float = 0.0
    captions: list[str] = field(default_factory=list)


def evaluate(
    model: Model | str | Path,
    data: Any,
    *,
    split: str | None = None,
    beams: int | None = None,
    precision: str = "auto",
    device: str = "auto",
    **read_options: Any,
) -> dict[str, Any]:
    """Score a model on one split of the data, or on `all` of it.

    By default that is the test split or, where the data names no splits, all of it. Items that would
    flatter the score, because the model has met them before, are left out.
    """
    loaded: Model = model if isinstance(model, Model) else load(model, precision=precision, device=device)
    pairs = load_pairs(data, **read_options)
    split = split or ("test" if pairs.names_splits else "all")
    split = split if split == "all" else canonical_split(split)
    for remark in pairs.notes:
        if split != "all" or "carved out" not in remark:
            note(remark)
    items = _items_to_score(loaded, pairs, split)
    present = {modality for item in items for modality in item.media} | {"text"}
    encoders = {name: loaded.encoder(name) for name in loaded.spec.encoders if name in present}
    if "text" in encoders:
        check_readable(encoders["text"], [text for item in items for text in item.captions], "the captions")
    dataset = FeatureDataset.encode(items, encoders, loaded.device)
    counts = {"split": split, "items": len(items), "captions": len(dataset.texts), "skipped": pairs.skipped}
    return {**score(loaded, dataset, beams).figures, **counts}


def _items_to_score(model: Model, pairs: Pairs, split: str) -> list[Item]:
    if any(spec.square_layout for spec in model.spec.encoders.values()):
        # Version 1 split some data otherwise. On its own training data, a model keeps the splits it had.
        stored = carved_as_in_version_1(pairs)
        if stored.split("val") and not unseen_by(model.folder, stored.split("val"), ["val"]):
            pairs = stored
    chosen = pairs.items if split == "all" else pairs.split(split)
    if split in pairs.carved:
        note(
            f"Scoring {len(chosen):,} of {len(pairs):,} items. For all that are new to the model: --split all"
        )
    known, wanted = set(model.spec.media), " or ".join(model.spec.media)
    readable = [
        replace(item, media={name: media for name, media in item.media.items() if name in known})
        for item in chosen
        if known & set(item.media)
    ]
    if len(readable) < len(chosen):
        note(f"Left out {len(chosen) - len(readable):,} items that have no {wanted}.")
    items = unseen_by(model.folder, readable, MUST_BE_NEW_TO[split])
    if len(items) < len(readable):
        note(f"Left out {len(readable) - len(items):,} items that the model was trained or validated on.")
    if not items:
        raise ModalignError(f"The {split} split of {pairs} has no {wanted} that is new to the model.")
    return items


@singledispatch
def score(model: Model, dataset: FeatureDataset, beams: int | None = None) -> Scores:
    """Recall for a retrieval model, and caption scores for one that writes."""
    raise NotImplementedError


@score.register
def _score_recall(model: RetrievalModel, dataset: FeatureDataset, beams: int | None = None) -> Scores:
    ranks, rerank_ms = {}, 0.0
    for view in _views(model, dataset):
        embedded = scoring.embed_view(model, dataset, view, with_tokens=bool(model.spec.reranker))
        for rule in scoring.available_rules(model):
            started = time.perf_counter()
            ranks[view, rule] = ranked = scoring.rank(model, *embedded, view, rule)
            if rule == "reranked" and not rerank_ms:
                rerank_ms = (
                    1000 * (time.perf_counter() - started) / (len(ranked.to_text) + len(ranked.to_media))
                )
    scores = recall_scores(ranks)
    scores.figures["default_rule"] = model.spec.scoring.rule
    return replace(scores, rerank_ms=rerank_ms)


def recall_scores(ranks: dict[Any, Ranks]) -> Scores:
    """From ranks, by view and rule. The first view is the main one."""
    scores, (main_view, _) = Scores({"by_view": {}}, ranks=ranks), next(iter(ranks))
    for (view, rule), ranked in ranks.items():
        figures = scores.figures if rule == "cosine" else scores.figures.setdefault(rule, {})
        figures |= ranked.metrics(view)
        if rule == "cosine":
            figures["by_view"][view] = ranked.mean_recall
        if view == main_view:
            figures["mean_recall"] = ranked.mean_recall
            prefix = "" if rule == "cosine" else f"{rule} "
            scores.statistics[f"{prefix}mean_recall"] = ranked.statistic()
            scores.statistics[f"{prefix}{view}_to_text R@1"] = ranked.statistic("to_text", 1)
            scores.statistics[f"{prefix}text_to_{view} R@1"] = ranked.statistic("to_media", 1)
    return scores


@score.register
def _score_captions(model: TextModel, dataset: FeatureDataset, beams: int | None = None) -> Scores:
    model.load_towers()
    views = _views(model, dataset)
    written = {view: _write_captions(model, dataset, view, beams) for view in views}
    scores = written_scores(dataset, written)
    items = dataset.members(views[0])
    for statistics, shown in ((scores.statistics, items), (scores.control, items[_others(len(items))])):
        losses, counts = torch.zeros(2, len(items))
        for batch in dataset.caption_batches(shown, views[0]):
            places = batch.media.places
            captions = [dataset.items[item].captions for item in items[places].tolist()]
            with torch.no_grad():
                loss, count = model.network.item_losses(batch._replace(captions=captions))
            losses[places], counts[places] = loss.cpu(), count.cpu().float()
        statistics["loss"] = ratio_statistic(losses, counts)
    scores.figures["loss"] = scores.statistics["loss"].value
    scores.figures["wrong_media"]["loss"] = scores.control["loss"].value
    return scores


def written_scores(dataset: FeatureDataset, written: dict[str, list[str]]) -> Scores:
    """From a caption for each item of each view. The first view is the main one."""
    references = {
        view: [dataset.items[item].captions for item in dataset.members(view).tolist()] for view in written
    }
    (view, captions), *other_views = written.items()
    scores = Scores(captions=captions)
    swapped = [captions[place] for place in _others(len(captions)).tolist()]
    for statistics, candidates in ((scores.statistics, captions), (scores.control, swapped)):
        text = caption_scores(candidates, references[view])
        statistics |= {"cider": text.cider_statistic, "bleu4": text.bleu4_statistic}
    scores.figures = {name: statistic.value for name, statistic in scores.statistics.items()}
    scores.figures["by_view"] = {view: scores.figures["cider"]} | {
        other: caption_scores(candidates, references[other]).cider for other, candidates in other_views
    }
    scores.figures["wrong_media"] = {name: statistic.value for name, statistic in scores.control.items()}
    return scores


def _others(count: int) -> torch.Tensor:
    """For the control, another item for each. Shuffled, since files are often sorted by class."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order.roll(1)[order.argsort()]


@torch.no_grad()
def _write_captions(model: TextModel, dataset: FeatureDataset, view: str, beams: int | None) -> list[str]:
    items, network = dataset.members(view), model.network
    written: dict[int, str] = {}
    with progress(f"Captioning with {model.spec.fusion}", len(items)) as advance:
        for chunk in dataset.chunks(items, view, GENERATION_BATCH):
            prompt = network.prompt_for(chunk.features)
            lines = model.write(network.encode(chunk), prompt, beams, model.language.max_new_tokens)
            written.update(zip(chunk.places.tolist(), lines, strict=True))
            advance(len(lines))
    return [written[place] for place in range(len(items))]


def _views(model: Model, dataset: FeatureDataset) -> list[str]:
    return [view for view in model.spec.views if dataset.has(view).any()]
