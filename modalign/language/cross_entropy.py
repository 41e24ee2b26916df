"""Float32 cross-entropy over a wide vocabulary, with no float32 copy of all the logits."""

from typing import Any

import torch
from torch import Tensor

# A CPU wants each piece to stay in its cache; an accelerator wants few launches.
CPU_CHUNK_ENTRIES = 2**18
ACCELERATOR_CHUNK_ENTRIES = 2**26


def cross_entropy(logits: Tensor, rows: Tensor, words: Tensor) -> Tensor:
    """Logits [R, V] and K distinct (row, word) pairs in, float32 losses [K] out.

    A row may have several words: captions that start alike part ways there.
    """
    return _CrossEntropy.apply(logits, rows, words)


def _chunks(logits: Tensor) -> list[slice]:
    entries = CPU_CHUNK_ENTRIES if logits.is_cpu else ACCELERATOR_CHUNK_ENTRIES
    step = max(1, entries // logits.shape[1])
    return [slice(start, start + step) for start in range(0, len(logits), step)]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, words: Tensor) -> Tensor:
        normalizers = torch.cat([logits[chunk].float().logsumexp(-1) for chunk in _chunks(logits)])
        losses = normalizers[rows] - logits[rows, words].float()
        ctx.save_for_backward(logits, rows, words, losses)
        return losses

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, rows, words, losses = ctx.saved_tensors
        (weights,) = upstream
        row_weights = weights.new_zeros(len(logits)).index_add_(0, rows, weights)
        gradient = torch.empty_like(logits)
        for chunk in _chunks(logits):
            gradient[chunk] = logits[chunk].float().softmax(-1).mul_(row_weights[chunk, None])
        # At a target the probability nearly cancels against one, so subtract before rounding.
        gradient[rows, words] = ((-losses).exp() * row_weights[rows] - weights).to(logits.dtype)
        return gradient, None, None
