"""A data set, once it is read and checked."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from modalign.datasets.conversations import Attachment, Conversation
from modalign.datasets.media import Media
from modalign.datasets.split_names import SPLITS, canonical_split

type ContentKey = tuple[tuple[str, str], ...]


def content_key(attachments: Iterable[tuple[str, Media]]) -> ContentKey:
    return tuple(sorted({(modality, media.digest) for modality, media in attachments}))


@dataclass(frozen=True)
class Item:
    """A picture, a sound or both, by modality, with all of its captions.

    Items that share one of their `groups`, such as a speaker or a set of near-copies, are carved together.
    With `conversations`, all of which are about one set of media, `media` has the first of each modality,
    and `captions` the assistant's turns. A conversation with text alone is an item of its own, with no media.
    """

    media: dict[str, Media]
    captions: tuple[str, ...]
    split: str = "train"
    groups: tuple[str, ...] = ()
    conversations: tuple[Conversation, ...] = ()

    @property
    def attachments(self) -> list[Attachment]:
        """All of its media, distinct by content, in order of first appearance."""
        if not self.conversations:
            return [Attachment(*entry) for entry in self.media.items()]
        distinct: dict[tuple[str, str], Attachment] = {}
        for conversation in self.conversations:
            for one in conversation.attachments:
                distinct.setdefault((one.modality, one.media.digest), one)
        return list(distinct.values())

    @property
    def content_key(self) -> ContentKey:
        """Equal for items whose media have the same content."""
        return content_key(self.attachments)

    @property
    def name(self) -> str:
        """For messages."""
        return next(iter(self.media.values())).name if self.media else "text alone"

    def with_conversations(self, conversations: Sequence[Conversation]) -> Item:
        """The same item with these of its conversations, and with only their answers as its captions."""
        answers = (turn.text for each in conversations for turn in each.turns if turn.role == "assistant")
        return replace(self, conversations=tuple(conversations), captions=tuple(answers))

    @property
    def digests(self) -> list[str]:
        """Of its media. With text alone, of that text, so that repeats are carved together."""
        return [media.digest for _, media in self.attachments] or [
            hashlib.sha256(json.dumps([each.digest for each in self.conversations]).encode()).hexdigest()
        ]


@dataclass(frozen=True, repr=False)
class Pairs:
    """Items in order of first appearance. No content is in two splits, unless `split_by_question`.

    Attributes:
        notes: What the user should know about how the data was read.
        skipped: How many bad rows were dropped. Each caption of a list counts as a row.
        carved: The splits that the source lacked, and that were taken from its training items.
        split_source: Where the source names its splits, such as "the column 'subset'". None if nowhere.
        columns: The column that was read for each role: "caption", "image", "start" and so on.
        version_1_splits: What format version 1 took the source to say about each item's split.
        split_by_question: Whether the source's own splits of conversations share pictures or sounds.
    """

    items: list[Item]
    name: str = "pairs"
    layout: str = "Python objects"
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    skipped: int = 0
    carved: tuple[str, ...] = ()
    split_source: str | None = "the items"
    columns: dict[str, str] = field(default_factory=dict)
    version_1_splits: dict[ContentKey, str] = field(default_factory=dict)
    split_by_question: bool = False

    @property
    def names_splits(self) -> bool:
        """False if the source said nothing about splits, so that all three are ours."""
        return self.split_source is not None

    @property
    def has_conversations(self) -> bool:
        return any(item.conversations for item in self.items)

    @property
    def caption_column(self) -> str | None:
        return self.columns.get("caption")

    def split(self, name: str) -> list[Item]:
        wanted = canonical_split(name)
        return [item for item in self.items if item.split == wanted]

    @cached_property
    def modalities(self) -> tuple[str, ...]:
        present = {modality for item in self.items for modality, _ in item.attachments}
        return tuple(sorted(present, key=lambda modality: (modality != "image", modality)))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any content, caption, split or the order, but not with names or places."""
        digest = hashlib.sha256()
        for item in self.items:
            content = [
                item.content_key,
                item.captions,
                item.split,
                *(each.digest for each in item.conversations),
            ]
            digest.update(json.dumps(content).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split}={len(self.split(split))}" for split in SPLITS)
        return f"Pairs({self.name!r}, {sizes})"
