"""What an encoder saw of a picture or a sound, and where on it each token lies."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from modalign.datasets import load_audio
from modalign.encoders import Encoder, Tokens
from modalign.encoders.audio import SAMPLE_RATE, LogMel

PLAIN_BANDS = 64
AST_CLASS_TOKENS = 2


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
        cells = cells[cells % per_window >= AST_CLASS_TOKENS].view(-1, encoder.rows).T.flip(0)
        frames = encoder.prepare(raw)[: cells.shape[1] * encoder.time_stride]
    else:
        frames = LogMel(PLAIN_BANDS)(load_audio(raw, SAMPLE_RATE))
        description = "A spectrogram for orientation only (this encoder reads the sound in another form)"
    loudness = (frames - frames.min()) / (frames.max() - frames.min()).clamp(min=1e-6)
    description += f": time runs to the right in {cells.shape[1]} steps, and pitch upwards."
    return Canvas("audio", loudness.T.flip(0).expand(3, -1, -1), cells, count, description)
