"""A transformer over picture patches, trained from random weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from modalign.datasets import load_image
from modalign.encoders.base import Encoder, register_encoder
from modalign.encoders.layers import EncoderStack, Positions, sinusoidal_grid
from modalign.encoders.tokens import Layout, Tokens
from modalign.errors import ModalignError


@register_encoder("scratch-image")
class VisionEncoder(Encoder):
    """Resizes a picture of any size to a square, whole, and gives a class token and the patch grid."""

    modality = "image"

    def __init__(
        self,
        width: int = 256,
        image_size: int = 128,
        patch_size: int = 16,
        positions: str = "sinusoidal",
        **stack: Any,
    ) -> None:
        super().__init__()
        if image_size % patch_size:
            raise ModalignError(f"Patches of {patch_size} pixels do not tile a picture of {image_size}.")
        self.width = width
        self.image_size = image_size
        self.patch_size = patch_size
        self.layout = Layout(1, (image_size // patch_size, image_size // patch_size))
        self.patches = nn.Sequential(nn.Linear(3 * patch_size**2, width), nn.LayerNorm(width))
        side = image_size // patch_size
        self.positions = Positions(positions, sinusoidal_grid(side, side, width))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.stack = EncoderStack(width, **stack)

    def prepare(self, raw: Any) -> Tensor:
        square = load_image(raw).resize((self.image_size, self.image_size), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(square))

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return {"kind": "pixels", "size": [self.image_size, self.image_size], "resample": "bicubic"}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """8-bit pixels [B, height, width, 3] -> Tokens [B, 1 + patches, D]."""
        tiles = inputs.unflatten(2, (-1, self.patch_size)).unflatten(1, (-1, self.patch_size))
        patches = tiles.transpose(2, 3).flatten(3).flatten(1, 2) / 127.5 - 1
        values = self.positions(self.patches(patches))
        class_tokens = self.class_token.expand(values.shape[0], -1, -1)
        return Tokens.unmasked(self.stack(torch.cat([class_tokens, values], 1)))
