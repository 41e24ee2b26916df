"""From ranks to recall."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from modalign.errors import ModalignError
from modalign.evaluation.arrays import Array, as_positive_pairs
from modalign.evaluation.statistics import Statistic, mean_of_ratios

RECALL_AT = (1, 5, 10)


@dataclass(frozen=True, eq=False)
class Ranks:
    """Where each query's best right answer stands, from 1. All are integer tensors on the CPU."""

    to_text: torch.Tensor  # [items]
    to_media: torch.Tensor  # [texts]
    positives: torch.Tensor  # [P, 2], the (item, text) pairs that are right answers

    @classmethod
    def join(cls, parts: Sequence[Ranks]) -> Ranks:
        """The queries of several galleries as one set, each with the rank that it had in its own."""
        sizes = torch.tensor([[len(part.to_text), len(part.to_media)] for part in parts])
        return cls(
            torch.cat([part.to_text for part in parts]),
            torch.cat([part.to_media for part in parts]),
            torch.cat(
                [part.positives + start for part, start in zip(parts, sizes.cumsum(0) - sizes, strict=True)]
            ),
        )

    def metrics(self, modality: str = "image") -> dict[str, dict[str, float]]:
        return {f"{modality}_to_text": _summary(self.to_text), f"text_to_{modality}": _summary(self.to_media)}

    @property
    def mean_recall(self) -> float:
        """The mean of R@1, R@5 and R@10 in both directions."""
        return self.statistic().value

    def statistic(self, direction: str | None = None, k: int | None = None) -> Statistic:
        """Mean recall by test item, narrowed if asked to "to_text" or "to_media" and to one K."""
        items = len(self.to_text)
        # A shared caption is one query, so it travels whole with its first item. Spread over all
        # its items, it would pass for many observations and narrow the interval.
        first_item = torch.full_like(self.to_media, items)
        first_item.scatter_reduce_(0, self.positives[:, 1], self.positives[:, 0], "amin")
        sides = {"to_text": (self.to_text, np.arange(items)), "to_media": (self.to_media, first_item.numpy())}
        if direction is not None and direction not in sides:
            raise ModalignError(f'direction must be "to_text" or "to_media", not {direction!r}.')
        columns = []
        for ranks, owners in sides.values() if direction is None else [sides[direction]]:
            hits = np.mean([ranks.numpy() <= cutoff for cutoff in (RECALL_AT if k is None else [k])], axis=0)
            columns += [np.bincount(owners, 100 * hits, items), np.bincount(owners, minlength=items)]
        return Statistic(np.stack(columns, axis=1), mean_of_ratios, ceiling=100.0)


def chance_recall(links: Array) -> float:
    """The expected mean recall of random scores, given the positive (item, text) pairs."""
    items, texts = (side.bincount().numpy() for side in as_positive_pairs(links).T)
    recalls = []
    for right_answers, gallery in ((items, len(texts)), (texts, len(items))):
        for k in RECALL_AT:
            left = gallery - np.arange(min(k, gallery))  # Draws without replacement.
            all_wrong = (1 - right_answers[:, None] / left).clip(min=0).prod(axis=1)
            recalls.append(100 * (1 - all_wrong.mean()))
    return float(np.mean(recalls))


def _summary(ranks: torch.Tensor) -> dict[str, float]:
    recalls = {f"R@{k}": 100 * int((ranks <= k).sum()) / len(ranks) for k in RECALL_AT}
    return {**recalls, "median_rank": float(np.median(ranks.numpy()))}
