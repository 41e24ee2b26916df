"""Splits that share no content: leaks are removed, and missing splits are carved out in whole groups."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from modalign.datasets.items import Item, Pairs
from modalign.datasets.messages import counted, examples
from modalign.datasets.split_names import SPLITS
from modalign.errors import ModalignError

CARVED_SHARE = 0.1
MAX_CARVED_ITEMS = 5_000
MAX_OVERSHOOT = 1.5  # A group that would make a carved split larger than this many shares stays in train.
CARVING_SEED = b"modalign-splits-1"  # Never the training seed: every run must meet the same test items.


class Group(NamedTuple):
    """Items that move together. In `size`, those that share a picture or sound count once."""

    indices: list[int]
    size: int


class DisjointSets:
    """Union-find over strings. A set is named by its smallest member, whatever the order of the joins."""

    def __init__(self) -> None:
        self.parents: dict[str, str] = {}

    def find(self, key: str) -> str:
        while (parent := self.parents.get(key, key)) != key:
            self.parents[key] = self.parents[parent]
            key = parent
        return key

    def join(self, keys: Iterable[str]) -> str:
        roots = [self.find(key) for key in keys]
        self.parents.update(dict.fromkeys(roots, min(roots)))
        return min(roots)


def remove_leaks(items: list[Item], notes: list[str]) -> list[Item]:
    """Keep each picture or sound only in the last of train, val and test that holds it."""
    last_split: dict[str, int] = {}
    for item in items:
        for media in item.media.values():
            last_split[media.digest] = max(last_split.get(media.digest, 0), SPLITS.index(item.split))

    kept = []
    leaks: dict[tuple[str, str], list[str]] = {}
    for item in items:
        shared = max(item.media.values(), key=lambda media: last_split[media.digest])
        home = SPLITS[last_split[shared.digest]]
        if home == item.split:
            kept.append(item)
        else:
            leaks.setdefault((item.split, home), []).append(shared.name)
    for (split, home), names in leaks.items():
        notes.append(
            f"Kept out of {split}, because the same content is also in {home}: "
            f"{counted(len(names), 'item')} ({examples(names)})."
        )
    return kept


def remove_repeated_conversations(items: list[Item], notes: list[str]) -> list[Item]:
    """Keep each conversation only in the last of train, val and test that holds it."""
    home = {
        each.digest: split
        for split in SPLITS
        for item in items
        if item.split == split
        for each in item.conversations
    }
    kept = [tuple(each for each in item.conversations if home[each.digest] == item.split) for item in items]
    if repeats := sum(len(item.conversations) for item in items) - sum(map(len, kept)):
        notes.append(
            f"Kept out of the earlier split, being in a later one too: {counted(repeats, 'conversation')}."
        )
    return [item.with_conversations(left) for item, left in zip(items, kept, strict=True) if left]


def is_split_by_question(items: list[Item], notes: list[str]) -> bool:
    """Whether media recur across the splits of conversations. That is the user's choice, so it is kept."""
    split_of: dict[str, str] = {}
    recurring = {
        media.digest: media.name
        for item in items
        for _, media in item.attachments
        if split_of.setdefault(media.digest, item.split) != item.split
    }
    if recurring:
        notes.append(
            f"The data is split by question, and that is kept: {counted(len(recurring), 'file')} in more "
            f"than one split ({examples(list(recurring.values()))}). New media may score lower."
        )
    return bool(recurring)


def complete_splits(items: list[Item], notes: list[str]) -> tuple[list[Item], tuple[str, ...]]:
    """Give the items all three splits, and say which of them were carved."""
    trained = {group for item in items if item.split == "train" for group in item.groups}
    if shared := sum(item.split != "train" and not trained.isdisjoint(item.groups) for item in items):
        notes.append(
            f"The data's own splits are kept, though train shares a group or a recording with "
            f"{counted(shared, 'held-out item')}."
        )
    if {item.split for item in items} == {"train", "val"}:
        items = [replace(item, split="test") if item.split == "val" else item for item in items]
        notes.append("The data has only train and val, so its val items are the test split.")
    return _carve(items, notes)


def carved_as_in_version_1(pairs: Pairs) -> Pairs:
    """The same items in the splits that format version 1 gave them, for its models and its stopped runs."""
    if not pairs.version_1_splits:
        return pairs
    items = [
        replace(item, split=pairs.version_1_splits.get(item.content_key, item.split), groups=())
        for item in pairs.items
    ]
    notes = ["The splits are those of format version 1."]
    items, carved = _carve(items, notes)
    return replace(pairs, items=items, carved=carved, notes=notes)


def folds(pairs: Pairs, count: int = 5) -> list[Pairs]:
    """Grouped cross-validation: each item that the source did not hold out is tested in exactly one fold."""
    if "test" not in pairs.carved:
        raise ModalignError(f"{pairs.name} has a test split of its own, so it is not cross-validated.")
    items = [replace(item, split="train") if item.split in pairs.carved else item for item in pairs.items]
    groups = training_groups(items)
    if count < 2 or len(groups) < max(count, 3 if count > 2 else 4):
        raise ModalignError(
            f"{pairs.name} has {counted(len(groups), 'independent group')} of items, which cannot make "
            f"{counted(count, 'fold')} with three splits each."
        )
    tested: list[list[int]] = [[] for _ in range(count)]
    for group in sorted(groups, key=lambda group: -len(group.indices)):
        min(tested, key=len).extend(group.indices)
    return [replace(pairs, items=_carve(_moved(items, indices, "test"), [])[0]) for indices in tested]


def training_groups(items: list[Item]) -> list[Group]:
    """The training items that share a picture, a sound or a group, in an order seeded by their content."""
    training = {index: item for index, item in enumerate(items) if item.split == "train"}
    sets = DisjointSets()
    firsts = {index: sets.join(item.digests) for index, item in training.items()}
    units = {index: sets.find(digest) for index, digest in firsts.items()}
    first_member: dict[str, str] = {}
    for index, item in training.items():
        for name in item.groups:
            sets.join([units[index], first_member.setdefault(name, units[index])])

    members: dict[str, list[int]] = {}
    for index, unit in units.items():
        members.setdefault(sets.find(unit), []).append(index)
    order = sorted(members, key=lambda digest: hashlib.sha256(CARVING_SEED + digest.encode()).digest())
    return [Group(members[root], len({units[index] for index in members[root]})) for root in order]


def _carve(items: list[Item], notes: list[str]) -> tuple[list[Item], tuple[str, ...]]:
    """Move training items into whichever of val and test is empty."""
    present = {item.split for item in items}
    missing = tuple(split for split in ("val", "test") if split not in present)
    if not missing or "train" not in present:
        return items, ()

    groups = training_groups(items)
    if len(groups) <= len(missing):
        notes.append(
            f"There are too few distinct training items to carve out {' and '.join(missing)}: they make "
            f"{counted(len(groups), 'independent group')}. Name the splits in a column."
        )
        return items, missing

    size = max(1, min(round(CARVED_SHARE * sum(group.size for group in groups)), MAX_CARVED_ITEMS))
    # Test goes first, so that it stays the same if the user later names a validation split.
    for split in reversed(missing):
        indices, groups = _take(groups, size)
        items = _moved(items, indices, split)
        notes.append(f"The data has no {split} split: {counted(len(indices), 'item')} carved out for it.")
    return items, missing


def _take(groups: list[Group], size: int) -> tuple[list[int], list[Group]]:
    """The items of the first groups that make up about `size`, and the other groups."""
    room = max(MAX_OVERSHOOT * size, min(group.size for group in groups))
    indices: list[int] = []
    rest: list[Group] = []
    taken = 0
    for position, group in enumerate(groups):
        # Two groups are left if possible: one for the other carved split, and one to train on.
        can_spare = not taken or len(rest) + len(groups) - position > 2
        if taken < size and taken + group.size <= room and can_spare:
            indices += group.indices
            taken += group.size
        else:
            rest.append(group)
    return indices, rest


def _moved(items: list[Item], indices: Sequence[int], split: str) -> list[Item]:
    moved = list(items)
    for index in indices:
        moved[index] = replace(items[index], split=split)
    return moved
