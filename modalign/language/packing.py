"""Lay captions out so that a decoder reads each shared token once, and hardly any padding.

A row is a trie. An item's captions branch off after its prefix, or after the words that they
start with, and the items of a row share the prompt's opening. A token attends to its ancestors
only and takes its depth as its position, so it sees just what it would in a row of its own.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from modalign.language.symbols import Example

MAX_ITEMS_PER_ROW = 8


class Row:
    """A trie of symbols, stored with parents before their children."""

    def __init__(self, examples: Sequence[Example], items: Sequence[int]) -> None:
        self.symbols: list[int] = []
        self.positions: list[int] = []
        self.targets: list[tuple[int, int, int]] = []  # a slot, the word that it predicts, the item
        self._paths: list[list[int]] = []
        self._slots: dict[tuple[int, int], int] = {}
        for item in items:
            prompt, captions = examples[item]
            for caption in captions:
                stem = self._extend([], prompt)
                path = self._extend(stem, caption[:-1])
                self._paths.append(path)
                predictors = path[len(stem) - 1 :]
                self.targets += [(slot, word, item) for slot, word in zip(predictors, caption, strict=True)]

    def _extend(self, stem: list[int], symbols: list[int]) -> list[int]:
        path = list(stem)
        for symbol in symbols:
            slot = self._slots.setdefault((path[-1] if path else -1, symbol), len(self.symbols))
            if slot == len(self.symbols):
                self.symbols.append(symbol)
                self.positions.append(len(path))
            path.append(slot)
        return path

    def visibility(self, length: int) -> np.ndarray:
        """[L, L], True where a slot may attend to another. Padding sees itself, to stay finite."""
        together = np.eye(length, dtype=bool)
        for path in self._paths:
            together[np.ix_(path, path)] = True
        return np.tril(together)


def pack(examples: Sequence[Example], width: int, max_length: float) -> list[Row] | None:
    """Deal the items into the cheapest set of rows, or return None if none is short enough."""
    sizes = [len(Row(examples, [item]).symbols) for item in range(len(examples))]
    row_counts = sorted({math.ceil(len(sizes) / share) for share in range(1, MAX_ITEMS_PER_ROW + 1)})
    deals = [deal for count in row_counts if (deal := _deal(sizes, count))[0] <= max_length]
    if not deals:
        return None
    # Longer rows even out better, but attention is quadratic: measured on a CPU, it costs as much
    # as the rest of a layer when a row is about twice as long as the model is wide.
    _, groups = min(deals, key=lambda deal: len(deal[1]) * deal[0] * (2 * width + deal[0]))
    return [Row(examples, items) for items in groups]


def _deal(sizes: Sequence[int], row_count: int) -> tuple[int, list[list[int]]]:
    """Give each item, largest first, to the emptiest row. Return the longest row's size, and the rows."""
    groups: list[list[int]] = [[] for _ in range(row_count)]
    loads = [(0, row) for row in range(row_count)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        load, row = loads[0]
        groups[row].append(item)
        heapq.heapreplace(loads, (load + sizes[item], row))
    return max(loads)[0], groups
