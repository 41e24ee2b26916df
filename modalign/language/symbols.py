"""Words and prefix tokens in one sequence of integers, and their embeddings.

A symbol is a word's id or, below zero, a token of the prefix. Prompts can then be spliced,
padded and packed as plain lists, and embedded once at the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Example(NamedTuple):
    """One item: its prompt with the prefix spliced in, and its captions with their end tokens."""

    prompt: list[int]
    captions: list[list[int]]


def prefix_symbols(mask: Tensor) -> list[list[int]]:
    """Name each item's real tokens in a prefix with mask [B, N]."""
    return [
        [~(item * len(row) + place) for place, real in enumerate(row) if real]
        for item, row in enumerate(mask.tolist())
    ]


def pad(rows: Sequence[list[int]], device: torch.device, *, fill: int = 0, left: bool = False) -> Tensor:
    """Lists of any lengths in, [R, L] out."""
    length = max(map(len, rows))
    gaps = [[fill] * (length - len(row)) for row in rows]
    padded = [gap + row if left else row + gap for row, gap in zip(rows, gaps, strict=True)]
    return torch.tensor(padded, dtype=torch.long, device=device)


def embed(
    model: Any, rows: Sequence[list[int]], prefix: Tensor, *, left: bool = False
) -> tuple[Tensor, Tensor]:
    """Rows of symbols and the prefix [B, N, D] in; embeddings [R, L, D] and a 0/1 mask [R, L] out."""
    symbols = pad(rows, prefix.device, left=left)
    words = model.get_input_embeddings()(symbols.clamp(min=0))
    from_prefix = symbols < 0
    tokens = prefix.flatten(0, 1)[~symbols[from_prefix]].to(words.dtype)
    mask = pad([[1] * len(row) for row in rows], prefix.device, left=left)
    return words.index_put((from_prefix,), tokens), mask
