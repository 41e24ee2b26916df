"""Splits that share no content: leaks are removed, and missing splits are carved out."""

import hashlib
from dataclasses import replace

from modalign.datasets.items import SPLITS, Item
from modalign.datasets.messages import counted, examples

CARVED_SHARE = 0.1
MAX_CARVED_ITEMS = 5_000
CARVING_SEED = b"modalign-splits-1"  # Never the training seed: every run must meet the same test items.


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


def carve_missing_splits(items: list[Item], notes: list[str]) -> tuple[list[Item], tuple[str, ...]]:
    """Move training items into whichever of val and test is empty. Only their content decides which."""
    present = {item.split for item in items}
    missing = tuple(split for split in ("val", "test") if split not in present)
    if not missing or "train" not in present:
        return items, ()

    groups = _training_groups(items)
    if len(groups) <= len(missing):
        notes.append(f"There are too few distinct training items to carve out {' and '.join(missing)}.")
        return items, missing

    size = max(1, min(round(CARVED_SHARE * len(groups)), MAX_CARVED_ITEMS))
    items = list(items)
    # Test goes first, so that it stays the same if the user later names a validation split.
    for position, split in enumerate(reversed(missing)):
        indices = [index for group in groups[position * size : (position + 1) * size] for index in group]
        for index in indices:
            items[index] = replace(items[index], split=split)
        notes.append(f"The data has no {split} split: {counted(len(indices), 'item')} carved out for it.")
    return items, missing


def _training_groups(items: list[Item]) -> list[list[int]]:
    """Indices of training items that share a picture or sound, and so move together, in seeded order."""
    leader: dict[str, str] = {}

    def find(digest: str) -> str:
        while leader.setdefault(digest, digest) != digest:
            leader[digest] = leader[leader[digest]]
            digest = leader[digest]
        return digest

    training = {
        index: [media.digest for media in item.media.values()]
        for index, item in enumerate(items)
        if item.split == "train"
    }
    for digests in training.values():
        leaders = [find(digest) for digest in digests]
        leader.update(dict.fromkeys(leaders, min(leaders)))
    groups: dict[str, list[int]] = {}
    for index, digests in training.items():
        groups.setdefault(find(digests[0]), []).append(index)
    order = sorted(groups, key=lambda digest: hashlib.sha256(CARVING_SEED + digest.encode()).digest())
    return [groups[digest] for digest in order]
