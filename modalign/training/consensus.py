"""Which of an item's captions a step trains on."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from modalign.evaluation.captions import CaptionAgreement

ITEMS_PER_CORPUS = 8192  # Enough to tell how rare a word is, in bounded memory.
LEAST_AGREEMENT = 1e-3


def consensus_shares(captions_by_item: Sequence[Sequence[str]], power: float) -> list[np.ndarray | None]:
    """Each caption's share of its item's loss: its agreement with the item's other captions, to a power.

    What several people say of a picture is what is plain to see in it. None stands for equal shares.
    """
    blocks = batched(captions_by_item, ITEMS_PER_CORPUS, strict=False)
    return [shares for block in blocks for shares in _shares_within(block, power)]


def _shares_within(captions_by_item: Sequence[Sequence[str]], power: float) -> list[np.ndarray | None]:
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
