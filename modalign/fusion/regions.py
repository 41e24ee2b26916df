"""Dividing an input into regions of its grid, or stretches of its time, and averaging their tokens."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import Layout, Tokens
from modalign.fusion.base import Fusion
from modalign.hardware import upload

CLASS_TOKEN_GAIN = 4.0


def share_budget(budget: int, modalities: int) -> list[int]:
    """Equal shares, of at least one token each."""
    return [max((budget + place) // modalities, 1) for place in range(modalities)]


def average_regions(tokens: Tokens, budget: int, parts: int = 1) -> Tokens:
    """Tokens [B, N, D] -> Tokens [B, budget * parts, D]: the means of regions, each cut into `parts`.

    A class token counts as a region and stays one token, so there are `parts - 1` fewer with it. Given its
    own output, this returns the same values.
    """
    layout = tokens.layout
    if layout.grid and parts == 1 and layout.count == budget:
        return tokens
    keeps_class_token = bool(layout.leading) and budget > 1
    cells = budget - keeps_class_token
    mask = tokens.mask[:, layout.leading :]
    if layout.grid:
        members = upload(_grid_regions(*layout.grid, cells, parts), mask.device) & mask[:, None]
    else:  # Stretches divide each item's own real tokens, so padding never moves them.
        places, lengths = mask.cumsum(1)[:, None] - 1, mask.sum(1)[:, None, None]
        members = _spans(places, lengths, cells * parts) & mask[:, None]
    means = _means(members, tokens)
    if layout.leading:
        first = tokens.values[:, :1].to(means.dtype)
        means = torch.cat([first, means], 1) if keeps_class_token else (first + means) / 2
    return Tokens(
        means, tokens.mask.any(1, keepdim=True).expand(-1, means.shape[1]), Layout(int(keeps_class_token))
    )


def stack_regions(tokens: Tokens, budget: int, parts: int) -> Tokens:
    """Tokens [B, N, D] -> Tokens [B, budget, parts * D]: each region's parts side by side.

    Where a part is one token, this is pixel shuffle, or frame stacking.
    """
    regions = average_regions(tokens, budget, parts)
    if parts == 1:
        return regions
    first, rest = regions.values.tensor_split([regions.layout.leading], 1)
    stacked = torch.cat([first.repeat(1, 1, parts), rest.unflatten(1, (-1, parts)).flatten(2)], 1)
    return Tokens(stacked, regions.mask[:, :budget], regions.layout)


def shrink_grid(tokens: Tokens, side: int) -> Tokens:
    """Average a grid down to at most `side` rows and columns. Leading tokens stay as they are."""
    layout = tokens.layout
    if not layout.grid or max(layout.grid) <= side:
        return tokens
    rows, columns = (min(length, side) for length in layout.grid)
    leading = layout.leading
    members = upload(_tiles(*layout.grid, rows, columns), tokens.mask.device) & tokens.mask[:, None, leading:]
    means = _means(members, tokens)
    return Tokens(
        torch.cat([tokens.values[:, :leading].to(means.dtype), means], 1),
        torch.cat([tokens.mask[:, :leading], members.any(-1)], 1),
        Layout(leading, (rows, columns)),
    )


def frames_per_token(layout: Layout, token_rate: float) -> int:
    return max(round((layout.rate or 0) / token_rate), 1)


def fuse_at_rate(fusion: Fusion, inputs: Mapping[str, Tokens], token_rate: float) -> Tokens:
    """About `token_rate` tokens a second for each sequence in time, and the usual budget for anything else.

    The fusion reads one window at a time, as long as its budget lasts at that rate. So every fusion gives
    equally many tokens: a converter stacks neighbouring frames, and a perceiver attends within the window.
    """
    untimed = {name: tokens for name, tokens in inputs.items() if not tokens.layout.rate}
    parts = [fusion(untimed)] if untimed else []
    for name, tokens in fusion.in_order(inputs).items():
        if name in untimed:
            continue
        values, mask = (side[:, tokens.layout.leading :] for side in tokens)
        stride = frames_per_token(tokens.layout, token_rate)
        window, length = stride * (fusion.num_tokens or 1), mask.shape[1]
        # Zeros fill up the last window, alike for a clip alone and in a batch.
        filled = F.pad(values * mask[..., None], (0, 0, 0, (length + window - 1) // window * window - length))
        fused = fusion({name: Tokens.unmasked(filled.reshape(-1, window, values.shape[-1]))}).values
        kept = mask[:, ::stride]
        parts.append(Tokens(fused.reshape(mask.shape[0], -1, fused.shape[-1])[:, : kept.shape[1]], kept))
    return Tokens.join(parts)


class Skip(nn.Module):
    """A linear path from each region to its own output token.

    A class token has weights of its own, and a gain, since it says as much as all regions together.
    """

    def __init__(self, width: int, output_dim: int) -> None:
        super().__init__()
        self.regions = nn.Linear(width, output_dim)
        self.class_token = nn.Linear(width, output_dim)

    def forward(self, regions: Tokens) -> Tensor:
        """Tokens [B, K, D] -> [B, K, output_dim]."""
        first, rest = regions.values.tensor_split([min(regions.layout.leading, 1)], 1)
        own = CLASS_TOKEN_GAIN * self.class_token(first)
        return torch.cat([own, self.regions(rest)], 1)


def _means(members: Tensor, tokens: Tokens) -> Tensor:
    """[B, K, D]: the mean of each row of `members` [B, K, N], which marks tokens after the leading ones."""
    weights = members / members.sum(-1, keepdim=True).clamp(min=1)
    # Padding the weights is cheaper than slicing the values, which would copy them.
    return F.pad(weights.to(tokens.values.dtype), (tokens.layout.leading, 0)) @ tokens.values


def _spans(places: Tensor, length: Tensor | int, count: int) -> Tensor:
    """[..., count, N]: which of `places` [..., 1, N] overlap each of `count` equal spans of `length`."""
    span = torch.arange(count, device=places.device)[:, None]
    return ((places + 1) * count > span * length) & (places * count < (span + 1) * length)


def _tiles(height: int, width: int, rows: int, columns: int) -> Tensor:
    """[rows, columns, height * width], flattened to two axes: the patches in each tile."""
    down, across = _spans(torch.arange(height), height, rows), _spans(torch.arange(width), width, columns)
    return (down[:, None, :, None] & across[None, :, None, :]).flatten(2).flatten(0, 1)


def _grid_regions(height: int, width: int, cells: int, parts: int) -> Tensor:
    """[cells * parts, height * width]. Regions are as square as they can be, and lie in rows."""
    row_count = min(max(round(math.sqrt(cells * height / width)), 1), cells)
    down = max(size for size in range(1, math.isqrt(parts) + 1) if parts % size == 0)
    across = parts // down
    regions = []
    for row in range(row_count):
        columns = (cells + row) // row_count
        tiles = _tiles(height, width, row_count * down, columns * across).view(
            row_count, down, columns, across, -1
        )
        regions.append(tiles[row].transpose(0, 1).flatten(0, 2))
    return torch.cat(regions)
