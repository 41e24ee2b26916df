"""Made-up raw inputs, on which an export is traced and checked."""

from typing import Any

import numpy as np

from modalign.encoders.spectrogram import SAMPLE_RATE
from modalign.errors import ModalignError

CLIP_SECONDS = (0.4, 2.3, 31.0)  # The last is longer than any encoder's window.
PICTURE_SHAPES = ((48, 64, 3), (80, 50, 3), (240, 240, 3))


def example_inputs(modality: str) -> list[Any]:
    random = np.random.default_rng(0)
    if modality == "text":
        return ["a", "a red circle", "the dog and the cat on a square"]
    if modality == "image":
        return [random.integers(0, 256, shape, dtype=np.uint8) for shape in PICTURE_SHAPES]
    if modality == "audio":
        lengths = (round(seconds * SAMPLE_RATE) for seconds in CLIP_SECONDS)
        return [(0.1 * random.standard_normal(length, dtype=np.float32), SAMPLE_RATE) for length in lengths]
    raise ModalignError(
        f"Give the {modality} encoder a method `examples(self)` that returns three raw inputs, "
        "of unlike lengths if lengths vary."
    )
