"""Find out what a model can do, by trying it on a tiny batch.

Recurrent layers ignore a mask, ALiBi ignores position ids, and some models read more from token ids than
their embeddings. Often there is no error, and no configuration flag names them all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modalign.encoders.hub import first_line
from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError, is_out_of_memory
from modalign.language.generation import Decoder, beam_search
from modalign.language.loss import Embed, Groups, Row, plain_loss
from modalign.language.prompts import Example, PromptTokenizer, prefix_ids
from modalign.registry import parameters_of

CAPTIONS = (["A dog runs", "A cat"], ["Two men", "Two girls sit", "A boy"])
PREFIX_TEXT = "red ball on wet grass by a lake"
PREFIX_TOKENS = 2
# Relative errors allowed in a value and in its gradient.
FLOAT32_TOLERANCES = (1e-4, 1e-2)
HALF_TOLERANCES = (2e-2, 0.3)
HALF_WEIGHT_TOLERANCE = 5e-3
HALF_SEARCH_TOLERANCE = 6e-2  # Likely tokens have small losses, of which rounding is a larger part.
# Each architecture rejects inputs that it cannot take in its own way.
REJECTIONS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)

type EmbedWith = Callable[[Tokens | None, Tensor], Tensor]


@torch.no_grad()
def input_scale(model: Any, tokenizer: Any, name: str) -> float | None:
    """The factor by which a model scales the embeddings that it looks up, but not those that it is given.

    Refuse a model that embeddings alone cannot drive, or that is not causal.
    """
    encoder_decoder = model.config.is_encoder_decoder
    with _refusing(model, name):
        ids = torch.tensor([tokenizer(PREFIX_TEXT, add_special_tokens=False)["input_ids"][:4]])
        inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False}
        inputs |= {"decoder_input_ids": ids} if encoder_decoder else {}
        expected = model(input_ids=ids, **inputs).logits
        embeddings = model.get_input_embeddings()(ids)
        reader = model.get_encoder() if encoder_decoder else model
        factors = [getattr(part, "embed_scale", None) for part in reader.modules()]
        errors = {
            scale: _error(model(inputs_embeds=embeddings * scale, **inputs).logits, expected)
            for scale in dict.fromkeys([1.0, *(factor for factor in factors if isinstance(factor, float))])
        }
        scale = min(errors, key=errors.__getitem__)
        if not errors[scale] <= _tolerances(model)[0]:
            raise ValueError("It reads token ids as well as their embeddings, and a prefix has no ids.")
        inputs["decoder_input_ids" if encoder_decoder else "input_ids"] = ids[:, [0, 1, 0, 0]]
        with_other_ending = model(**{"input_ids": ids, **inputs}).logits
        if not _error(with_other_ending[:, :2], expected[:, :2]) <= _tolerances(model)[0]:
            raise ValueError("Its tokens see those after them, so it cannot write.")
    return None if scale == 1 else scale


@torch.no_grad()
def check_generation(model: Any, name: str) -> None:
    """Refuse a model whose `generate` cannot begin with embeddings that, like a prefix, are no word's."""
    with _refusing(model, name):
        blend = model.get_input_embeddings()(torch.arange(6).view(1, 3, 2)).mean(2)
        model.generate(inputs_embeds=blend, attention_mask=torch.ones(1, 3).long(), max_new_tokens=2)


@contextmanager
def _refusing(model: Any, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each architecture fails in its own way.
        if is_out_of_memory(error):
            raise
        raise ModalignError(
            f"{name} ({model.config.model_type}) cannot write behind a prefix of embeddings. "
            f"{first_line(error)}"
        ) from error


def loss_is_exact(
    fast_loss: Callable[[Embed, Groups], Tensor],
    model: Any,
    tokenizer: PromptTokenizer,
    embed_with: EmbedWith,
) -> bool:
    """Compare loss and gradient with the plain ones. Draws no random numbers and leaves no gradients."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(model.device.type, enabled=False):
        prefix, prompts = _tiny_batch(model, tokenizer, embed_with)
        embed, values = partial(embed_with, prefix), prefix.values.requires_grad_()
        groups = [
            [Example.of(prompt, [*ids, tokenizer.end]) for ids in tokenizer.encode(captions)]
            for prompt, captions in zip(prompts, CAPTIONS, strict=True)
        ]
        plain = plain_loss(model, embed, groups)
        try:
            fast = fast_loss(embed, groups)
            fast_gradient = torch.autograd.grad(fast[len(groups[0]) :].sum(), values)[0]
        except REJECTIONS:
            return False
        plain_gradient = torch.autograd.grad(plain[len(groups[0]) :].sum(), values)[0]

    # Rounding could hide a small leak from the first item into the second, but not from this test.
    if fast_gradient[0].any():
        return False
    tolerance, gradient_tolerance = _tolerances(model)
    return _error(fast, plain) <= tolerance and _error(fast_gradient, plain_gradient) <= gradient_tolerance


def packing_is_exact(
    packed_loss: Callable[[Embed, list[Row]], Tensor],
    model: Any,
    tokenizer: PromptTokenizer,
    embed_with: EmbedWith,
) -> bool:
    """The same for a loss on packed rows, with both items in one row."""

    def in_one_row(embed: Embed, groups: Groups) -> Tensor:
        return packed_loss(embed, [Row(dict(enumerate(example for group in groups for example in group)))])

    return _takes_positions(model) and loss_is_exact(in_one_row, model, tokenizer, embed_with)


@torch.no_grad()
def decoder_is_exact(
    new_decoder: Callable[[int, int], Decoder],
    model: Any,
    tokenizer: PromptTokenizer,
    embed_with: EmbedWith,
    half_weights: bool = False,
) -> bool:
    """Compare the log-probabilities of a short beam search, on padded prompts, with the plain loss."""
    if not _takes_positions(model):
        return False
    beams, steps = 2, 3
    prefix, (long, short) = _tiny_batch(model, tokenizer, embed_with)
    prompts = [long + tokenizer.encode(CAPTIONS[0])[0], short]

    def search(embed: Embed) -> list[list[Any]]:
        decoder = new_decoder(len(prompts), len(prompts[0]) + beams * steps)
        return beam_search(decoder, embed, prompts, [], beams, steps, 1.0, model.device)

    def other_padding(ids: Tensor) -> Tensor:
        embeddings = embed(ids)
        if ids.shape[1] > beams:
            embeddings[1, : -len(short)] = embeddings[0, -1]
        return embeddings

    embed = partial(embed_with, prefix)
    with torch.autocast(model.device.type, enabled=False):
        try:
            found, found_again = search(embed), search(other_padding)
        except REJECTIONS:
            return False
        groups = [
            [Example.of(ids, beam.ids) for beam in row] for ids, row in zip(prompts, found, strict=True)
        ]
        plain = plain_loss(model, embed, groups)
    fast = -plain.new_tensor([beam.log_probability for row in found for beam in row])
    if model.dtype == torch.float32:
        return _error(fast, plain) <= (HALF_WEIGHT_TOLERANCE if half_weights else FLOAT32_TOLERANCES[0])
    # Rounding could hide a small leak from the padding, but not from a search with other padding.
    return found == found_again and _error(fast, plain) <= HALF_SEARCH_TOLERANCE


def _tiny_batch(
    model: Any, tokenizer: PromptTokenizer, embed_with: EmbedWith
) -> tuple[Tokens, list[list[int]]]:
    # Real words as the prefix keep the model in its usual range, where rounding errors are small.
    ids = torch.tensor(
        tokenizer.encode([PREFIX_TEXT])[0][: len(CAPTIONS) * PREFIX_TOKENS], device=model.device
    )
    prefix = Tokens.unmasked(embed_with(None, ids.view(len(CAPTIONS), -1)).detach().float())
    return prefix, [tokenizer.opening + row + tokenizer.closing for row in prefix_ids(prefix.mask)]


def _takes_positions(model: Any) -> bool:
    return "position_ids" in parameters_of(model.forward)


def _tolerances(model: Any) -> tuple[float, float]:
    return FLOAT32_TOLERANCES if model.dtype == torch.float32 else HALF_TOLERANCES


def _error(value: Tensor, reference: Tensor) -> float:
    return ((value - reference).float().norm() / reference.float().norm().clamp(min=1e-30)).item()
