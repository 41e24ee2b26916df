"""A transformer over spectrogram patches, trained from random weights."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from modalign.datasets import load_audio
from modalign.encoders.base import Encoder, register_encoder
from modalign.encoders.batching import in_windows
from modalign.encoders.layers import EncoderStack
from modalign.encoders.positions import Positions, sinusoidal
from modalign.encoders.spectrogram import HOP_SAMPLES, SAMPLE_RATE, LogMel
from modalign.encoders.tokens import Layout, Tokens


@register_encoder("scratch-audio")
class AudioEncoder(Encoder):
    """A patch is all mel bands over `patch_frames` frames. Attention spans `window` patches at most."""

    modality = "audio"

    def __init__(
        self,
        width: int = 256,
        bands: int = 64,
        patch_frames: int = 4,
        window: int = 256,
        positions: str = "sinusoidal",
        **stack: Any,
    ) -> None:
        super().__init__()
        self.width = width
        self.patch_frames = patch_frames
        self.window = window
        self.layout = Layout(rate=SAMPLE_RATE / (patch_frames * HOP_SAMPLES))
        self.log_mel = LogMel(bands, frame_multiple=patch_frames)
        self.patches = nn.Sequential(nn.Linear(bands * patch_frames, width), nn.LayerNorm(width))
        self.positions = Positions(positions, sinusoidal(window, width))
        self.stack = EncoderStack(width, **stack)

    def prepare(self, raw: Any) -> Tensor:
        frames = self.log_mel(load_audio(raw, SAMPLE_RATE))
        return frames.reshape(len(frames) // self.patch_frames, -1)

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return {**self.log_mel.save(folder), "frames_per_row": self.patch_frames}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Patches [B, N, frames * bands] -> Tokens [B, N, D]."""
        return in_windows(self._encode_window, inputs, mask, self.window)

    def _encode_window(self, patches: Tensor, mask: Tensor) -> Tokens:
        return Tokens(self.stack(self.positions(self.patches(patches)), mask), mask)
