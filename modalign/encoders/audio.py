"""Log-mel spectrograms on Whisper's scale, and a transformer over them, trained from random weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from modalign.datasets import load_audio
from modalign.encoders.base import Encoder, register_encoder
from modalign.encoders.batching import in_windows
from modalign.encoders.layers import EncoderStack, Positions, sinusoidal
from modalign.encoders.tokens import Layout, Tokens

SAMPLE_RATE = 16_000
WINDOW_SECONDS = 0.025
HOP_SECONDS = 0.010
WINDOW_SAMPLES = round(WINDOW_SECONDS * SAMPLE_RATE)
HOP_SAMPLES = round(HOP_SECONDS * SAMPLE_RATE)
DYNAMIC_RANGE_BELS = 8.0


class LogMel:
    """Not a module: it is preprocessing, and stays on the CPU in float32 wherever its encoder goes."""

    def __init__(self, bands: int, frame_multiple: int = 1, min_frames: int = 0) -> None:
        from torchaudio.transforms import MelSpectrogram

        self.frame_multiple = frame_multiple
        self.min_frames = min_frames
        self.power = MelSpectrogram(
            SAMPLE_RATE,
            WINDOW_SAMPLES,
            hop_length=HOP_SAMPLES,
            n_mels=bands,
            norm="slaney",
            mel_scale="slaney",
        )

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, bands], about -1 to 1. Silence fills up to a whole number of frames."""
        frames = max(-(-max(len(samples), WINDOW_SAMPLES) // HOP_SAMPLES), self.min_frames)
        frames += -frames % self.frame_multiple
        power = self.power(F.pad(samples, (0, frames * HOP_SAMPLES - len(samples))))[:, :frames]
        bels = power.clamp(min=1e-10).log10()
        return (bels.clamp(min=bels.max() - DYNAMIC_RANGE_BELS).T + 4) / 4

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the mel filters [frequencies, bands], and return the other settings."""
        np.save(folder / "mel_filters.npy", self.power.mel_scale.fb.numpy())
        return {
            "kind": "log-mel",
            "sample_rate": SAMPLE_RATE,
            "window_samples": WINDOW_SAMPLES,
            "hop_samples": HOP_SAMPLES,
            "min_frames": self.min_frames,
            "frame_multiple": self.frame_multiple,
            "dynamic_range_bels": DYNAMIC_RANGE_BELS,
        }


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
