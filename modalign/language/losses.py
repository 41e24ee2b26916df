"""The caption loss: the plain reference, and a fast equal for each kind of model.

Each takes a transformers model and the prefix [B, N, D], and returns each item's summed loss [B].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modalign.language.cross_entropy import cross_entropy
from modalign.language.packing import Row
from modalign.language.symbols import Example, embed, pad

IGNORED = -100


def plain_loss(model: Any, prefix: Tensor, examples: Sequence[Example]) -> Tensor:
    """One row a caption, padded on the right, where even a model that ignores masks cannot see it."""
    items, captions = _flatten(examples)
    prompts = [examples[item].prompt for item in items]
    if model.config.is_encoder_decoder:
        rows, labels = prompts, captions
        decoder = {"decoder_input_ids": _decoder_inputs(model, captions)}
    else:
        pairs = list(zip(prompts, captions, strict=True))
        rows = [prompt + caption[:-1] for prompt, caption in pairs]
        labels = [[IGNORED] * (len(prompt) - 1) + caption for prompt, caption in pairs]
        decoder = {}
    embeddings, mask = embed(model, rows, prefix)
    logits = model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False, **decoder).logits
    targets = pad(labels, prefix.device, fill=IGNORED)
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    owners = torch.tensor(items, device=prefix.device)
    return losses.new_zeros(len(examples)).index_add(0, owners, losses.view_as(targets).sum(1))


def packed_loss(model: Any, prefix: Tensor, rows: Sequence[Row]) -> Tensor:
    """For a decoder-only model that obeys a mask [R, 1, L, L] and position ids."""
    embeddings, _ = embed(model, [row.symbols for row in rows], prefix)
    length = embeddings.shape[1]
    hidden = torch.from_numpy(~np.stack([row.visibility(length) for row in rows])).to(prefix.device)
    bias = embeddings.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(embeddings.dtype).min)
    return _loss_at_targets(
        model,
        [
            (index * length + slot, word, item)
            for index, row in enumerate(rows)
            for slot, word, item in row.targets
        ],
        len(prefix),
        inputs_embeds=embeddings,
        attention_mask=bias[:, None],
        position_ids=pad([row.positions for row in rows], prefix.device),
    )


def shared_encoder_loss(model: Any, prefix: Tensor, examples: Sequence[Example]) -> Tensor:
    """For an encoder-decoder: encode each item once, whatever its number of captions."""
    items, captions = _flatten(examples)
    embeddings, mask = embed(model, [example.prompt for example in examples], prefix)
    encoded = model.get_encoder()(inputs_embeds=embeddings, attention_mask=mask).last_hidden_state
    length = max(map(len, captions))
    return _loss_at_targets(
        model,
        [
            (index * length + slot, word, items[index])
            for index, caption in enumerate(captions)
            for slot, word in enumerate(caption)
        ],
        len(prefix),
        encoder_outputs=(encoded[items],),
        attention_mask=mask[items],
        decoder_input_ids=_decoder_inputs(model, captions),
    )


def _loss_at_targets(
    model: Any, targets: list[tuple[int, int, int]], item_count: int, **inputs: Any
) -> Tensor:
    """Sum by item the loss of each (slot, word, item), computing logits for those slots only."""
    slots, words, items = torch.tensor(targets, device=model.device).T
    kept, logit_rows = slots.unique(return_inverse=True)
    pairs, pair_of_target = torch.stack([logit_rows, words]).unique(dim=1, return_inverse=True)

    def keep_targets(_head: torch.nn.Module, arguments: tuple[Tensor]) -> Tensor:
        return arguments[0].flatten(0, 1).index_select(0, kept)[None]

    # A hook rather than a call of the head, so that the model still scales or caps its own logits.
    with model.get_output_embeddings().register_forward_pre_hook(keep_targets):
        logits = model(**inputs, use_cache=False).logits.squeeze(0)
    losses = cross_entropy(logits, *pairs)[pair_of_target]
    return losses.new_zeros(item_count).index_add(0, items, losses)


def _flatten(examples: Sequence[Example]) -> tuple[list[int], list[list[int]]]:
    items = [item for item, example in enumerate(examples) for _ in example.captions]
    return items, [caption for example in examples for caption in example.captions]


def _decoder_inputs(model: Any, captions: Sequence[list[int]]) -> Tensor:
    start = model.generation_config.decoder_start_token_id
    return pad([[start, *caption[:-1]] for caption in captions], model.device)
