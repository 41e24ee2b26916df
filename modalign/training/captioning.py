"""The caption objective: a language model, given the fused tokens, should write the item's captions."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from modalign import distributed
from modalign.encoders.batching import chunks_within
from modalign.evaluation import word_error_rate
from modalign.features.conversations import ConversationBatch
from modalign.features.dataset import CaptionBatch, FeatureDataset, in_order
from modalign.models.connector import Loss, mean_loss
from modalign.models.model import TextModel
from modalign.models.writer import Writer
from modalign.training.consensus import consensus_shares, resample
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import Objective, register_objective
from modalign.training.scores import write_captions
from modalign.training.warm_up import word_warm_up

VALIDATION_ITEMS = 128  # Each costs a pass through the language model, at every validation.
LARGE_MODEL_PASS_TOKENS = 2048  # A pass ends with the item that fills this. Its gradient adds to the step's.
BYTES_PER_TOKEN = 3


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
            yield from word_warm_up(self)
        if self.model.language_model.runner.is_large:
            _ = self.prefix_lengths  # Now, since within a step it would draw from dropout's random numbers.
        yield self.main_stage(("fusion", "token_norms", "prefix_norm", *self.network.learning_towers))

    def main_stage(self, learns: tuple[str, ...]) -> Stage:
        return Stage(
            "captioning",
            self.loss,
            learns,
            self.batches,
            self.validation_errors if self.model.spec.transcribes_in_order else self.validation_loss,
            self.recipe,
            higher_is_better=False,
            may_keep_step_0=self.continues,
            main=True,
        )

    def loss(self, batch: CaptionBatch | ConversationBatch) -> Loss:
        return self.network(batch)

    def batches(self, items: Tensor, step: int) -> Iterator[CaptionBatch]:
        offset = np.random.default_rng([self.seed, step]).random()
        weight = float(not distributed.is_idle(len(items)))
        for part in self.passes(distributed.own_share(items).tolist(), self._tokens_of_item):
            for batch in self._drawn(self.train, torch.tensor(part), self.modality_set_at(step), offset):
                yield batch._replace(media=self.varied(batch.media, step), weight=weight)

    def validation_loss(self) -> float:
        modality_set = self.model.spec.modality_sets[0]
        items = self.validation.sample(modality_set, VALIDATION_ITEMS)
        return mean_loss(map(self.network, self._drawn(self.validation, items, modality_set, offset=0.5)))

    def validation_errors(self) -> float:
        """The word error rate. The loss turns early, and does not see a transcript that runs on."""
        items = self.validation.sample("audio", VALIDATION_ITEMS)
        written = write_captions(self.model, self.validation, items, "audio", beams=1)
        return word_error_rate(
            written, [self.validation.items[item].captions for item in items.tolist()]
        ).value

    def _drawn(
        self, dataset: FeatureDataset, items: Tensor, modality_set: str, offset: float
    ) -> Iterator[CaptionBatch]:
        """Batches whose captions are drawn by their consensus."""
        shares = self.training_shares if dataset is self.train else self._shares_of(dataset)
        for batch in dataset.caption_batches(items, modality_set):
            members = items[batch.media.places].tolist()
            yield batch._replace(
                captions=[resample(dataset.items[item].captions, shares[item], offset) for item in members]
            )

    @cached_property
    def training_shares(self) -> list[np.ndarray | None]:
        return self._shares_of(self.train)

    def _shares_of(self, dataset: FeatureDataset) -> list[np.ndarray | None]:
        return consensus_shares([item.captions for item in dataset.items], self.experiment.settings.consensus)

    def passes[Member](
        self, members: list[Member], tokens_of: Callable[[Member], int]
    ) -> Iterable[list[Member]]:
        """A step's members, in parts that a large language model has the memory for."""
        if not self.model.language_model.runner.is_large:
            return [members]
        return chunks_within(members, LARGE_MODEL_PASS_TOKENS, tokens_of)

    def _tokens_of_item(self, item: int) -> int:
        return self.prefix_lengths[item] + rough_token_count(self.train.items[item].captions)

    @cached_property
    @torch.no_grad()
    def prefix_lengths(self) -> list[int]:
        """How many fused tokens each training item has."""
        chunks = self.train.chunks(torch.arange(len(self.train)))
        return in_order(
            lambda chunk: self.network.fuse(self.network.encode(chunk)).mask.sum(1), chunks
        ).tolist()


def rough_token_count(texts: Iterable[str]) -> int:
    return sum(len(text.encode()) // BYTES_PER_TOKEN + 1 for text in texts)
