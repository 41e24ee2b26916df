"""The scales on both sides of a fusion: of the features that go in, and of the prefix that comes out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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


class PrefixScale(nn.Module):
    """Moves fused tokens to where a language model's word embeddings lie. Far from there, they train badly.

    Each token is normalised, and then given the root mean square `embedding_scale`, or what `fit` finds.
    """

    def __init__(self, width: int, embedding_scale: float = 1.0, normalise: bool = True) -> None:
        super().__init__()
        self.embedding_scale = embedding_scale
        self.normalise = normalise
        self.weight = nn.Parameter(torch.ones(width))
        self.offset = nn.Buffer(torch.zeros(width))

    @torch.no_grad()
    def fit(self, word_embeddings: Tensor) -> None:
        """Take the mean and the spread of `word_embeddings` [W, D]."""
        words = word_embeddings.float()
        self.offset.copy_(words.mean(0))
        self.weight.fill_((words - self.offset).square().mean().sqrt() / self.embedding_scale)

    def forward(self, values: Tensor) -> Tensor:
        """[..., D] -> the same, in float32."""
        values = values.float()
        if self.normalise:
            values = F.rms_norm(values, self.weight.shape, eps=1e-6)
        return self.offset + self.embedding_scale * self.weight * values
