"""Decoders over our Llama forward pass, with a key-value cache that is allocated once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from modalign.hardware import upload
from modalign.kernels import SOFTMAX_BLOCK
from modalign.language.cuda_graphs import recorder
from modalign.language.generation import Decoder
from modalign.language.llama import Llama, attention
from modalign.language.loss import attention_bias

# These choose their frequencies on the host, from the positions.
VARYING_ROPE_TYPES = ("dynamic", "longrope")


def llama_decoder(llama: Llama, rows: int, capacity: int) -> Decoder:
    replays = (
        llama.model.device.type == "cuda" and llama.model.model.rotary_emb.rope_type not in VARYING_ROPE_TYPES
    )
    return (ReplayingDecoder if replays else LlamaDecoder)(llama, rows, capacity)


class LlamaDecoder:
    def __init__(self, llama: Llama, rows: int, capacity: int) -> None:
        self.llama, self.layers, self.device = llama, llama.merged_layers(), llama.model.device
        # On a CPU, bfloat16 products are the slower ones for so few queries.
        dtype = torch.float32 if self.device.type == "cpu" else llama.model.dtype
        shape = (len(self.layers), 2, rows, llama.groups, capacity, llama.head_width)
        self.cache = torch.empty(shape, dtype=dtype, device=self.device)
        self.filled = 0

    def step(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, last: int, nodes: Tensor | None = None
    ) -> Tensor:
        self.filled += embeddings.shape[1]
        return self._read(embeddings, positions, visible, last, nodes)

    def _read(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, last: int, nodes: Tensor | None = None
    ) -> Tensor:
        """The new tokens take the last of the slots that `visible` covers."""
        llama, (rows, new, width), end = self.llama, embeddings.shape, visible.shape[-1]
        bias = attention_bias(visible, self.cache.dtype).repeat(1, llama.heads // llama.groups, 1)
        bias = bias.repeat_interleave(llama.groups, 0)
        cached = self.cache[..., :end, :].flatten(2, 3)
        cached_keys, cached_values = cached[:, 0].unbind(), cached[:, 1].unbind()
        free = self.cache[..., end - new : end, :].transpose(3, 4)
        free_keys, free_values = free[:, 0].unbind(), free[:, 1].unbind()
        shape = (rows, new, -1, llama.head_width)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            free_keys[layer].copy_(keys.view(shape))
            free_values[layer].copy_(values.view(shape))
            queries = queries.view(shape).transpose(1, 2).to(bias.dtype).reshape(len(bias), -1, shape[-1])
            attended = attention(queries, cached_keys[layer], cached_values[layer], bias).to(keys.dtype)
            return attended.reshape(rows, llama.heads, new, -1).transpose(1, 2).reshape(rows * new, -1)

        def attend_from_nodes(layer: int, *parts: Tensor) -> Tensor:
            return attend(layer, *(part.index_select(0, node_of) for part in parts)).index_select(0, first)

        first = node_of = torch.arange(rows * new, device=self.device)
        if nodes is not None:
            _, *places = np.unique(nodes.flatten(), return_index=True, return_inverse=True)
            first, node_of = (upload(each, self.device) for each in places)
        hidden = llama.forward(
            embeddings.reshape(-1, width)[first],
            positions.flatten()[first],
            self.layers,
            attend if nodes is None else attend_from_nodes,
            node_of.view(rows, new)[:, -last:].flatten(),
        )
        return llama.merged_head(hidden).view(rows, last, -1)

    def keep(self, rows: list[int]) -> None:
        filled = self.cache[..., : self.filled, :]
        moved = [place for place, row in enumerate(rows) if place != row]
        filled[:, :, moved] = filled[:, :, [rows[place] for place in moved]]
        self.cache = self.cache[:, :, : len(rows)]


class ReplayingDecoder(LlamaDecoder):
    """Replays each step after the prompt as a CUDA graph, whose shapes and addresses are fixed.

    So finished rows stay, and a step sees the whole cache. It writes to spare slots at the cache's end,
    from where its keys and values are then moved.
    """

    def __init__(self, llama: Llama, rows: int, capacity: int) -> None:
        super().__init__(llama, rows, capacity + -capacity % SOFTMAX_BLOCK)
        self.cache.zero_()  # A mask does not hide NaN.
        self.rows = torch.arange(rows, device=self.device)
        self.replay: Callable[[], object] | None = None

    def step(
        self, embeddings: Tensor, positions: Tensor, visible: Tensor, last: int, nodes: Tensor | None = None
    ) -> Tensor:
        if not self.filled:
            return super().step(embeddings, positions, visible, last, nodes)
        (_, _, rows, _, capacity, _), (_, new, width) = self.cache.shape, embeddings.shape
        if self.replay is None:
            inputs = self.inputs = (
                embeddings.new_zeros(rows, new, width),
                positions.new_zeros(rows, new),
                visible.new_ones(rows, new, capacity),
            )
            self.logits = embeddings.new_empty(rows, last, self.llama.model.lm_head.out_features)
            self.replay = recorder(self.device).record(lambda: self.logits.copy_(self._read(*inputs, last)))
        unused = visible.new_zeros(len(visible), new, capacity - visible.shape[-1])
        visible = torch.cat([visible[..., :-new], unused, visible[..., -new:]], -1)
        for fixed, given in zip(self.inputs, (embeddings, positions, visible), strict=True):
            fixed.index_copy_(0, self.rows, given)
        self.replay()
        self.cache[..., self.filled : self.filled + new, :] = self.cache[..., -new:, :]
        self.filled += new
        return self.logits.index_select(0, self.rows)

    def keep(self, rows: list[int]) -> None:
        self.rows = self.rows[upload(rows, self.device)]
