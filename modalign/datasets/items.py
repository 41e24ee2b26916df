"""A data set, once it is read and checked."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property

from modalign.datasets.conversations import Conversation
from modalign.datasets.media import Media
from modalign.datasets.split_names import SPLITS, canonical_split

ContentKey = tuple[tuple[str, str], ...]


def content_key(media: dict[str, Media]) -> ContentKey:
    return tuple(sorted((modality, one.digest) for modality, one in media.items()))


@dataclass(frozen=True)
class Item:
    """A picture, a sound or both, by modality, with all of its captions.

    Items that share one of their `groups`, such as a speaker or a set of near-copies, are carved together.
    """

    media: dict[str, Media]
    captions: tuple[str, ...]
    split: str = "train"
    groups: tuple[str, ...] = ()
    conversations: tuple[Conversation, ...] = ()

    @property
    def content_key(self) -> ContentKey:
        """Equal for items whose media have the same content."""
        return content_key(self.media)


@dataclass(frozen=True, repr=False)
class Pairs:
    """Items in order of first appearance. No content is in two splits.

    Attributes:
        notes: What the user should know about how the data was read.
        skipped: How many bad rows were dropped. Each caption of a list counts as a row.
        carved: The splits that the source lacked, and that were taken from its training items.
        split_source: Where the source names its splits, such as "the column 'subset'". None if nowhere.
        columns: The column that was read for each role: "caption", "image", "start" and so on.
        version_1_splits: What format version 1 took the source to say about each item's split.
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
        present = {modality for item in self.items for modality in item.media}
        return tuple(sorted(present, key=lambda modality: (modality != "image", modality)))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any content, caption, split or the order, but not with names or places."""
        digest = hashlib.sha256()
        for item in self.items:
            digest.update(json.dumps([item.content_key, item.captions, item.split]).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split}={len(self.split(split))}" for split in SPLITS)
        return f"Pairs({self.name!r}, {sizes})"
