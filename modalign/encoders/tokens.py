"""The one type that travels from encoders through fusion.

Shapes, throughout the package: B items in a batch, N tokens in, K tokens out, D width,
H attention heads, L length of a prepared input or of a language model's row, R such rows,
V vocabulary, T captions, E embedding width.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modalign.hardware import upload


@dataclass(frozen=True)
class Layout:
    """Where an encoder's tokens lie. The default is a plain sequence.

    Args:
        leading: How many class and register tokens come first. The first of them stands for the whole.
        grid: The rows and columns of the patches that follow, row by row.
        rate: For a sequence in time, its tokens a second.
    """

    leading: int = 0
    grid: tuple[int, int] | None = None
    rate: float | None = None

    @property
    def count(self) -> int | None:
        """The number of tokens, where a grid fixes it."""
        return self.leading + math.prod(self.grid) if self.grid else None


SEQUENCE = Layout()
TEXT = Layout(leading=1)
MAX_ASSUMED_LEADING = 8


def square_layout(count: int) -> Layout:
    """What format version 1 assumed of a picture's `count` tokens. Only models stored in it need this."""
    side = math.isqrt(count)
    leading = count - side**2
    return Layout(leading, (side, side)) if leading <= MAX_ASSUMED_LEADING else SEQUENCE


@dataclass(frozen=True, eq=False)
class Tokens:
    """`values` [B, N, D], and `mask` [B, N], which is True where a token is real. Unpacks as those two."""

    values: Tensor
    mask: Tensor
    layout: Layout = SEQUENCE

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.mask))

    @classmethod
    def unmasked(cls, values: Tensor, layout: Layout = SEQUENCE) -> Tokens:
        return cls(values, torch.ones(values.shape[:2], dtype=torch.bool, device=values.device), layout)

    @classmethod
    def pad(cls, rows: Sequence[Tensor], layout: Layout = SEQUENCE) -> Tokens:
        """Stack rows of different lengths, padded on the right with zeros."""
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        # Not pad_sequence: its backward copies the whole batch once for each row.
        values = torch.cat(list(rows))
        if not mask.all():
            places = upload(mask.flatten().nonzero()[:, 0], values.device)
            values = values.new_zeros(mask.numel(), *values.shape[1:]).index_copy_(0, places, values)
        return cls(values.unflatten(0, mask.shape), upload(mask, values.device), layout)

    @classmethod
    def join(cls, parts: Sequence[Tokens]) -> Tokens:
        """Lay sequences end to end."""
        if len(parts) == 1:
            return parts[0]
        return cls(torch.cat([part.values for part in parts], 1), torch.cat([part.mask for part in parts], 1))

    def rows(self) -> list[Tensor]:
        """Each item's real tokens."""
        mask = self.mask.cpu()
        places = upload(mask.flatten().nonzero()[:, 0], self.values.device)
        return list(self.values.flatten(0, 1).index_select(0, places).split(mask.sum(1).tolist()))

    def to(self, device: torch.device | str) -> Tokens:
        device = torch.device(device)
        return Tokens(upload(self.values, device), upload(self.mask, device), self.layout)

    def with_values(self, values: Tensor) -> Tokens:
        """The same places, holding other values."""
        return replace(self, values=values)

    def mean(self) -> Tensor:
        """[B, D], over real tokens; zero for an item that has none."""
        total = self.mask.to(self.values.dtype)[:, None] @ self.values
        return total[:, 0] / self.mask.sum(1, keepdim=True).clamp(min=1)
