"""What both networks begin with: cached features in, fused tokens out."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.features.dataset import Chunk, summarise
from modalign.fusion import Fusion, Standardise
from modalign.fusion.base import FUSIONS
from modalign.fusion.regions import fuse_at_rate
from modalign.models.spec import CLOSED_FORM, ModelSpec


class Loss(NamedTuple):
    """A step minimises the sum of `total` over the sum of `count`, across its batches and processes."""

    total: Tensor
    count: Tensor | float = 1.0  # type: ignore[assignment]


def mean_loss(losses: Iterable[Loss]) -> float:
    totals, counts = zip(*losses, strict=True)
    return float(sum(totals)) / max(float(sum(counts)), 1.0)


class Encoded(NamedTuple):
    """An encoder's output for a batch. `summary` [B, 2D] is of all tokens, even if `tokens` are pooled."""

    tokens: Tokens
    summary: Tensor

    @classmethod
    def of(cls, tokens: Tokens) -> Encoded:
        return cls(tokens, summarise(tokens))


class Connector(nn.Module):
    """`towers` holds the encoders, by modality, and any language model, once `Model` has loaded them."""

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__()
        self.token_rate = spec.token_rate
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
        if self.token_rate:
            return fuse_at_rate(self.fusion, self.standardise(media), self.token_rate)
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
