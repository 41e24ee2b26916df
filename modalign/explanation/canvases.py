"""What an encoder saw of a picture or a sound, and attention weights drawn over it.

Labels are HTML, so no user's text is ever drawn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from modalign.datasets import load_audio
from modalign.encoders import Encoder, Tokens
from modalign.encoders.audio import SAMPLE_RATE, LogMel
from modalign.pages import media_uri

SPECTROGRAM_BANDS = 64
JPEG_BLOCK_PIXELS = 8  # A cell of exactly one block keeps its sharp edges, and takes a few bytes.
CANVAS_PIXELS = {"image": (192, 192), "audio": (96, 192)}
HIGHLIGHT = (1.0, 0.72, 0.1)
HIGHLIGHT_OPACITY = 0.4
SHADE_BRIGHTNESS = 0.4


@dataclass(frozen=True)
class Canvas:
    modality: str
    pixels: Tensor  # [3, height, width], from 0 to 1
    cells: Tensor  # [rows, columns] of token numbers. Class and register tokens have no cell.
    token_count: int
    description: str


def canvas_of(encoder: Encoder, raw: Any, tokens: Tokens) -> Canvas | None:
    """None where a picture encoder's input is no picture, or its tokens form no grid."""
    if encoder.modality == "image":
        return _picture(encoder, raw, tokens)
    return _spectrogram(encoder, raw, tokens.values.shape[1])


def _picture(encoder: Encoder, raw: Any, tokens: Tokens) -> Canvas | None:
    prepared = encoder.prepare(raw).float()
    grid = tokens.layout.grid
    if not grid or prepared.dim() != 3 or 3 not in (prepared.shape[0], prepared.shape[2]):
        return None
    # What becomes of black and of white undoes any normalisation, and leaves the resizing and the crop.
    black, white = (
        encoder.prepare(Image.new("RGB", (64, 64), shade)).float() for shade in ("black", "white")
    )
    pixels = ((prepared - black) / (white - black)).nan_to_num().clamp(0, 1)
    pixels = pixels if len(pixels) == 3 else pixels.permute(2, 0, 1)
    leading, (rows, columns) = tokens.layout.leading, grid
    description = (
        f"The picture as the encoder saw it, after any resizing and cropping: "
        f"{pixels.shape[2]} × {pixels.shape[1]} pixels, in {columns} × {rows} tokens."
    )
    cells = leading + torch.arange(rows * columns).view(rows, columns)
    return Canvas("image", pixels, cells, leading + rows * columns, description)


def _spectrogram(encoder: Any, raw: Any, count: int) -> Canvas:
    cells = torch.arange(count)[None]
    description = "The spectrogram that the encoder saw"
    if hasattr(encoder, "log_mel"):  # Ours, and Whisper.
        frames = encoder.prepare(raw).reshape(-1, encoder.log_mel.power.n_mels)
    elif hasattr(encoder, "extractor") and hasattr(encoder, "rows"):  # AST's tokens tile pitch too.
        per_window = encoder.window_tokens if encoder.repeat_class_tokens else count
        cells = cells[cells % per_window >= encoder.class_tokens].view(-1, encoder.rows).T.flip(0)
        frames = encoder.prepare(raw)[: cells.shape[1] * encoder.time_stride]
    else:
        frames = LogMel(SPECTROGRAM_BANDS)(load_audio(raw, SAMPLE_RATE))
        description = "A spectrogram for orientation only (this encoder reads the sound in another form)"
    loudness = (frames - frames.min()) / (frames.max() - frames.min()).clamp(min=1e-6)
    description += f": time runs to the right in {cells.shape[1]} steps, and pitch upwards."
    return Canvas("audio", loudness.T.flip(0).expand(3, -1, -1), cells, count, description)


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
