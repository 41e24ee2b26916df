"""The contract of every fusion module: `{modality: Tokens}` in, `Tokens` out."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.registry import Registry


class Fusion(nn.Module):
    """A subclass takes these three arguments, then options of its own, and writes `forward`.

    `forward` gets one or more of the modalities of `input_dims`, and must ignore masked tokens.
    """

    normalised_prefix = True
    """Whether each token is normalised on its way into a language model."""

    adds_no_padding = False
    """Whether it masks no output token, given a token budget or inputs with no padding.

    A prompt can then be laid out without reading the mask, which would wait for a GPU.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls):  # Another forward pass may mask other tokens than its parent's.
            cls.adds_no_padding = vars(cls).get("adds_no_padding", False)

    def __init__(self, input_dims: Mapping[str, int], output_dim: int, num_tokens: int | None = None) -> None:
        super().__init__()
        if num_tokens is not None and num_tokens < 1:
            raise ModalignError(f"The token budget must be at least 1, not {num_tokens}.")
        self.input_dims = dict(input_dims)
        self.output_dim = output_dim
        self.num_tokens = num_tokens

    def forward(self, inputs: Mapping[str, Tokens]) -> Tokens:
        """{modality: Tokens [B, N, D]} -> Tokens [B, K, output_dim]."""
        raise NotImplementedError

    def condense(self, modality: str, tokens: Tokens) -> Tokens:
        """Fewer tokens for which `forward`, given this modality alone, has the same output.

        Training works this out once, before the features are standardised, so it may only mix tokens
        with weights that sum to one.
        """
        return tokens

    def in_order(self, inputs: Mapping[str, Tokens]) -> dict[str, Tokens]:
        """The inputs, checked, in the order of `input_dims` whatever order they came in."""
        widths = {modality: tokens.values.shape[-1] for modality, tokens in inputs.items()}
        if not widths or any(self.input_dims.get(modality) != width for modality, width in widths.items()):
            raise ModalignError(
                f"This fusion takes tokens of the widths {self.input_dims}, but got {widths}."
            )
        return {modality: inputs[modality] for modality in self.input_dims if modality in inputs}

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


FUSIONS: Registry[Fusion] = Registry("fusion", "modalign.fusions")
register_fusion = FUSIONS.register
