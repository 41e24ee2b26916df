"""How inputs are grouped: into a list, into batches of like length, and into windows."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modalign.datasets.modality import MAX_CHANNELS_OF_BARE_ARRAY
from modalign.encoders.tokens import Tokens

MAX_PADDING_SHARE = 0.2
_ITERABLE_SINGLES = str | bytes | bytearray | memoryview | io.IOBase | Mapping


def as_list(raws: Any, modality: str = "") -> list[Any]:
    """Tell one input from a collection of them: a bare string is one item, not its characters."""
    if isinstance(raws, np.ndarray | Tensor):
        return list(raws) if _is_batch(raws, modality) else [raws]
    is_clip = isinstance(raws, tuple) and len(raws) == 2 and any(isinstance(part, Real) for part in raws)
    if is_clip or isinstance(raws, _ITERABLE_SINGLES) or not hasattr(raws, "__iter__"):
        return [raws]
    return list(raws)


def _is_batch(array: np.ndarray | Tensor, modality: str) -> bool:
    if isinstance(array, np.ndarray) and array.dtype.kind in "OUS":
        return array.ndim > 0
    if modality == "audio":
        return array.ndim > 2 or (array.ndim == 2 and min(array.shape) > MAX_CHANNELS_OF_BARE_ARRAY)
    return modality == "image" and array.ndim == 4


def length_buckets(prepared: Sequence[Tensor], max_elements: int) -> Iterator[list[int]]:
    """Indices, in batches of at most `max_elements` padded numbers, few of which are padding."""
    batch: list[int] = []
    real = 0
    for index in sorted(range(len(prepared)), key=lambda index: len(prepared[index])):
        size = prepared[index].numel()
        padded = size * (len(batch) + 1)
        # A little padding is cheaper than one more small batch.
        if batch and (padded > max_elements or padded - real - size > MAX_PADDING_SHARE * max_elements):
            yield batch
            batch, real = [], 0
        batch.append(index)
        real += size
    if batch:
        yield batch


def in_windows(run: Callable[[Tensor, Tensor], Tokens], inputs: Tensor, mask: Tensor, window: int) -> Tokens:
    """Run on fixed windows over the whole length, and lay the results end to end."""
    if torch.compiler.is_exporting():
        return _windows_as_batch(run, inputs, mask, window)
    windows = zip(inputs.split(window, 1), mask.split(window, 1), strict=True)
    return Tokens.join([run(part, part_mask) for part, part_mask in windows])


def _windows_as_batch(
    run: Callable[[Tensor, Tensor], Tokens], inputs: Tensor, mask: Tensor, window: int
) -> Tokens:
    """The same real tokens with no loop, whose count an exported graph would fix."""
    items, length = mask.shape
    count, size = (length + window - 1) // window, torch.sym_min(length, window)
    places = torch.arange(count)[:, None] * window + torch.arange(size)
    # Places past the end all read one appended, masked element.
    places = places.clamp(max=length)
    inputs = F.pad(inputs, (0, 0) * (inputs.dim() - 2) + (0, 1))
    tokens = run(inputs[:, places].flatten(0, 1), F.pad(mask, (0, 1))[:, places].flatten(0, 1))
    return Tokens(*(part.unflatten(0, (items, count)).flatten(1, 2) for part in tokens))
