"""Lists, numpy arrays and tensors, turned into the checked tensors that the metrics work on."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from modalign.errors import ModalignError

Array = torch.Tensor | ArrayLike


def as_tensor(values: Array, name: str) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
        shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        return torch.from_numpy(array if shareable else array.copy())
    except (TypeError, ValueError) as error:
        raise ModalignError(f"{name} must be a rectangular array of numbers.") from error


def as_matrix(values: Array, name: str) -> torch.Tensor:
    matrix = as_tensor(values, name)
    if matrix.ndim != 2 or matrix.numel() == 0:
        raise ModalignError(f"{name} must be a non-empty matrix, but the shape is {list(matrix.shape)}.")
    return matrix


def as_positive_pairs(positives: Array, shape: tuple[int, int] | None = None) -> torch.Tensor:
    """Distinct (item, text) pairs [L, 2] on the CPU, in which every item and every text has a partner."""
    pairs = as_matrix(positives, "The positive pairs").cpu()
    if pairs.shape[1] != 2 or pairs.is_floating_point():
        raise ModalignError("A positive pair must be two whole numbers: (item index, caption index).")
    pairs = pairs.long()
    items, texts = shape or (pairs.amax(0) + 1).tolist()
    for indices, count, name in ((pairs[:, 0], items, "item"), (pairs[:, 1], texts, "caption")):
        outside = indices[(indices < 0) | (indices >= count)]
        if len(outside):
            raise ModalignError(f"There is no {name} {int(outside[0])}: they run from 0 to {count - 1}.")
        alone = (indices.bincount(minlength=count) == 0).nonzero()
        if len(alone):
            raise ModalignError(
                f"The {name} at index {int(alone[0])} has no right answer, so its recall is undefined. "
                "Every item needs a caption, and every caption an item."
            )
    keys = (pairs[:, 0] * texts + pairs[:, 1]).unique()
    return torch.stack([keys // texts, keys % texts], dim=1)
