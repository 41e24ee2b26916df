"""The caption objective: a language model, given the fused tokens, should write the item's captions."""

from collections.abc import Iterator

from torch import Tensor

from modalign import distributed
from modalign.features.conversations import ConversationBatch
from modalign.features.dataset import CaptionBatch
from modalign.models.connector import Loss, mean_loss
from modalign.models.model import TextModel
from modalign.models.writer import Writer
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import Objective, register_objective
from modalign.training.warm_up import word_warm_up

VALIDATION_ITEMS = 128  # Each costs a pass through the language model, at every validation.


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
        for batch in self.train.caption_batches(distributed.own_share(items), self.view_at(step)):
            yield batch._replace(weight=0.0) if distributed.is_idle(len(items)) else batch

    def validation_loss(self) -> float:
        view = self.model.spec.views[0]
        batches = self.validation.caption_batches(self.validation.sample(view, VALIDATION_ITEMS), view)
        return mean_loss(map(self.network, batches))
