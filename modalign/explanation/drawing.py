"""Numbers as small pictures. Labels are HTML, so no user's text is ever drawn."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign.explanation.canvases import Canvas
from modalign.pages import media_uri

JPEG_BLOCK_PIXELS = 8  # A cell of exactly one block keeps its sharp edges, and takes a few bytes.
CANVAS_PIXELS = {"image": (192, 192), "audio": (96, 192)}
HIGHLIGHT = (1.0, 0.72, 0.1)
HIGHLIGHT_OPACITY = 0.4
SHADE_BRIGHTNESS = 0.4


def matrix_uri(weights: Tensor) -> str | None:
    """Weights [rows, columns] from 0 to 1, white to black. The square root keeps small ones visible."""
    shades = (1 - weights.sqrt()).expand(1, 3, -1, -1)
    return _uri(F.interpolate(shades, scale_factor=JPEG_BLOCK_PIXELS)[0])


def canvas_uri(canvas: Canvas, heat: Tensor | None = None) -> str | None:
    """The canvas, lit where `heat` [rows, columns] is 1 and shaded where it is 0."""
    size = CANVAS_PIXELS[canvas.modality]
    pixels = F.interpolate(canvas.pixels[None], size, mode="bilinear", antialias=True)[0]
    if heat is not None:
        heat = F.interpolate(heat[None, None], size, mode="nearest-exact")[0]
        lit = pixels.lerp(torch.tensor(HIGHLIGHT)[:, None, None], HIGHLIGHT_OPACITY)
        pixels = (SHADE_BRIGHTNESS * pixels).lerp(lit, heat)
    return _uri(pixels)


def overlay_uris(canvases: Sequence[Canvas], weights: Tensor) -> list[str | None]:
    """Weights over all canvases' tokens, end to end -> one overlay each. The largest drawn is fully lit."""
    parts = weights.split([canvas.token_count for canvas in canvases])
    heats = [part[canvas.cells] for canvas, part in zip(canvases, parts, strict=True)]
    peak = max(1e-12, *(float(heat.max()) for heat in heats))
    return [canvas_uri(canvas, heat / peak) for canvas, heat in zip(canvases, heats, strict=True)]


def _uri(pixels: Tensor) -> str | None:
    array = (255 * pixels.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()
    return media_uri(array, "image", pixels=max(array.shape))
