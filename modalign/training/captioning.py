"""The caption objective: a language model, given the fused tokens, should write the item's captions."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from modalign import distributed
from modalign.encoders import Tokens
from modalign.features.dataset import CaptionBatch, Chunk, FeatureDataset
from modalign.models.connector import Loss
from modalign.models.model import TextModel
from modalign.models.writer import Writer
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import Objective, register_objective

VALIDATION_ITEMS = 128  # Each costs a pass through the language model, at every validation.
WORD_VALIDATION_ITEMS = 512


class WordBatch(NamedTuple):
    """`words` [B, n] are the content words of each item's captions, with repeats."""

    media: Chunk
    words: Tokens


@register_objective("caption")
class Captioning(Objective):
    """With several modalities, every other step shows one alone, so that each can caption by itself."""

    model: TextModel
    network: Writer
    writes_text = True

    def stages(self) -> Iterator[Stage | ClosedForm]:
        yield ClosedForm("statistics", self.prepare)
        if self.source:
            yield ClosedForm("source", self.copy_source)
        if self.experiment.settings.word_warm_up and not (
            self.continues or self.model.language_model.trainable
        ):
            yield from self.word_warm_up()
        learns = ("fusion", "token_norms", "prefix_norm", "prefix_offset", *self.network.learning_towers)
        yield Stage(
            "captioning",
            self.loss,
            learns,
            self.batches,
            self.validation_loss,
            self.recipe,
            higher_is_better=False,
            may_keep_step_0=self.continues,
            main=True,
        )

    def loss(self, batch: CaptionBatch) -> Loss:
        return self.network(batch)

    def batches(self, items: Tensor, step: int) -> Iterator[CaptionBatch]:
        for batch in self.train.caption_batches(distributed.own_share(items), self._view_at(step)):
            yield batch._replace(weight=0.0) if distributed.is_idle(len(items)) else batch

    def validation_loss(self) -> float:
        view = self.model.spec.views[0]
        batches = self.validation.caption_batches(self.validation.sample(view, VALIDATION_ITEMS), view)
        return _mean(map(self.loss, batches))

    def word_warm_up(self) -> Iterator[Stage | ClosedForm]:
        """Teach the fused tokens to point at the embeddings of their captions' words."""
        language_model = self.model.language_model
        # Validation items count towards which words are known, but no gradient comes from them.
        held_out = self.validation.sample(self.model.spec.views[0], WORD_VALIDATION_ITEMS)
        items = [*self.train.items, *(self.validation.items[item] for item in held_out.tolist())]
        ids, places = language_model.content_words([item.captions for item in items])
        if len(ids) < 2:
            return
        embeddings = language_model.word_embeddings(ids)

        def word_batches(
            dataset: FeatureDataset, members: Tensor, words: list[list[int]], view: str
        ) -> Iterator[WordBatch]:
            for chunk in dataset.chunks(members, view):
                rows = [torch.tensor(words[place], dtype=torch.long) for place in chunk.places.tolist()]
                yield WordBatch(chunk, Tokens.pad(rows).to(self.model.device))

        def batches(members: Tensor, step: int) -> Iterator[WordBatch]:
            own = distributed.own_share(members)
            words = [[] if distributed.is_idle(len(members)) else places[item] for item in own.tolist()]
            return word_batches(self.train, own, words, self._view_at(step))

        def loss(batch: WordBatch) -> Loss:
            log_probabilities = self.network.word_log_probabilities(
                self.network.encode(batch.media), embeddings
            )
            words, mask = batch.words
            return Loss(-(log_probabilities.gather(1, words) * mask).sum(), mask.sum())

        def validate() -> float:
            words = places[len(self.train) :]
            return _mean(map(loss, word_batches(self.validation, held_out, words, self.model.spec.views[0])))

        yield ClosedForm("word centre", lambda: self.network.centre_on(embeddings))
        learns = ("fusion", "token_norms")
        yield Stage(
            "words", loss, learns, batches, validate, self.experiment.recipe("words"), higher_is_better=False
        )

    def _view_at(self, step: int) -> str:
        media = self.model.spec.media
        return media[step // 2 % len(media)] if step % 2 else self.model.spec.views[0]


def _mean(losses: Iterator[Loss]) -> float:
    totals, counts = zip(*losses, strict=True)
    return float(sum(totals)) / max(float(sum(counts)), 1.0)
