"""The token loss: the plain reference, and the fast ways that must equal it.

Each way takes examples in groups that share a beginning, such as one picture's captions, and a function
that embeds ids. It returns each example's summed cross-entropy, group after group.

For a decoder, the fast way packs examples into rows that are tries: they branch off after the tokens
that they have in common. A token attends to its ancestors only and takes its depth as its position, so
it sees just what it would in a row of its own, and each shared token is computed once.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modalign.hardware import upload
from modalign.language.llama import Llama
from modalign.language.prompts import Example, pad, padding_mask, trie_slots

type Groups = Sequence[Sequence[Example]]
type Embed = Callable[[Tensor], Tensor]
type Target = tuple[int, int, int]  # A slot, the id that it predicts, and the example's index.

IGNORED = -100
MAX_GROUPS_PER_ROW = 8
LONG_ROW = 1_024  # Beyond this, attention within a group costs more than sharing its beginning saves.
# A CPU wants each piece of the logits to stay in its cache; an accelerator wants few launches.
CPU_CHUNK_ENTRIES = 2**17
ACCELERATOR_CHUNK_ENTRIES = 2**26


def plain_loss(model: Any, embed: Embed, groups: Groups) -> Tensor:
    """One row an example, padded on the right, where even a model that ignores masks cannot see it."""
    examples = list(chain.from_iterable(groups))
    if model.config.is_encoder_decoder:
        rows, labels = [example.prompt for example in examples], [example.targets for example in examples]
        decoder = {"decoder_input_ids": _decoder_inputs(model, labels)}
    else:
        rows = [example.ids[:-1] for example in examples]
        labels = [
            [id_ if is_target else IGNORED for id_, is_target in zip(*example, strict=True)][1:]
            for example in examples
        ]
        decoder = {}
    embeddings, mask = embed(pad(rows, model.device)), padding_mask(rows, model.device)
    logits = model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False, **decoder).logits
    targets = pad(labels, model.device, fill=IGNORED)
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets).sum(1)


def packed_loss(model: Any, embed: Embed, rows: Sequence[Row]) -> Tensor:
    """For a decoder-only model that obeys a mask [R, 1, L, L] and position ids."""
    embeddings = embed(pad([row.ids for row in rows], model.device))
    length = embeddings.shape[1]
    inputs = {
        "inputs_embeds": embeddings,
        "attention_mask": _packed_bias(rows, embeddings)[:, None],
        "position_ids": pad([row.positions for row in rows], model.device),
    }
    targets = _targets(rows, range(0, len(rows) * length, length))
    return _loss_at(targets, lambda slots: _logits_at(model, slots, inputs), model.device)


def llama_loss(llama: Llama, embed: Embed, rows: Sequence[Row]) -> Tensor:
    """The same through our own forward pass, which computes no padding outside attention."""
    length = max(len(row.ids) for row in rows)
    ids = [id_ for row in rows for id_ in row.ids]
    depths = [position for row in rows for position in row.positions]
    slots = [index * length + slot for index, row in enumerate(rows) for slot in range(len(row.ids))]
    on_device, positions, real = upload([ids, depths, slots], llama.model.device)
    embeddings = embed(on_device)
    bias = _packed_bias(rows, embeddings)
    targets = _targets(rows, [0, *accumulate(len(row.ids) for row in rows[:-1])])
    return _loss_at(targets, partial(llama.packed_logits, embeddings, positions, bias, real), real.device)


def shared_encoder_loss(model: Any, embed: Embed, groups: Groups) -> Tensor:
    """For an encoder-decoder: encode each prompt once, whatever its number of replies."""
    examples = list(chain.from_iterable(groups))
    places: dict[tuple[int, ...], int] = {}
    owners = upload([places.setdefault(tuple(each.prompt), len(places)) for each in examples], model.device)
    prompts, replies = list(map(list, places)), [example.targets for example in examples]
    embeddings, mask = embed(pad(prompts, model.device)), padding_mask(prompts, model.device)
    encoded = model.get_encoder()(inputs_embeds=embeddings, attention_mask=mask)
    inputs = {
        "encoder_outputs": type(encoded)(last_hidden_state=encoded.last_hidden_state[owners]),
        "attention_mask": mask[owners],
        "decoder_input_ids": _decoder_inputs(model, replies),
    }
    length = max(map(len, replies))
    targets = [
        (index * length + slot, id_, index)
        for index, reply in enumerate(replies)
        for slot, id_ in enumerate(reply)
    ]
    return _loss_at(targets, lambda slots: _logits_at(model, slots, inputs), model.device)


def _decoder_inputs(model: Any, replies: Sequence[list[int]]) -> Tensor:
    start = model.generation_config.decoder_start_token_id
    return pad([[start, *reply[:-1]] for reply in replies], model.device)


# Packing


class Row:
    """A trie of examples, given by their index in the batch. Parents are stored before their children."""

    def __init__(self, examples: dict[int, Example]) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.targets: list[Target] = []
        self._parents: list[int] = []
        paths = trie_slots(example.ids[:-1] for example in examples.values())
        for (index, (ids, loss_mask)), path in zip(examples.items(), paths, strict=True):
            for position, (parent, slot) in enumerate(pairwise([-1, *path])):
                if slot == len(self.ids):
                    self.ids.append(ids[position])
                    self.positions.append(position)
                    self._parents.append(parent)
                if loss_mask[position + 1]:
                    self.targets.append((slot, ids[position + 1], index))

    def visibility(self, length: int) -> np.ndarray:
        """[L, L], True where a slot may attend to another. Padding sees itself, to stay finite."""
        visible = np.eye(length, dtype=bool)
        for slot, parent in enumerate(self._parents):
            if parent >= 0:
                visible[slot] |= visible[parent]
        return visible


def pack(groups: Groups, width: int, max_length: float, free_padding: bool = False) -> list[Row] | None:
    """Deal the groups into the cheapest set of rows, or return None if none is short enough."""
    spans = pairwise([0, *accumulate(map(len, groups))])
    parts = [
        part
        for span, group in zip(spans, groups, strict=True)
        for part in _split(dict(zip(range(*span), group, strict=True)), min(LONG_ROW, max_length))
    ]
    columns = zip(*(example.ids[:-1] for group in groups for example in group), strict=False)
    shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))  # Such as a system prompt.
    sizes = [size - shared for _, size in parts]

    def cost(deal: tuple[int, list[list[int]]]) -> int:
        # Longer rows even out better, but attention is quadratic: measured on a CPU, it costs as much
        # as the rest of a layer when a row is about twice as long as the model is wide.
        length, count = shared + deal[0], len(deal[1])
        tokens = count * shared + sum(sizes) if free_padding else count * length
        return 2 * width * tokens + count * length**2

    row_counts = sorted({math.ceil(len(sizes) / share) for share in range(1, MAX_GROUPS_PER_ROW + 1)})
    deals = [deal for count in row_counts if shared + (deal := _deal(sizes, count))[0] <= max_length]
    if not deals:
        return None
    return [
        Row({index: example for member in members for index, example in parts[member][0].items()})
        for members in min(deals, key=cost)[1]
    ]


def _split(group: dict[int, Example], limit: float) -> list[tuple[dict[int, Example], int]]:
    """A group and its row's size, or its parts if it is over the limit and far longer than an example."""
    size = len(Row(group).ids)
    if size <= max(limit, 1.5 * max(len(example.ids) for example in group.values())):
        return [(group, size)]
    members, half = list(group.items()), len(group) // 2
    return _split(dict(members[:half]), limit) + _split(dict(members[half:]), limit)


def _deal(sizes: Sequence[int], row_count: int) -> tuple[int, list[list[int]]]:
    """Give each group, largest first, to the emptiest row. Return the longest row's size, and the rows."""
    rows: list[list[int]] = [[] for _ in range(row_count)]
    loads = [(0, row) for row in range(row_count)]
    for group in sorted(range(len(sizes)), key=lambda group: -sizes[group]):
        load, row = loads[0]
        rows[row].append(group)
        heapq.heapreplace(loads, (load + sizes[group], row))
    return max(loads)[0], [row for row in rows if row]


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as what is added to attention scores."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _packed_bias(rows: Sequence[Row], like: Tensor) -> Tensor:
    length = max(len(row.ids) for row in rows)
    visible = np.stack([row.visibility(length) for row in rows])
    return attention_bias(upload(visible, like.device), like.dtype)


def _targets(rows: Sequence[Row], starts: Sequence[int]) -> list[Target]:
    return [
        (start + slot, id_, index)
        for start, row in zip(starts, rows, strict=True)
        for slot, id_, index in row.targets
    ]


# The output layer


def _loss_at(targets: list[Target], logits_at: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """Sum the targets' losses by example. Logits are computed once for each slot that has a target."""
    slots, ids, examples = np.array(targets).T
    wanted, logit_rows = np.unique(slots, return_inverse=True)
    pairs, pair_of_target = np.unique(np.stack([logit_rows, ids]), axis=1, return_inverse=True)
    on_device = partial(upload, device=device)
    losses = cross_entropy(logits_at(on_device(wanted)), *on_device(pairs))[on_device(pair_of_target.ravel())]
    return losses.new_zeros(examples.max() + 1).index_add(0, on_device(examples), losses)


def _logits_at(model: Any, slots: Tensor, inputs: dict[str, Any]) -> Tensor:
    def keep_slots(_head: torch.nn.Module, arguments: tuple[Tensor]) -> Tensor:
        return arguments[0].flatten(0, 1).index_select(0, slots)[None]

    # A hook rather than a call of the head, so that the model still scales or caps its own logits.
    with model.get_output_embeddings().register_forward_pre_hook(keep_slots):
        return model(**inputs, use_cache=False).logits.squeeze(0)


def cross_entropy(logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """Logits [R, V] and K distinct (row, id) pairs in, float32 losses [K] out.

    A row may have several ids: captions that start alike part ways there.
    """
    return _CrossEntropy.apply(logits, rows, ids)


def log_normalizers(logits: Tensor) -> Tensor:
    """The float32 logsumexp of each row of [R, V], with no float32 copy of all the logits."""
    return torch.cat([_logsumexp(logits[chunk].float()) for chunk in _chunks(logits)])


def _logsumexp(logits: Tensor) -> Tensor:
    # Twice as fast as torch's logsumexp on a CPU, since softmax is one fused kernel.
    return logits.amax(-1) - logits.softmax(-1).amax(-1).log()


def _chunks(logits: Tensor) -> list[slice]:
    entries = CPU_CHUNK_ENTRIES if logits.is_cpu else ACCELERATOR_CHUNK_ENTRIES
    step = max(1, entries // logits.shape[1])
    return [slice(start, start + step) for start in range(0, len(logits), step)]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        losses = log_normalizers(logits)[rows] - logits[rows, ids].float()
        ctx.save_for_backward(logits, rows, ids, losses)
        return losses

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, rows, ids, losses = ctx.saved_tensors
        (weights,) = upstream
        row_weights = weights.new_zeros(len(logits)).index_add_(0, rows, weights)
        gradient = torch.empty_like(logits)
        for chunk in _chunks(logits):
            gradient[chunk] = logits[chunk].float().softmax(-1).mul_(row_weights[chunk, None])
        # At a target the probability nearly cancels against one, so subtract before rounding.
        gradient[rows, ids] = ((-losses).exp() * row_weights[rows] - weights).to(logits.dtype)
        return gradient, None, None
