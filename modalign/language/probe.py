"""Find out whether a model's fast loss can be trusted, by holding it against the plain one.

Recurrent layers ignore a mask and ALiBi ignores position ids, often with no error, and no
configuration flag names them all.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from modalign.language.losses import packed_loss, plain_loss, shared_encoder_loss
from modalign.language.packing import Row
from modalign.language.symbols import Example, prefix_symbols
from modalign.language.tokenization import CaptionTokenizer

CAPTIONS = (["A dog runs", "A cat"], ["Two men", "Two girls sit", "A boy"])
PREFIX_TEXT = "red ball on wet grass by a lake"
PREFIX_TOKENS = 2
# Relative errors allowed in the loss and in its gradient.
FLOAT32_TOLERANCES = (1e-4, 1e-2)
HALF_TOLERANCES = (2e-2, 0.3)


def fast_loss_is_exact(model: Any, tokenizer: CaptionTokenizer) -> bool:
    """Compare loss and gradient on two tiny items. Draws no random numbers and leaves no gradients."""
    encoder_decoder = model.config.is_encoder_decoder
    if not encoder_decoder and "position_ids" not in inspect.signature(model.forward).parameters:
        return False

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(model.device.type, enabled=False):
        prefix, examples = _tiny_batch(model, tokenizer)
        plain = plain_loss(model, prefix, examples)
        try:
            if encoder_decoder:
                fast = shared_encoder_loss(model, prefix, examples)
            else:
                fast = packed_loss(model, prefix, [Row(examples, [0, 1])])
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError):
            return False  # each architecture rejects such inputs in its own way
        plain_gradient, fast_gradient = (torch.autograd.grad(loss[1], prefix)[0] for loss in (plain, fast))

    # Rounding could hide a small leak from the first item into the second, but not from this test.
    if fast_gradient[0].any():
        return False
    loss_tolerance, gradient_tolerance = (
        FLOAT32_TOLERANCES if model.dtype == torch.float32 else HALF_TOLERANCES
    )
    return _close(fast, plain, loss_tolerance) and _close(fast_gradient, plain_gradient, gradient_tolerance)


def _tiny_batch(model: Any, tokenizer: CaptionTokenizer) -> tuple[Tensor, list[Example]]:
    # Real words as the prefix keep the model in its usual range, where rounding errors are small.
    words = torch.tensor(
        tokenizer.encode([PREFIX_TEXT])[0][: len(CAPTIONS) * PREFIX_TOKENS], device=model.device
    )
    prefix = model.get_input_embeddings()(words.view(len(CAPTIONS), -1)).detach().float().requires_grad_()
    examples = [
        Example(
            tokenizer.opening + symbols + tokenizer.closing,
            [[*ids, tokenizer.end] for ids in tokenizer.encode(captions)],
        )
        for symbols, captions in zip(prefix_symbols(torch.ones(prefix.shape[:2])), CAPTIONS, strict=True)
    ]
    return prefix, examples


def _close(value: Tensor, reference: Tensor, tolerance: float) -> bool:
    return bool((value - reference).norm() <= tolerance * reference.norm())
