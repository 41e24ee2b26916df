"""Where tokens lie, on a grid or in time, and averaging them by region."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign.encoders import Tokens

MAX_LEADING_TOKENS = 8


def grid_of(modality: str, tokens: Tokens) -> tuple[int, int] | None:
    """For pictures: how many class and register tokens lead, and the side of the grid after them."""
    if modality != "image":
        return None
    # A picture either is there or is not. Partly masked tokens form a sequence, not a grid.
    if not torch.compiler.is_exporting() and (tokens.mask.any(1) != tokens.mask.all(1)).any():
        return None
    count = int(tokens.values.shape[1])
    side = math.isqrt(count)
    return (count - side**2, side) if count - side**2 <= MAX_LEADING_TOKENS else None


def pool_to_budget(modality: str, tokens: Tokens, budget: int) -> Tokens:
    """Tokens [B, N, D] -> Tokens [B, budget, D], each the mean of one region or stretch of time."""
    grid = grid_of(modality, tokens)
    if grid and tokens.values.shape[1] == budget:
        return tokens
    members = _grid_regions(*grid, budget).to(tokens.mask.device) if grid else _stretches(tokens.mask, budget)
    weights = members / members.sum(-1, keepdim=True).clamp(min=1e-6)
    pooled = weights.to(tokens.values.dtype) @ tokens.values
    return Tokens(pooled, tokens.mask.any(1, keepdim=True).expand(-1, budget))


def _spans(places: Tensor, length: Tensor | int, count: int) -> Tensor:
    """[..., count, N]: which of `places` [..., 1, N] overlap each of `count` equal spans of `length`."""
    span = torch.arange(count, device=places.device)[:, None]
    return ((places + 1) * count > span * length) & (places * count < (span + 1) * length)


def _stretches(mask: Tensor, budget: int) -> Tensor:
    """[B, budget, N]. Spans divide each item's own real tokens, so padding never moves them."""
    places = mask.cumsum(1)[:, None] - 1
    return (_spans(places, mask.sum(1)[:, None, None], budget) & mask[:, None]).float()


def _grid_regions(leading: int, side: int, budget: int) -> Tensor:
    """[budget, N]. The class token keeps a place of its own; the rest tile the grid in rows."""
    cells = max(budget - bool(leading), 1)
    row_count = round(math.sqrt(cells))
    places = torch.arange(side)
    regions = [
        (rows[:, None] & columns).flatten()
        for row, rows in enumerate(_spans(places, side, row_count))
        for columns in _spans(places, side, (cells + row) // row_count)
    ]
    members = F.pad(torch.stack(regions).float(), (leading, 0))
    if not leading:
        return members
    class_token = (torch.arange(leading + side**2) == 0).float()[None]
    return torch.cat([class_token, members]) if budget > 1 else class_token + members / side**2


def summarise(modality: str, tokens: Tokens) -> Tensor:
    """[B, 2D]: the class token and the mean or, with no class token, mean and deviation."""
    grid = grid_of(modality, tokens)
    if modality == "text" or (grid and grid[0]):
        return torch.cat([tokens.values[:, 0], tokens.mean()], 1)
    mean = tokens.mean()
    variance = Tokens((tokens.values - mean[:, None]).square(), tokens.mask).mean()
    return torch.cat([mean, (variance + 1e-6).sqrt()], 1)
