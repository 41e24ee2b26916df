"""The answer objective: with fused tokens in a conversation, a language model says the assistant's turns."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, ClassVar

import torch
from torch import Tensor

from modalign import distributed
from modalign.datasets.conversations import Turn
from modalign.features.conversations import ConversationBatch, ConversationDataset
from modalign.models.connector import mean_loss
from modalign.progress import note
from modalign.training.captioning import Captioning, rough_token_count
from modalign.training.loop import Stage
from modalign.training.objective import register_objective
from modalign.training.scores import score_answers

VALIDATION_CONVERSATIONS = 1024
SHORT_ANSWER_WORDS = 5


@register_objective("answer")
class Answering(Captioning):
    train: ConversationDataset
    validation: ConversationDataset
    reads_conversations = True
    defaults: ClassVar[dict[str, Any]] = {"beams": 1}

    def main_stage(self, learns: tuple[str, ...]) -> Stage:
        """Short answers are chosen by accuracy, which goes on rising after the loss has turned."""
        self._count_cuts()
        examples = self.validation.examples
        counts = torch.tensor([len(example.conversations) for example in examples])
        held_out = torch.arange(len(examples))[:: max(int(counts.sum()) // VALIDATION_CONVERSATIONS, 1)]
        short = (
            median(len(text.split()) for example in examples for text in example.captions)
            <= SHORT_ANSWER_WORDS
        )

        def validate() -> float:
            if short:
                return score_answers(self.model, self.validation, held_out, beams=1).figures["accuracy"]
            batches = self.validation.conversation_batches(self.validation.conversations_of(held_out))
            return mean_loss(map(self.network, batches))

        return Stage(
            "answering",
            self.loss,
            learns,
            self.batches,
            validate,
            self.recipe,
            higher_is_better=short,
            main=True,
        )

    def _count_cuts(self) -> None:
        counts = dict(zip(self.train.item_of, self.prefix_lengths, strict=True))
        cuts = self.experiment.check_conversations(self.model.language_model, counts)
        if cuts.conversations:
            note(
                f"{cuts.conversations:,} training conversations are too long, and lose their end; "
                f"{cuts.with_media:,} of them lose a picture or sound with it."
            )

    def batches(self, items: Tensor, step: int) -> Iterator[ConversationBatch]:  # type: ignore[override]
        conversations = self.train.conversations_of(distributed.own_share(items))
        for part in self.passes(conversations, self._tokens_of_conversation):
            for batch in self.train.conversation_batches(part):
                yield batch._replace(weight=float(not distributed.is_idle(len(items))))

    def _tokens_of_conversation(self, turns: Sequence[Turn]) -> int:
        attached = (part for turn in turns for part in turn.parts if not isinstance(part, str))
        media = (self.train.item_of[part.modality, part.media.digest] for part in attached)
        return sum(self.prefix_lengths[item] for item in media) + rough_token_count(
            turn.text for turn in turns
        )
