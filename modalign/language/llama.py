"""The Llama family's forward pass, written out for speed on a CPU.

It computes what transformers and peft compute, from copies of the frozen weights that are joined (query,
key and value; gate and up), scaled by the norm before them, and laid out for oneDNN. `Runner` uses
it only after holding it against the model itself.

T tokens in all, R rows of length L, H query heads, G key-value heads of width E.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from modalign.hardware import reuse_freed_memory
from modalign.kernels import SOFTMAX_BLOCK, FrozenLinear
from modalign.language.adapters import Adapters

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
MAX_WEIGHT_BYTES = 2**31  # There are up to three copies: forward, backward, and merged with the adapters.

# A layer's index, queries [T, H, E], keys and values [T, G, E] in; [T, H * E] out.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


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


class Projection:
    """Linear layers that read the same input, as one product that includes the weight of their norm."""

    def __init__(self, layers: Sequence[Any], norm: Any, adapters: Adapters | None) -> None:
        self.layers = layers
        self.adapters = adapters if adapters and adapters.covers(layers[0]) else None
        self.input_scale = 1.0 if norm is None else norm.weight
        self.dtype = layers[0].weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if self.adapters is None:
            return _AdaptedProduct.apply(x, self.frozen, None, None, None)
        down, up = self.adapters.factors(self.layers)
        down = down * self.input_scale
        kept = None
        if dropout := self.adapters.dropout:
            # Four draws from each random number, which is several times as fast as torch's dropout.
            draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
            draws = draws.view(torch.int16)[: x.numel()].view_as(x)
            kept = (draws >= int(dropout * 2**16) - 2**15).to(x.dtype)
            down = down / (1 - dropout)
        return _AdaptedProduct.apply(x, self.frozen, down.to(x.dtype), up.to(x.dtype), kept)

    @cached_property
    def frozen(self) -> FrozenLinear:
        return self._join(merge=False)

    def merged(self) -> FrozenLinear:
        """The same map for inference, with today's adapters added to a copy of the weights."""
        return self.frozen if self.adapters is None else self._join(merge=True)

    @torch.no_grad()
    def _join(self, merge: bool) -> FrozenLinear:
        weight = torch.cat([layer.weight for layer in self.layers])
        if merge and self.adapters:
            down, up = self.adapters.factors(self.layers)
            weight = weight.float().addmm_(up, down)
        biases = [layer.bias for layer in self.layers]
        bias = None if biases[0] is None else torch.cat(biases)
        return FrozenLinear(weight.mul_(self.input_scale).to(self.dtype), bias)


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


class Layer(NamedTuple):
    qkv: Any
    output: Any
    gate_up: Any
    down: Any


class Llama:
    """A view of a frozen transformers model and its adapters. It holds no state that needs saving."""

    def __init__(self, model: Any, adapters: Adapters | None) -> None:
        reuse_freed_memory()
        self.model, self.adapters = model, adapters
        self.heads, self.groups = model.config.num_attention_heads, model.config.num_key_value_heads
        self.head_width = model.model.layers[0].self_attn.head_dim
        self.layers, self.qk_scales = [], []
        for block in model.model.layers:
            attention, mlp = block.self_attn, block.mlp
            qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
            self.layers.append(
                Layer(
                    Projection(qkv, block.input_layernorm, adapters),
                    Projection([attention.o_proj], None, adapters),
                    Projection([mlp.gate_proj, mlp.up_proj], block.post_attention_layernorm, adapters),
                    Projection([mlp.down_proj], None, adapters),
                )
            )
            if hasattr(attention, "q_norm"):
                scales = [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.groups
                self.qk_scales.append(torch.stack(scales))
        self.head = Projection([model.lm_head], model.model.norm, None)
        self._merged: tuple[Tensor, list[Layer]] | None = None

    @staticmethod
    def suits(model: Any, adapters: Adapters | None) -> bool:
        """Whether this is a frozen Llama on the CPU, with no adapters but ours, and small enough to copy."""
        weights = [weight for name, weight in model.named_parameters() if not adapters or "lora_" not in name]
        return (
            model.config.model_type in MODEL_TYPES
            and model.config.hidden_act == "silu"
            and all(weight.is_cpu and not weight.requires_grad for weight in weights)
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
            scores = torch.baddbmm(bias, in_rows(queries, real, length), keys.mT, alpha=self.head_width**-0.5)
            attended = torch.bmm(scores.softmax(-1), values).view(rows, self.heads, length, -1)
            return attended.transpose(1, 2).reshape(rows * length, -1).index_select(0, real)

        return self.head(self.forward(embeddings, positions, self.layers, attend, wanted))

    def merged_layers(self) -> list[Layer]:
        """The layers for inference. They are merged again only when the adapters have changed."""
        state = self.adapters.flat_weights() if self.adapters else torch.empty(0)
        if self._merged is None or not torch.equal(self._merged[0], state):
            self._merged = state, [Layer(*(part.merged() for part in layer)) for layer in self.layers]
        return self._merged[1]

    def _norm(self, x: Tensor) -> Tensor:
        epsilon = self.model.config.rms_norm_eps
        return _RmsNorm.apply(x, epsilon) if x.requires_grad else _normalize(x, epsilon)[0]


class LlamaDecoder:
    """A `generation.Decoder` whose key-value cache is allocated once."""

    def __init__(self, llama: Llama, rows: int, capacity: int) -> None:
        self.llama, self.layers = llama, llama.merged_layers()
        # In float32, because for so few queries bfloat16 products are the slower ones.
        self.cache = torch.empty(len(self.layers), 2, rows, llama.groups, capacity, llama.head_width)
        self.filled = 0

    def step(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, last: int, nodes: Tensor | None = None
    ) -> Tensor:
        llama, (rows, new, width) = self.llama, embeddings.shape
        self.filled += new
        bias = torch.where(visible, 0.0, -torch.inf).repeat(1, llama.heads // llama.groups, 1)
        bias = bias.repeat_interleave(llama.groups, 0)
        cached = self.cache[..., : self.filled, :].flatten(2, 3)
        cached_keys, cached_values = cached[:, 0].mT.unbind(), cached[:, 1].unbind()
        free = self.cache[..., self.filled - new : self.filled, :].transpose(3, 4)
        free_keys, free_values = free[:, 0].unbind(), free[:, 1].unbind()
        shape = (rows, new, -1, llama.head_width)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            free_keys[layer].copy_(keys.view(shape))
            free_values[layer].copy_(values.view(shape))
            queries = queries.view(shape).transpose(1, 2).float().reshape(len(bias), -1, llama.head_width)
            scores = torch.baddbmm(bias, queries, cached_keys[layer], alpha=llama.head_width**-0.5)
            attended = torch.bmm(scores.softmax(-1), cached_values[layer]).to(keys.dtype)
            return attended.view(rows, llama.heads, new, -1).transpose(1, 2).reshape(rows * new, -1)

        def attend_from_nodes(layer: int, *parts: Tensor) -> Tensor:
            return attend(layer, *(part.index_select(0, node_of) for part in parts)).index_select(0, first)

        first = node_of = torch.arange(rows * new)
        if nodes is not None:
            _, first, node_of = map(
                torch.from_numpy, np.unique(nodes.flatten(), return_index=True, return_inverse=True)
            )
        hidden = llama.forward(
            embeddings.reshape(-1, width)[first],
            positions.flatten()[first],
            self.layers,
            attend if nodes is None else attend_from_nodes,
            node_of.view(rows, new)[:, -last:].flatten(),
        )
        return llama.head.frozen(hidden).view(rows, last, -1)

    def keep(self, rows: list[int]) -> None:
        filled = self.cache[..., : self.filled, :]
        moved = [place for place, row in enumerate(rows) if place != row]
        filled[:, :, moved] = filled[:, :, [rows[place] for place in moved]]
        self.cache = self.cache[:, :, : len(rows)]
