"""The test that every encoder passes, ours and yours, and synthetic inputs for it."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.testing import assert_close

from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError

if TYPE_CHECKING:
    from modalign.encoders.base import Encoder

CLIP_RATE = 16_000
CLIP_SECONDS = (0.4, 2.3, 31.0)  # The last is longer than any encoder's window.
PICTURE_SHAPES = ((48, 64, 3), (80, 50, 3), (240, 240, 3))


def check_encoder(encoder: Encoder, samples: Sequence[Any], tolerance: float = 1e-5) -> None:
    """Raise AssertionError where `encoder` breaks the contract.

    Give two or more distinct raw inputs, of different lengths where the modality has them.
    """

    def expect_same(actual: Tokens, expected: list[torch.Tensor], rule: str) -> None:
        assert_close(
            actual.rows(), expected, atol=tolerance, rtol=tolerance, msg=lambda gap: f"{rule}\n{gap}"
        )

    encoder.eval()
    with torch.no_grad():
        alone = [encoder.encode([sample]).rows()[0] for sample in samples]
        batch = Tokens.pad([encoder.prepare(sample) for sample in samples]).to(encoder.device)
        tokens = encoder(*batch)
        assert tokens.values.shape == (len(samples), tokens.mask.shape[1], encoder.width), (
            "Shape [B, N, width]."
        )
        assert tokens.values.dtype == torch.float32 and tokens.mask.dtype == torch.bool, (
            "Float32 and boolean."
        )
        assert tokens.values.isfinite().all(), "Every value is finite, in the padding too."
        assert tokens.mask.any(1).all(), "Every input has a real token."
        finished = encoder.finish(encoder.precompute(*batch))
        assert tokens.layout == finished.layout == encoder.layout, "Tokens carry the encoder's layout."
        assert tokens.mask[:, : tokens.layout.leading].all(), "The leading tokens are always there."
        assert tokens.layout.grid is None or tokens.mask.all(), "A grid has no padding."
        assert tokens.layout.grid is None or tokens.layout.rate is None, "A layout has a grid or a rate."
        if encoder.modality == "text":
            assert tokens.layout.leading == 1, "A text's first token stands for the whole."
        assert not torch.equal(alone[0], alone[1]), "Different inputs give different tokens."
        expect_same(tokens, alone, "Padding changes no real token.")
        expect_same(encoder.encode(list(samples)[::-1]), alone[::-1], "Order changes no token.")
        expect_same(finished, alone, "precompute, then finish, is forward.")
        assert encoder.encode([]).values.shape[0] == 0, "No input gives no tokens."
    if encoder.trainable:
        weights = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN has no LSTM gradients in eval mode.
            gradients = torch.autograd.grad(
                encoder.encode(samples).values[..., 0].sum(), weights, allow_unused=True
            )
        assert any(gradient is not None and gradient.any() for gradient in gradients), "Gradients reach it."


def example_inputs(modality: str) -> list[Any]:
    """Synthetic raw inputs, on which an export is traced and checked."""
    random = np.random.default_rng(0)
    if modality == "text":
        return ["a", "a red circle", "the dog and the cat on a square"]
    if modality == "image":
        return [random.integers(0, 256, shape, dtype=np.uint8) for shape in PICTURE_SHAPES]
    if modality == "audio":
        lengths = (round(seconds * CLIP_RATE) for seconds in CLIP_SECONDS)
        return [(0.1 * random.standard_normal(length, dtype=np.float32), CLIP_RATE) for length in lengths]
    raise ModalignError(
        f"Give the {modality} encoder a method `examples(self)` that returns three raw inputs, "
        "of different lengths if lengths vary."
    )
