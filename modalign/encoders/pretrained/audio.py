"""Pretrained sound encoders: Whisper, wav2vec2 and the audio spectrogram transformer (AST)."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from modalign.datasets import load_audio
from modalign.encoders.batching import in_windows
from modalign.encoders.pretrained.base import PretrainedEncoder
from modalign.encoders.spectrogram import HOP_SAMPLES, HOP_SECONDS, SAMPLE_RATE, WINDOW_SAMPLES, LogMel
from modalign.encoders.tokens import Tokens

WHISPER_MIN_SECONDS = 1.0
WAVEFORM_WINDOW_SECONDS = 20


class WhisperAudio(PretrainedEncoder):
    """Runs on a clip's own length. transformers' forward pass insists on 30 s and ignores the mask."""

    modality = "audio"

    def load_model(self, dtype: torch.dtype) -> Any:
        model = self.checkpoint.model(WhisperEncoder, dtype, key_mapping={r"^(model\.)?encoder\.": ""})
        self.width = model.config.d_model
        self.window = 2 * model.config.max_source_positions
        self.log_mel = LogMel(model.config.num_mel_bins)
        self.batch_elements = 2000 * model.config.num_mel_bins
        return model

    def prepare(self, raw: Any) -> Tensor:
        min_frames = min(round(WHISPER_MIN_SECONDS / HOP_SECONDS), self.window)
        return self.log_mel(load_audio(raw, SAMPLE_RATE), frame_multiple=2, min_frames=min_frames)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Log-mel frames [B, L, bands] -> Tokens [B, L / 2, D]."""
        return in_windows(self._encode_window, inputs.to(self.model.dtype), mask, self.window)

    def _encode_window(self, frames: Tensor, mask: Tensor) -> Tokens:
        model = self.model
        # Zeros in the padding are what a convolution sees past the end of a clip that is alone.
        hidden = F.gelu(model.conv1((frames * mask[..., None]).mT)) * mask[:, None]
        hidden = F.gelu(model.conv2(hidden)).mT
        hidden = (hidden + model.embed_positions.weight[: hidden.shape[1]]).contiguous()
        mask = mask[:, ::2]
        bias = (~mask)[:, None, None].to(hidden.dtype) * (torch.finfo(hidden.dtype).min / 2)
        for layer in model.layers:
            hidden = layer(hidden, bias.expand(-1, -1, hidden.shape[1], -1))
        return Tokens(model.layer_norm(hidden).float(), mask)


class WaveformAudio(PretrainedEncoder):
    """wav2vec2 and its kin, on raw samples."""

    modality = "audio"
    window = WAVEFORM_WINDOW_SECONDS * SAMPLE_RATE

    def load_model(self, dtype: torch.dtype) -> Any:
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        model.config.apply_spec_augment = False  # It needs a weight that checkpoints often lack.
        self.width = model.config.hidden_size
        return model

    def prepare(self, raw: Any) -> Tensor:
        samples = load_audio(raw, SAMPLE_RATE)
        if self.extractor.do_normalize:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        last_window = (len(samples) - 1) % self.window + 1
        return F.pad(samples, (0, max(WINDOW_SAMPLES - last_window, 0)))

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Samples [B, L] -> Tokens [B, N, D]. Clips go one by one: group norm would count the padding."""
        clips = Tokens(inputs.to(self.model.dtype), mask).rows()
        return Tokens.pad(
            [torch.cat([self._encode(part) for part in clip.split(self.window)]) for clip in clips]
        )

    def _encode(self, samples: Tensor) -> Tensor:
        return self.model(samples[None]).last_hidden_state[0].float()


class SpectrogramTransformerAudio(PretrainedEncoder):
    """AST takes windows of one fixed length. Its patches come out in time order, class tokens first."""

    modality = "audio"

    def load_model(self, dtype: torch.dtype) -> Any:
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        self.width = model.config.hidden_size
        self.window = model.config.max_length
        self.rows = (model.config.num_mel_bins - model.config.patch_size) // model.config.frequency_stride + 1
        return model

    def prepare(self, raw: Any) -> Tensor:
        parts = load_audio(raw, SAMPLE_RATE).split(self.window * HOP_SAMPLES)
        padded = [F.pad(part, (0, max(WINDOW_SAMPLES - len(part), 0))).numpy() for part in parts]
        features = self.extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return features["input_values"].flatten(0, 1)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Filter-bank frames [B, windows * frames, bands] -> Tokens [B, N, D]."""
        return in_windows(self._encode_window, inputs.to(self.model.dtype), mask, self.window)

    def _encode_window(self, frames: Tensor, mask: Tensor) -> Tokens:
        hidden = self.model(frames).last_hidden_state.float()
        by_time = hidden[:, 2:].unflatten(1, (self.rows, -1)).transpose(1, 2).flatten(1, 2)
        return Tokens(torch.cat([hidden[:, :2], by_time], 1), mask[:, :1].expand(-1, hidden.shape[1]))
