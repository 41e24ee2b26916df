"""The small parts that every strategy shares."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.fusion.layout import summarise


class Encoded(NamedTuple):
    """An encoder's output for a batch. `summary` [B, 2D] is of all tokens, even if these are condensed."""

    tokens: Tokens
    summary: Tensor

    @classmethod
    def of(cls, modality: str, tokens: Tokens) -> "Encoded":
        with torch.autocast(tokens.values.device.type, enabled=False):
            return cls(tokens, summarise(modality, Tokens(tokens.values.float(), tokens.mask)))


class Standardise(nn.Module):
    """Subtracts the training mean and divides by the training deviation, channel by channel.

    In training it also drops channels, the same ones for all tokens of an item, in the same pass.
    """

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.mean = nn.Buffer(torch.zeros(width))
        self.scale = nn.Buffer(torch.ones(width))

    def fit(self, samples: Tensor) -> None:
        """Take the statistics of `samples` [n, D]."""
        deviation, mean = torch.std_mean(samples.float(), 0, correction=0)
        self.mean.copy_(mean)
        # The floor keeps a channel that hardly varied in training from swamping the others later.
        self.scale.copy_(1 / deviation.clamp(min=max(0.1 * float(deviation.mean()), 1e-4)))

    def forward(self, values: Tensor) -> Tensor:
        """[B, ..., D] -> the same, in the autocast dtype if there is one."""
        kind = values.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        scale: Tensor = self.scale
        if self.training and self.dropout:
            scale = F.dropout(scale.expand(len(values), *[1] * (values.dim() - 2), -1), self.dropout)
        centred = values.to(dtype) - self.mean.to(dtype)
        return centred.mul_(scale.to(dtype))


def feed_forward(width: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * output_dim), nn.GELU(), nn.Linear(2 * output_dim, output_dim))


def zero_out(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
