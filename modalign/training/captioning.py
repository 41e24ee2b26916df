"""The caption objective: a language model, given the fused tokens, should write the item's captions."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from modalign import distributed
from modalign.evaluation.captions import CaptionAgreement
from modalign.features.conversations import ConversationBatch
from modalign.features.dataset import CaptionBatch
from modalign.models.connector import Loss, mean_loss
from modalign.models.model import TextModel
from modalign.models.writer import Writer
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import Objective, register_objective
from modalign.training.warm_up import word_warm_up

VALIDATION_ITEMS = 128  # Each costs a pass through the language model, at every validation.
ITEMS_PER_CORPUS = 8192  # Enough to tell how rare a word is, in bounded memory.
LEAST_AGREEMENT = 1e-3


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
        yield self.main_stage(("fusion", "token_norms", "prefix_norm", *self.network.learning_towers))

    def main_stage(self, learns: tuple[str, ...]) -> Stage:
        return Stage(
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

    def loss(self, batch: CaptionBatch | ConversationBatch) -> Loss:
        return self.network(batch)

    def batches(self, items: Tensor, step: int) -> Iterator[CaptionBatch]:
        own, offset = distributed.own_share(items), np.random.default_rng([self.seed, step]).random()
        for batch in self.train.caption_batches(own, self.view_at(step)):
            shares = (self.caption_shares[item] for item in own[batch.media.places].tolist())
            drawn = [resample(*each, offset) for each in zip(batch.captions, shares, strict=True)]
            yield batch._replace(captions=drawn, weight=float(not distributed.is_idle(len(items))))

    @cached_property
    def caption_shares(self) -> list[np.ndarray | None]:
        captions = [item.captions for item in self.train.items]
        return [
            shares
            for start in range(0, len(captions), ITEMS_PER_CORPUS)
            for shares in consensus_shares(
                captions[start : start + ITEMS_PER_CORPUS], self.experiment.settings.consensus
            )
        ]

    def validation_loss(self) -> float:
        view = self.model.spec.views[0]
        batches = self.validation.caption_batches(self.validation.sample(view, VALIDATION_ITEMS), view)
        return mean_loss(map(self.network, batches))


def consensus_shares(captions_by_item: Sequence[Sequence[str]], power: float) -> list[np.ndarray | None]:
    """Each caption's share of its item's loss: its agreement with the item's other captions, to a power.

    What several people say of a picture is what is plain to see in it. None stands for equal shares.
    """
    if not power or all(len(captions) < 3 for captions in captions_by_item):
        return [None] * len(captions_by_item)
    agreement = CaptionAgreement([caption for captions in captions_by_item for caption in captions])
    shares: list[np.ndarray | None] = []
    start = 0
    for captions in captions_by_item:
        votes = agreement.among(np.arange(start, start + len(captions))).sum(1) + LEAST_AGREEMENT
        weights = (votes / votes.max()) ** power
        shares.append(weights / weights.sum() if len(captions) > 2 else None)
        start += len(captions)
    return shares


def resample(captions: tuple[str, ...], shares: np.ndarray | None, offset: float) -> tuple[str, ...]:
    """As many captions again, each about as often as its share. The packed loss computes a repeat once."""
    if shares is None:
        return captions
    places = np.searchsorted(
        shares.cumsum()[:-1], (np.arange(len(captions)) + offset) / len(captions), "right"
    )
    return tuple(captions[place] for place in places)
