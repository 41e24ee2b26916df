"""A text encoder's attention weights, recorded during its own forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from modalign.encoders import Encoder, attention
from modalign.encoders.layers import SelfAttention


@contextmanager
def recorded_attention(encoder: Encoder) -> Iterator[list[Tensor]]:
    """Yield a list that encoding one text fills with each layer's weights [H, N, N]; an LSTM adds none."""
    maps: list[Tensor] = []

    def record_ours(layer: SelfAttention, arguments: tuple[Tensor, ...]) -> None:
        # The fused kernel keeps no weights, so the reference works them out from the same input.
        maps.append(attention(*layer.project(arguments[0]))[1][0].cpu())

    def ask(model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, {**keywords, "output_attentions": True}

    def record_pretrained(model: Any, arguments: Any, output: Any) -> None:
        maps.extend(weights[0].float().cpu() for weights in getattr(output, "attentions", None) or ())

    with ExitStack() as undo:
        for layer in encoder.modules():
            if isinstance(layer, SelfAttention):
                undo.enter_context(layer.register_forward_pre_hook(record_ours))
        if getattr(encoder, "pretrained", False):
            model: Any = encoder.model
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("eager")  # The one that returns its weights.
            undo.enter_context(model.register_forward_pre_hook(ask, with_kwargs=True))
            undo.enter_context(model.register_forward_hook(record_pretrained))
        yield maps
