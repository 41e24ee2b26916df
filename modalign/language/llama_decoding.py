"""A `generation.Decoder` over our Llama forward pass, with a key-value cache that is allocated once."""

import numpy as np
import torch
from torch import Tensor

from modalign.hardware import upload
from modalign.language.llama import Llama, attention
from modalign.language.loss import attention_bias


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
        llama, (rows, new, width) = self.llama, embeddings.shape
        self.filled += new
        bias = attention_bias(visible, self.cache.dtype).repeat(1, llama.heads // llama.groups, 1)
        bias = bias.repeat_interleave(llama.groups, 0)
        cached = self.cache[..., : self.filled, :].flatten(2, 3)
        cached_keys, cached_values = cached[:, 0].unbind(), cached[:, 1].unbind()
        free = self.cache[..., self.filled - new : self.filled, :].transpose(3, 4)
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
