"""The converter: each region is projected on its own into the language model's embedding space."""

from collections.abc import Mapping

from torch import nn

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.fusion.base import Fusion, register_fusion
from modalign.fusion.regions import Skip, average_regions, share_budget, stack_regions


@register_fusion("converter")
class Converter(Fusion):
    """No token sees another region, so a fixed rule meets the budget of `num_tokens`.

    Modalities share the budget equally, and are laid end to end. With no budget, as many tokens come out
    as went in.

    Args:
        hidden_dim: The width of the MLP. With 0, the projection is one linear map.
        stack: Into how many parts a region is cut, to be laid side by side. With 1, it is averaged whole.
        skip: Whether a linear path from the region's mean runs beside the MLP, which then begins at zero.
    """

    adds_no_padding = True

    def __init__(
        self,
        input_dims: Mapping[str, int],
        output_dim: int,
        num_tokens: int | None = None,
        hidden_dim: int = 512,
        stack: int = 4,
        skip: bool = True,
    ) -> None:
        super().__init__(input_dims, output_dim, num_tokens)
        if stack < 1:
            raise ModalignError(f"A converter's stack must be at least 1, not {stack}.")
        self.stack = stack if num_tokens else 1
        self.projections = nn.ModuleDict(
            {
                name: _projection(self.stack * width, hidden_dim, output_dim)
                for name, width in input_dims.items()
            }
        )
        self.skips = nn.ModuleDict()
        if skip and hidden_dim:
            for name, width in input_dims.items():
                self.skips[name] = Skip(width, output_dim)
                for parameter in self.projections.get_submodule(f"{name}.2").parameters():
                    nn.init.zeros_(parameter)

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, K, output_dim]."""
        inputs, projected = self.in_order(inputs), []
        for (name, tokens), share in zip(
            inputs.items(), share_budget(self.num_tokens or 0, len(inputs)), strict=True
        ):
            regions = stack_regions(tokens, share, self.stack) if self.num_tokens else tokens
            values = self.projections[name](regions.values)
            if name in self.skips:
                # Not `mean`, which copies bfloat16 to float32 first.
                means = regions.values.unflatten(-1, (self.stack, -1)).sum(-2) / self.stack
                values = values + self.skips[name](regions.with_values(means))
            projected.append(Tokens(values, regions.mask))
        return Tokens.join(projected)

    def condense(self, modality: str, tokens: Tokens) -> Tokens:
        if not self.num_tokens:
            return tokens
        # A class token stays apart even where one token will hold all, so the layout stays true.
        return average_regions(tokens, max(self.num_tokens, 1 + bool(tokens.layout.leading)), self.stack)


@register_fusion("converter-linear")
class LinearConverter(Converter):
    """The converter at its natural size."""

    def __init__(self, input_dims: Mapping[str, int], output_dim: int, num_tokens: int | None = None) -> None:
        super().__init__(input_dims, output_dim, num_tokens, hidden_dim=0, stack=1)


@register_fusion("llava")
class LlavaProjector(Converter):
    """The converter in LLaVA's shape, which transformers can load: every token, through one MLP."""

    normalised_prefix = False

    def __init__(self, input_dims: Mapping[str, int], output_dim: int, num_tokens: int | None = None) -> None:
        super().__init__(input_dims, output_dim, None, hidden_dim=output_dim, stack=1, skip=False)


def _projection(width: int, hidden_dim: int, output_dim: int) -> nn.Module:
    if not hidden_dim:
        return nn.Linear(width, output_dim)
    return nn.Sequential(nn.Linear(width, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, output_dim))
