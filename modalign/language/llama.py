"""The Llama family's forward pass, written out for speed.

It computes what transformers and peft compute, from copies of the frozen weights that are joined (query,
key and value; gate and up), scaled by the norm before them, and on a CPU laid out for oneDNN.
`Runner` uses it only after holding it against the model itself.

T tokens in all, R rows of length L, H query heads, G key-value heads of width E.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from modalign.hardware import reuse_freed_memory
from modalign.kernels import (
    SOFTMAX_BLOCK,
    FrozenLinear,
    HalfWeightLinear,
    attention_for_any_shape,
    has_half_weight_kernels,
)
from modalign.language.adapters import Adapters

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
MAX_WEIGHT_BYTES = 2**31  # There are up to three copies: forward, backward, and merged with the adapters.

# A layer's index, queries [T, H, E], keys and values [T, G, E] in; [T, H * E] out.
type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
type Product = Callable[[Tensor], Tensor]


class _AdaptedProduct(torch.autograd.Function):
    """frozen(x) + (x * kept) @ down.T @ up.T, with the adapters added in place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, frozen: FrozenLinear, down: Tensor | None, up: Tensor | None, kept: Tensor | None
    ) -> Tensor:
        ctx.frozen = frozen
        if down is None or up is None:
            return frozen(x)
        dropped = x if kept is None else x * kept
        low_rank = dropped @ down.T
        ctx.save_for_backward(dropped, low_rank, down, up, kept)
        return frozen(x).addmm_(low_rank, up.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, Tensor | None, Tensor | None, None]:
        gradient = upstream[0].contiguous()
        x_gradient = ctx.frozen.transposed(gradient)
        if not (saved := ctx.saved_tensors):
            return x_gradient, None, None, None, None
        dropped, low_rank, down, up, kept = saved
        low_rank_gradient = gradient @ up
        if kept is None:
            x_gradient.addmm_(low_rank_gradient, down)
        else:
            x_gradient.addcmul_(low_rank_gradient @ down, kept)
        return x_gradient, None, low_rank_gradient.T @ dropped, (low_rank.T @ gradient).T, None


def _adapted_product(
    frozen: FrozenLinear, down: Tensor | None, up: Tensor | None, dropout: float, x: Tensor
) -> Tensor:
    return _AdaptedProduct.apply(x, frozen, down, up, _dropout_mask(x, dropout) if dropout else None)


def _dropout_mask(x: Tensor, rate: float) -> Tensor:
    if not x.is_cpu:
        return torch.empty_like(x).bernoulli_(1 - rate)
    # Four draws from each random number, which is several times as fast as torch's dropout.
    draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = draws.view(torch.int16)[: x.numel()].view_as(x)
    return (draws >= int(rate * 2**16) - 2**15).to(x.dtype)


class Projections:
    """In each block, linear layers that read the same input, as one product with the weight of their norm."""

    def __init__(
        self, blocks: Sequence[Sequence[Any]], norms: Sequence[Any] | None, adapters: Adapters | None
    ) -> None:
        self.blocks = blocks
        self.adapters = adapters if adapters and adapters.covers(blocks[0][0]) else None
        weight = blocks[0][0].weight
        scales = [norm.weight for norm in norms] if norms else [weight.new_ones(1)] * len(blocks)
        self.input_scales, self.dtype = torch.stack(scales)[:, None], weight.dtype

    def for_training(self) -> list[Product]:
        """All blocks' adapters are prepared at once, since a GPU pays for each operation."""
        if self.adapters is None:
            return [partial(_adapted_product, frozen, None, None, 0.0) for frozen in self.frozen]
        (downs, ups), dropout = self.adapters.factors(self.blocks), self.adapters.dropout
        downs = downs * self.input_scales / (1 - dropout)
        parts = zip(self.frozen, downs.to(self.dtype).unbind(), ups.to(self.dtype).unbind(), strict=True)
        return [partial(_adapted_product, *block, dropout) for block in parts]

    @cached_property
    def frozen(self) -> list[FrozenLinear]:
        return [FrozenLinear(*each) for each in self._join(None)]

    def merged(self, half_weights: bool) -> Sequence[Product]:
        """The same maps for inference, with today's adapters added to a copy of the weights."""
        if half_weights:
            joined, threads = self._join(self.adapters), torch.get_num_threads()
            with ThreadPoolExecutor(threads) as pool:  # Packing one weight takes one core.
                return list(pool.map(lambda each: HalfWeightLinear(*each), joined, buffersize=threads))
        return [FrozenLinear(*each) for each in self._join(self.adapters)] if self.adapters else self.frozen

    @torch.no_grad()
    def _join(self, adapters: Adapters | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each block's weight and bias."""
        factors = adapters.factors(self.blocks) if adapters else None
        for index, layers in enumerate(self.blocks):
            weight = torch.cat([layer.weight for layer in layers])
            if factors:
                weight = weight.float().addmm_(factors[1][index], factors[0][index])
            biases = [layer.bias for layer in layers]
            bias = None if biases[0] is None else torch.cat(biases)
            yield weight.mul_(self.input_scales[index]).to(self.dtype), bias


class _RmsNorm(torch.autograd.Function):
    """RMSNorm with no weight. Autograd would keep and walk six float32 intermediates."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        normed, scale = _normalize(x, epsilon)
        ctx.save_for_backward(normed, scale.to(x.dtype))
        return normed

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        normed, scale = ctx.saved_tensors
        along = (upstream[0] * normed).sum(-1, keepdim=True)
        return upstream[0].addcmul(normed, along, value=-1 / normed.shape[-1]).mul_(scale), None


def _normalize(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon)
    return (wide * scale.rsqrt_()).to(x.dtype), scale


def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Queries [B, N, E] over keys and values [B, L, E], with a mask [B, N, L] that is added to the scores."""
    if queries.is_cpu:
        scores = torch.baddbmm(bias, queries, keys.mT, alpha=queries.shape[-1] ** -0.5)
        return torch.bmm(scores.softmax(-1), values)
    with attention_for_any_shape():
        queries, keys, values, bias = (each.unsqueeze(1) for each in (queries, keys, values, bias))
        return functional.scaled_dot_product_attention(queries, keys, values, bias).squeeze(1)


class Layer(NamedTuple):
    qkv: Product
    output: Product
    gate_up: Product
    down: Product


class Llama:
    """A view of a frozen transformers model and its adapters. It holds no state that needs saving."""

    def __init__(self, model: Any, adapters: Adapters | None, half_weights: bool) -> None:
        reuse_freed_memory()
        on_cpu_in_float32 = model.device.type == "cpu" and model.dtype == torch.float32
        self.half_weights = half_weights and on_cpu_in_float32 and has_half_weight_kernels()
        self.model, self.adapters, blocks = model, adapters, model.model.layers
        self.heads, self.groups = model.config.num_attention_heads, model.config.num_key_value_heads
        self.head_width = blocks[0].self_attn.head_dim

        def projections(part: str, names: Sequence[str], norm: str | None = None) -> Projections:
            layers = [[block.get_submodule(f"{part}.{name}_proj") for name in names] for block in blocks]
            return Projections(layers, [getattr(block, norm) for block in blocks] if norm else None, adapters)

        self.projections = (  # In the order of `Layer`.
            projections("self_attn", ["q", "k", "v"], "input_layernorm"),
            projections("self_attn", ["o"]),
            projections("mlp", ["gate", "up"], "post_attention_layernorm"),
            projections("mlp", ["down"]),
        )
        self.qk_scales = [
            torch.stack([part.q_norm.weight] * self.heads + [part.k_norm.weight] * self.groups)
            for part in (block.self_attn for block in blocks)
            if hasattr(part, "q_norm")
        ]
        self.head = Projections([[model.lm_head]], [model.model.norm], None)
        self._merged: tuple[Tensor, list[Layer]] | None = None

    @staticmethod
    def suits(model: Any, adapters: Adapters | None) -> bool:
        """Whether it is a frozen Llama on one device, with no adapters but ours, small enough to copy."""
        weights = [weight for name, weight in model.named_parameters() if not adapters or "lora_" not in name]
        return (
            model.config.model_type in MODEL_TYPES
            and model.config.hidden_act == "silu"
            and len({weight.device for weight in weights}) == 1
            and not any(weight.requires_grad for weight in weights)
            and sum(weight.nbytes for weight in weights) <= MAX_WEIGHT_BYTES
            and isinstance(model.lm_head, nn.Linear)
            and (adapters.are_plain() if adapters else not hasattr(model, "peft_config"))
        )

    def forward(
        self, x: Tensor, positions: Tensor, layers: Sequence[Layer], attend: Attend, wanted: Tensor
    ) -> Tensor:
        """Embeddings [T, D] in; out, the last hidden states of the `wanted` tokens, ready for `head`."""
        cos, sin = (part[0, :, None] for part in self.model.model.rotary_emb(x, positions[None]))
        half = self.head_width // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        for index, layer in enumerate(layers):
            qkv = layer.qkv(self._norm(x)).view(len(x), -1, self.head_width)
            qk, values = qkv.split_with_sizes([self.heads + self.groups, self.groups], 1)
            if self.qk_scales:
                qk = self._norm(qk) * self.qk_scales[index]
            qk = torch.addcmul(qk * cos, qk.roll(half, -1), sin)
            queries, keys = qk.split_with_sizes([self.heads, self.groups], 1)
            attended = attend(index, queries, keys, values)
            if index == len(layers) - 1:
                x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
            x = layer.output(attended).add_(x)
            gate, up = layer.gate_up(self._norm(x)).chunk(2, -1)
            x = layer.down(functional.silu(gate) * up).add_(x)
        return self._norm(x)

    def packed_logits(
        self, embeddings: Tensor, positions: Tensor, bias: Tensor, real: Tensor, wanted: Tensor
    ) -> Tensor:
        """Logits at the `wanted` tokens, for training. Only attention sees rows and their padding.

        `real` [T] places the tokens [T, D] in rows [R * L], and `bias` [R, L, L] is the attention mask.
        """
        rows, length, _ = bias.shape
        key_length = length + -length % SOFTMAX_BLOCK
        key_slots = real // length * key_length + real % length
        bias = functional.pad(bias, (0, key_length - length), value=torch.finfo(bias.dtype).min)
        bias = bias[:, None, None].expand(-1, self.groups, self.heads // self.groups, -1, -1)
        bias = bias.reshape(rows * self.groups, -1, key_length)

        def in_rows(tokens: Tensor, slots: Tensor, row_length: int) -> Tensor:
            padded = tokens.new_zeros(rows * row_length, *tokens.shape[1:]).index_copy_(0, slots, tokens)
            by_head = padded.view(rows, row_length, -1, self.head_width).transpose(1, 2)
            return by_head.reshape(rows * self.groups, -1, self.head_width)

        def attend(_layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = in_rows(keys, key_slots, key_length), in_rows(values, key_slots, key_length)
            attended = attention(in_rows(queries, real, length), keys, values, bias)
            by_token = attended.reshape(rows, self.heads, length, -1).transpose(1, 2)
            return by_token.reshape(rows * length, -1).index_select(0, real)

        layers = list(map(Layer, *(each.for_training() for each in self.projections), strict=True))
        (head,) = self.head.for_training()
        return head(self.forward(embeddings, positions, layers, attend, wanted))

    def merged_layers(self) -> list[Layer]:
        """The layers for inference. They are merged again only when the adapters have changed."""
        state = self.adapters.flat_weights() if self.adapters else torch.empty(0)
        if self._merged is None or not torch.equal(self._merged[0], state):
            kinds = [each.merged(self.half_weights) for each in self.projections]
            self._merged = state, list(map(Layer, *kinds, strict=True))
        return self._merged[1]

    @cached_property
    def merged_head(self) -> Product:
        return self.head.merged(self.half_weights)[0]

    def _norm(self, x: Tensor) -> Tensor:
        epsilon = self.model.config.rms_norm_eps
        if not x.is_cpu:  # Only a GPU has a fused kernel for it.
            return functional.rms_norm(x, x.shape[-1:], eps=epsilon)
        return _RmsNorm.apply(x, epsilon) if x.requires_grad else _normalize(x, epsilon)[0]
