"""A first stage for the fusion alone: its tokens learn to point at the embeddings of the right words.

It needs no pass through the language model, so a step costs a small part of a real one.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign import distributed
from modalign.encoders import Tokens
from modalign.features.dataset import Chunk, FeatureDataset
from modalign.language import LanguageModel
from modalign.models.connector import Loss, mean_loss
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import Objective
from modalign.training.recipe import plan

VALIDATION_ITEMS = 512
BLANK_TEXT = "_"  # Its embedding stands for CTC's blank.


class WordBatch(NamedTuple):
    """`words` [B, n] are each item's words, as places in the stage's vocabulary."""

    media: Chunk
    words: Tokens


def word_warm_up(objective: Objective) -> Iterator[Stage | ClosedForm]:
    """Transcripts at a token rate are aligned in order, by CTC. For other text, only word counts matter."""
    model, network = objective.model, objective.network
    train, validation = objective.train, objective.validation
    if not len(validation):
        return
    main_set = model.spec.modality_sets[0]
    # Validation items count towards which words are known, but no gradient comes from them.
    held_out = validation.sample(main_set, VALIDATION_ITEMS)
    captions = [
        item.captions for item in (*train.items, *(validation.items[item] for item in held_out.tolist()))
    ]
    in_order = model.spec.transcribes_in_order
    ids, places = (
        _spelling(model.language_model, captions)
        if in_order
        else model.language_model.content_words(captions)
    )
    if len(ids) < 2:
        return
    embeddings = model.language_model.word_embeddings(ids)
    word_loss: Callable[[Tokens, Tokens], Loss] = ctc_loss if in_order else bag_of_words_loss

    def word_batches(
        dataset: FeatureDataset, items: Tensor, words: list[list[int]], modality_set: str
    ) -> Iterator[WordBatch]:
        for chunk in dataset.chunks(items, modality_set):
            rows = [torch.tensor(words[place], dtype=torch.long) for place in chunk.places.tolist()]
            yield WordBatch(chunk, Tokens.pad(rows).to(model.device))

    def batches(items: Tensor, step: int) -> Iterator[WordBatch]:
        own = distributed.own_share(items)
        words = [[] if distributed.is_idle(len(items)) else places[item] for item in own.tolist()]
        for batch in word_batches(train, own, words, objective.modality_set_at(step)):
            yield batch._replace(media=objective.varied(batch.media, step))

    def loss(batch: WordBatch) -> Loss:
        return word_loss(network.word_logits(network.encode(batch.media), embeddings), batch.words)

    def validate() -> float:
        return mean_loss(map(loss, word_batches(validation, held_out, places[len(train) :], main_set)))

    recipe = plan("ctc" if in_order else "words", len(train), objective.experiment.settings)
    yield ClosedForm("word centre", lambda: network.prefix_norm.fit(embeddings))
    yield Stage(
        "words",
        loss,
        ("fusion", "token_norms"),
        batches,
        validate,
        recipe,
        higher_is_better=False,
        item_count=len(train),
    )


def bag_of_words_loss(logits: Tokens, words: Tokens) -> Loss:
    """Each token votes for words, and the mean vote is held against the item's word counts."""
    with torch.autocast(logits.values.device.type, enabled=False):
        votes = logits.with_values(logits.values.softmax(-1)).mean()
    return Loss(-(votes.clamp(min=1e-12).log().gather(1, words.values) * words.mask).sum(), words.mask.sum())


def ctc_loss(logits: Tokens, words: Tokens) -> Loss:
    """Word 0 is the blank. An item with no words, or with more words than tokens, adds nothing."""
    lengths = words.mask.sum(1)
    log_probabilities = logits.values.log_softmax(-1).transpose(0, 1)
    targets = F.pad(words.values, (0, 1))  # torch refuses targets of no length.
    losses = F.ctc_loss(
        log_probabilities, targets, logits.mask.sum(1), lengths, reduction="none", zero_infinity=True
    )
    return Loss((losses * (lengths > 0)).sum(), lengths.sum())


def _spelling(
    language_model: LanguageModel, captions: list[tuple[str, ...]]
) -> tuple[list[int], list[list[int]]]:
    """The ids of the blank and of the transcripts' tokens, and each first transcript as places in them."""
    (blank, *_), *transcripts = language_model.tokenizer.encode(
        [BLANK_TEXT, *(texts[0] for texts in captions)]
    )
    place = {id_: number for number, id_ in enumerate(sorted({id_ for ids in transcripts for id_ in ids}), 1)}
    return [blank, *place], [[place[id_] for id_ in ids] for ids in transcripts]
