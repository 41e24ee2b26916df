"""Position codes: without them, attention cannot tell one order of tokens from another."""

import torch
from torch import Tensor, nn

from modalign.errors import ModalignError

POSITION_KINDS = ("sinusoidal", "learned", "none")


def sinusoidal(length: int, width: int, longest_period: float = 10_000.0) -> Tensor:
    """[N, D]: sines and cosines, interleaved, of geometrically spaced frequencies."""
    frequencies = longest_period ** (-torch.arange(0, width, 2) / width)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]


def sinusoidal_grid(side: int, width: int) -> Tensor:
    """[side * side, D], row by row: half of the width codes the row, and half the column."""
    rows = sinusoidal(side, width // 2, longest_period=2.0 * side)
    columns = sinusoidal(side, width - width // 2, longest_period=2.0 * side)
    return torch.cat([rows.repeat_interleave(side, 0), columns.repeat(side, 1)], 1)


class Positions(nn.Module):
    """Adds a code to each token: the given sinusoids, a table learned from that start, or nothing."""

    def __init__(self, kind: str, sinusoids: Tensor) -> None:
        super().__init__()
        if kind not in POSITION_KINDS:
            raise ModalignError(f"Unknown positions {kind!r}. Choose from: {', '.join(POSITION_KINDS)}.")
        table = torch.zeros_like(sinusoids) if kind == "none" else sinusoids
        self.table = nn.Parameter(table) if kind == "learned" else nn.Buffer(table, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """[B, N, D] -> [B, N, D]."""
        return values + self.table[: values.shape[1]]
