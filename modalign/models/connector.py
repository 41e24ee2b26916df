"""What both networks begin with: cached features in, fused tokens out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.features.dataset import Chunk, summarise
from modalign.fusion import Fusion
from modalign.fusion.base import FUSIONS
from modalign.models.spec import CLOSED_FORM, ModelSpec


class Loss(NamedTuple):
    """A step minimises the sum of `total` over the sum of `count`, across its batches and processes."""

    total: Tensor
    count: Tensor | float = 1.0  # type: ignore[assignment]


class Encoded(NamedTuple):
    """An encoder's output for a batch. `summary` [B, 2D] is of all tokens, even if `tokens` are pooled."""

    tokens: Tokens
    summary: Tensor

    @classmethod
    def of(cls, tokens: Tokens) -> "Encoded":
        return cls(tokens, summarise(tokens))


class Connector(nn.Module):
    """`towers` holds the encoders, by modality, and any language model, once `Model` has loaded them."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__()
        self.towers: Any = nn.ModuleDict()
        self.fusion = None if spec.fusion in CLOSED_FORM else build_fusion(spec)
        self.token_norms = nn.ModuleDict(
            {modality: Standardise(width, dropout) for modality, width in spec.media_dims.items()}
        )

    def encode(self, chunk: Chunk) -> dict[str, Encoded]:
        """Run the part of each encoder that learns, and so could not be cached. Most have none."""
        encoded = {}
        for modality, cached in chunk.features.items():
            if modality in chunk.summaries:
                encoded[modality] = Encoded(cached, chunk.summaries[modality])
            else:
                values = cached.values.float() if cached.values.is_floating_point() else cached.values
                encoded[modality] = Encoded.of(self.towers[modality].finish(cached.with_values(values)))
        return encoded

    def standardise(self, media: Mapping[str, Encoded]) -> dict[str, Tokens]:
        return {
            modality: tokens.with_values(self.token_norms[modality](tokens.values))
            for modality, (tokens, _) in media.items()
        }

    def fuse(self, media: Mapping[str, Encoded]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, K, output_dim]."""
        if self.fusion is None:
            raise ModalignError("A cca or zero-shot model has no fusion module, and so gives no tokens.")
        return self.fusion(self.standardise(media))

    def output_tokens(self, media: Mapping[str, Encoded]) -> Tokens:
        """The fused tokens, as a user gets them."""
        return self.fuse(media)

    def get_part(self, name: str) -> Any:
        """A child module or a parameter, by its dotted name."""
        parent, _, child = name.rpartition(".")
        return getattr(self.get_submodule(parent), child)

    @property
    def learning_towers(self) -> tuple[str, ...]:
        """The names, as parts of this network, of the towers that have weights to train."""
        return tuple(f"towers.{name}" for name, tower in self.towers.items() if has_trainable_weights(tower))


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


def build_fusion(spec: ModelSpec) -> Fusion:
    try:
        return FUSIONS[spec.fusion](spec.media_dims, spec.output_dim, spec.num_tokens, **spec.fusion_options)
    except TypeError as error:
        raise ModalignError(
            f"The options {spec.fusion_options} do not suit {spec.fusion}: {error}"
        ) from error


def feed_forward(width: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * output_dim), nn.GELU(), nn.Linear(2 * output_dim, output_dim))


def has_trainable_weights(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
