"""One split of conversations: the features of their pictures and sounds, and batches of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from modalign.datasets import Item
from modalign.datasets.conversations import Attachment, Turn
from modalign.encoders import Encoder
from modalign.features.dataset import Chunk, FeatureDataset

CONVERSATIONS_PER_PASS = {"cpu": 64, "cuda": 256}

# Each turn's role and parts. A part is a text, or a picture's or sound's place in the batch.
type Turns = list[tuple[str, list[str | int]]]


class ConversationBatch(NamedTuple):
    """One pass of a text objective. `weight` is 0 in a process that has no item of its own."""

    media: list[Chunk]
    conversations: list[Turns]
    weight: float = 1.0


def number_media(conversations: Sequence[Sequence[Turn]]) -> tuple[list[Attachment], list[Turns]]:
    """The distinct pictures and sounds, and the conversations with their numbers in their place."""
    distinct: dict[tuple[str, str], tuple[int, Attachment]] = {}

    def number(part: Attachment) -> int:
        return distinct.setdefault((part.modality, part.media.digest), (len(distinct), part))[0]

    def numbered_parts(parts: Sequence[str | Attachment]) -> Iterator[str | int]:
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            members: list[Any] = list(run)
            yield from [" ".join(members).strip()] if is_text else map(number, members)

    numbered = [[(role, list(numbered_parts(parts))) for role, parts in turns] for turns in conversations]
    return [attachment for _, attachment in distinct.values()], numbered


@dataclass(frozen=True)
class ConversationDataset(FeatureDataset):
    """`items` are the distinct pictures and sounds, each with all that is said about it as its captions.

    `examples` are the data's own items, each with the conversations about one set of media.
    """

    examples: Sequence[Item] = ()
    item_of: dict[tuple[str, str], int] = field(default_factory=dict)

    @classmethod
    def encode(
        cls,
        items: Sequence[Item],
        encoders: Mapping[str, Encoder],
        device: torch.device,
        shared: bool = False,
    ) -> Self:
        said: dict[tuple[str, str], tuple[Attachment, list[str]]] = {}
        for conversation in (each for item in items for each in item.conversations):
            for part in conversation.attachments:
                _, texts = said.setdefault((part.modality, part.media.digest), (part, []))
                texts += [turn.text for turn in conversation.turns if turn.role != "system"]
        media = [Item({part.modality: part.media}, tuple(texts)) for part, texts in said.values()]
        dataset = super().encode(media, encoders, device, shared)
        return replace(dataset, examples=items, item_of={key: place for place, key in enumerate(said)})

    def conversation_batches(self, conversations: Sequence[Sequence[Turn]]) -> Iterator[ConversationBatch]:
        """In order. Within a batch, conversations about one picture share its features."""
        size = CONVERSATIONS_PER_PASS.get(self.device.type, CONVERSATIONS_PER_PASS["cpu"])
        for batch in batched(conversations, size, strict=False):
            attachments, numbered = number_media(batch)
            members = [self.item_of[part.modality, part.media.digest] for part in attachments]
            yield ConversationBatch(list(self.chunks(torch.tensor(members))) if members else [], numbered)

    def conversations_of(self, examples: Tensor) -> list[Sequence[Turn]]:
        return [each.turns for example in examples.tolist() for each in self.examples[example].conversations]
