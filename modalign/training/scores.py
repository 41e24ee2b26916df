"""Scoring a model on one split of cached features."""

import time
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any

import torch

from modalign.datasets.conversations import Turn
from modalign.encoders.batching import restore_order
from modalign.evaluation import (
    Ranks,
    Statistic,
    answer_accuracy,
    caption_scores,
    ratio_statistic,
    word_error_rate,
)
from modalign.features.conversations import ConversationBatch, ConversationDataset
from modalign.features.dataset import FeatureDataset
from modalign.models import scoring
from modalign.models.model import Model, RetrievalModel, TextModel
from modalign.models.writer import as_turns
from modalign.progress import note, progress

GENERATION_BATCH = 64


@dataclass
class Scores:
    """`figures` is what gets printed. `statistics` has the main metrics by item, for intervals."""

    figures: dict[str, Any] = field(default_factory=dict)
    statistics: dict[str, Statistic] = field(default_factory=dict)
    control: dict[str, Statistic] = field(default_factory=dict)
    ranks: dict[tuple[str, str], Ranks] = field(default_factory=dict)  # By modality set and scoring rule.
    rerank_ms: float = 0.0
    captions: list[str] = field(default_factory=list)


@singledispatch
def score(model: Model, dataset: FeatureDataset, beams: int | None = None) -> Scores:
    """Recall for a retrieval model, and caption scores for one that writes."""
    raise NotImplementedError


@score.register
def _score_recall(model: RetrievalModel, dataset: FeatureDataset, beams: int | None = None) -> Scores:
    ranks, rerank_ms = {}, 0.0
    for modality_set in scored_modality_sets(model, dataset):
        embedded = scoring.embed_dataset(model, dataset, modality_set, with_tokens=bool(model.spec.reranker))
        for rule in scoring.available_rules(model):
            started = time.perf_counter()
            ranks[modality_set, rule] = ranked = scoring.rank(model, *embedded, modality_set, rule)
            if rule == "reranked" and not rerank_ms:
                rerank_ms = (
                    1000 * (time.perf_counter() - started) / (len(ranked.to_text) + len(ranked.to_media))
                )
    scores = recall_scores(ranks)
    scores.figures["default_rule"] = model.spec.scoring.rule
    return replace(scores, rerank_ms=rerank_ms)


def recall_scores(ranks: dict[Any, Ranks]) -> Scores:
    """From ranks, by modality set and rule. The first modality set is the main one."""
    scores, (main_set, _) = Scores({"by_view": {}}, ranks=ranks), next(iter(ranks))
    for (modality_set, rule), ranked in ranks.items():
        figures = scores.figures if rule == "cosine" else scores.figures.setdefault(rule, {})
        figures |= ranked.metrics(modality_set)
        if rule == "cosine":
            figures["by_view"][modality_set] = ranked.mean_recall
        if modality_set == main_set:
            figures["mean_recall"] = ranked.mean_recall
            prefix = "" if rule == "cosine" else f"{rule} "
            scores.statistics[f"{prefix}mean_recall"] = ranked.statistic()
            scores.statistics[f"{prefix}{modality_set}_to_text R@1"] = ranked.statistic("to_text", 1)
            scores.statistics[f"{prefix}text_to_{modality_set} R@1"] = ranked.statistic("to_media", 1)
    return scores


@score.register
def _score_captions(model: TextModel, dataset: FeatureDataset, beams: int | None = None) -> Scores:
    model.load_towers()
    if isinstance(dataset, ConversationDataset):
        return score_answers(model, dataset, torch.arange(len(dataset.examples)), beams)
    modality_sets = scored_modality_sets(model, dataset)
    written = {
        modality_set: write_captions(model, dataset, dataset.members(modality_set), modality_set, beams)
        for modality_set in modality_sets
    }
    scores = written_scores(dataset, written)
    items = dataset.members(modality_sets[0])
    for statistics, shown in ((scores.statistics, items), (scores.control, items[_others(len(items))])):
        losses, counts = torch.zeros(2, len(items))
        for batch in dataset.caption_batches(shown, modality_sets[0]):
            places = batch.media.places
            captions = [dataset.items[item].captions for item in items[places].tolist()]
            with torch.no_grad():
                loss, count = model.network.losses(batch._replace(captions=captions))
            losses[places], counts[places] = loss.cpu(), count.cpu().float()
        statistics["loss"] = ratio_statistic(losses, counts)
    scores.figures["loss"] = scores.statistics["loss"].value
    scores.figures["wrong_media"]["loss"] = scores.control["loss"].value
    return scores


def written_scores(dataset: FeatureDataset, written: dict[str, list[str]]) -> Scores:
    """From a caption for each item of each modality set. The first modality set is the main one."""
    references = {
        modality_set: [dataset.items[item].captions for item in dataset.members(modality_set).tolist()]
        for modality_set in written
    }
    (modality_set, captions), *other_sets = written.items()
    scores = Scores(captions=captions)
    swapped = [captions[place] for place in _others(len(captions)).tolist()]
    for statistics, candidates in ((scores.statistics, captions), (scores.control, swapped)):
        text = caption_scores(candidates, references[modality_set])
        statistics |= {"cider": text.cider_statistic, "bleu4": text.bleu4_statistic}
        if modality_set == "audio":
            statistics["wer"] = word_error_rate(candidates, references[modality_set])
    scores.figures = {name: statistic.value for name, statistic in scores.statistics.items()}
    scores.figures["by_view"] = {modality_set: scores.figures["cider"]} | {
        other: caption_scores(candidates, references[other]).cider for other, candidates in other_sets
    }
    scores.figures["wrong_media"] = {name: statistic.value for name, statistic in scores.control.items()}
    return scores


@torch.no_grad()
def score_answers(
    model: TextModel, dataset: ConversationDataset, examples: torch.Tensor, beams: int | None
) -> Scores:
    """Each of the assistant's turns is asked for, after the true turns before it."""
    asked: list[tuple[Turn, ...]] = []
    answers: list[list[tuple[str, ...]]] = []
    for example in examples.tolist():
        answers.append([])
        for turns, last_answers in dataset.examples[example].conversations:
            for place in (place for place, turn in enumerate(turns) if turn.role == "assistant"):
                asked.append(turns[:place])
                answers[-1].append((place == len(turns) - 1 and last_answers) or (turns[place].text,))
    written: list[str | None] = []
    with progress(f"Answering with {model.spec.fusion}", len(asked)) as advance:
        for batch in dataset.conversation_batches(asked):
            written += _replies(model, batch, model.language.beams if beams is None else beams)
            advance(len(batch.conversations))
    if too_long := written.count(None):
        note(
            f"{too_long:,} of {len(asked):,} questions do not fit the language model's context, "
            "and count as wrong."
        )
    remaining = iter(written)
    replies = [[next(remaining) or "" for _ in forms] for forms in answers]
    accuracy = answer_accuracy(replies, answers)
    figures = {
        "accuracy": accuracy.value,
        "questions": len(asked),
        "too_long": too_long,
        "by_view": {model.spec.modality_sets[0]: accuracy.value},
    }
    return Scores(figures, {"accuracy": accuracy}, captions=[first for first, *_ in replies])


def _replies(model: TextModel, batch: ConversationBatch, beams: int) -> list[str | None]:
    """A reply takes the room that its conversation leaves. None stands for one that leaves none."""
    language, language_model = model.language, model.language_model
    prefix, conversations = model.network.prefixes(batch.media), as_turns(batch.conversations)
    limits = [
        int(min(room, language.max_new_tokens))
        for room in language_model.room_for_replies(prefix, conversations)
    ]
    replies: dict[int, str] = {}
    for limit in {limit for limit in limits if limit > 0}:
        places = [place for place, own in enumerate(limits) if own == limit]
        texts = language_model.reply(
            prefix, [conversations[place] for place in places], beams, limit, language.length_penalty
        )
        replies.update(zip(places, texts, strict=True))
    return [replies.get(place) for place in range(len(limits))]


def _others(count: int) -> torch.Tensor:
    """For the control, another item for each. Shuffled, since files are often sorted by class."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order.roll(1)[order.argsort()]


@torch.no_grad()
def write_captions(
    model: TextModel, dataset: FeatureDataset, items: torch.Tensor, modality_set: str, beams: int | None
) -> list[str]:
    network = model.network
    batches = []
    with progress(f"Captioning with {model.spec.fusion}", len(items)) as advance:
        for chunk in dataset.chunks(items, modality_set, GENERATION_BATCH):
            prompt = network.prompt_for(chunk.features)
            lines = model.write(network.encode(chunk), prompt, beams, model.language.max_new_tokens)
            batches.append((chunk.places.tolist(), lines))
            advance(len(lines))
    return restore_order(batches)


def scored_modality_sets(model: Model, dataset: FeatureDataset) -> list[str]:
    return [modality_set for modality_set in model.spec.modality_sets if dataset.has(modality_set).any()]
