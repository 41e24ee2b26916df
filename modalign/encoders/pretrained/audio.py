"""Pretrained sound encoders: Whisper, wav2vec2 and the audio spectrogram transformer (AST)."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from modalign.datasets import load_audio
from modalign.encoders.audio import HOP_SAMPLES, HOP_SECONDS, SAMPLE_RATE, WINDOW_SAMPLES, LogMel
from modalign.encoders.batching import in_windows
from modalign.encoders.pretrained.base import PretrainedEncoder
from modalign.encoders.tokens import Layout, Tokens

WHISPER_MIN_SECONDS = 1.0
WAVEFORM_WINDOW_SECONDS = 20
AST_CLASS_TOKENS = 2


class PretrainedAudio(PretrainedEncoder):
    """Gives any class tokens, averaged over a long clip's windows, then tokens in time order.

    With `repeat_class_tokens`, each window keeps its own class tokens, ahead of its other tokens.
    """

    modality = "audio"

    def __init__(self, *arguments: Any, repeat_class_tokens: bool = False, **options: Any) -> None:
        self.repeat_class_tokens = repeat_class_tokens
        super().__init__(*arguments, **options)


class WhisperAudio(PretrainedAudio):
    """Runs on a clip's own length. transformers' forward pass insists on 30 s and ignores the mask."""

    def load_model(self, dtype: torch.dtype) -> Any:
        model = self.checkpoint.model(WhisperEncoder, dtype, key_mapping={r"^(model\.)?encoder\.": ""})
        self.width = model.config.d_model
        self.layout = Layout(rate=SAMPLE_RATE / (2 * HOP_SAMPLES))
        self.window = 2 * model.config.max_source_positions
        min_frames = min(round(WHISPER_MIN_SECONDS / HOP_SECONDS), self.window)
        self.log_mel = LogMel(model.config.num_mel_bins, frame_multiple=2, min_frames=min_frames)
        self.batch_elements = 2000 * model.config.num_mel_bins
        return model

    def prepare(self, raw: Any) -> Tensor:
        return self.log_mel(load_audio(raw, SAMPLE_RATE))

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return {**self.log_mel.save(folder), "frames_per_row": 1}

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


class WaveformAudio(PretrainedAudio):
    """wav2vec2 and its kin, on raw samples."""

    window = WAVEFORM_WINDOW_SECONDS * SAMPLE_RATE

    def load_model(self, dtype: torch.dtype) -> Any:
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        model.config.apply_spec_augment = False  # It needs a weight that checkpoints often lack.
        self.width = model.config.hidden_size
        self.layout = Layout(rate=SAMPLE_RATE / math.prod(model.config.conv_stride))
        return model

    def prepare(self, raw: Any) -> Tensor:
        samples = load_audio(raw, SAMPLE_RATE)
        if self.extractor.do_normalize:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        last_window = (len(samples) - 1) % self.window + 1
        return F.pad(samples, (0, max(WINDOW_SAMPLES - last_window, 0)))

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        return {"kind": "waveform", "standardise": self.extractor.do_normalize, **_part_settings(self.window)}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Samples [B, L] -> Tokens [B, N, D]. Clips go one by one: group norm would count the padding."""
        if torch.compiler.is_exporting():
            return in_windows(self._encode_padded, inputs, mask, self.window)
        clips = Tokens(inputs.to(self.model.dtype), mask).rows()
        return Tokens.pad(
            [torch.cat([self._encode(part) for part in clip.split(self.window)]) for clip in clips]
        )

    def _encode(self, samples: Tensor) -> Tensor:
        return self.model(samples[None]).last_hidden_state[0].float()

    def _encode_padded(self, samples: Tensor, mask: Tensor) -> Tokens:
        """The same tokens for a whole batch at once, as an exported graph needs them."""
        first = self.model.feature_extractor.conv_layers[0]
        (kernel,), (stride,) = first.conv.kernel_size, first.conv.stride

        def over_real_frames(norm: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
            if not isinstance(norm, nn.GroupNorm):
                return output
            frames = arguments[0].mT
            real = torch.arange(frames.shape[1]) * stride + kernel <= mask.sum(1, keepdim=True)
            centred = frames - Tokens(frames, real).mean()[:, None]
            variance = Tokens(centred.square(), real).mean()[:, None]
            return (centred * (variance + norm.eps).rsqrt() * norm.weight + norm.bias).mT

        with first.layer_norm.register_forward_hook(over_real_frames):
            hidden = self.model(samples, attention_mask=mask.long()).last_hidden_state
        lengths = self.model._get_feat_extract_output_lengths(mask.sum(1, keepdim=True))
        return Tokens(hidden, torch.arange(hidden.shape[1]) < lengths)


class SpectrogramTransformerAudio(PretrainedAudio):
    """AST takes windows of one fixed length. Its patches come out in time order, class tokens first."""

    def load_model(self, dtype: torch.dtype) -> Any:
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        self.width = model.config.hidden_size
        self.window = model.config.max_length
        self.rows = (model.config.num_mel_bins - model.config.patch_size) // model.config.frequency_stride + 1
        self.time_stride = model.config.time_stride
        patches = self.rows * ((self.window - model.config.patch_size) // self.time_stride + 1)
        self.window_tokens = AST_CLASS_TOKENS + patches
        self.layout = Layout(AST_CLASS_TOKENS, rate=patches * SAMPLE_RATE / (self.window * HOP_SAMPLES))
        # What the extractor fills a window up with.
        self.fill = float(self.extractor.normalize(0.0)) if self.extractor.do_normalize else 0.0
        return model

    def preprocessing(self) -> dict[str, Any]:
        return {} if self.repeat_class_tokens else {"class_tokens": "averaged"}

    def prepare(self, raw: Any) -> Tensor:
        parts = load_audio(raw, SAMPLE_RATE).split(self.window * HOP_SAMPLES)
        padded = [F.pad(part, (0, max(WINDOW_SAMPLES - len(part), 0))).numpy() for part in parts]
        features = self.extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return features["input_values"].flatten(0, 1)

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.extractor.save_pretrained(folder)
        return {"kind": "feature-extractor", **_part_settings(self.window * HOP_SAMPLES)}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Filter-bank frames [B, windows * frames, bands] -> Tokens [B, N, D]."""
        sounding = (inputs - self.fill).abs().amax(-1) > 1e-5
        tokens = in_windows(self._encode_window, inputs.to(self.model.dtype), mask & sounding, self.window)
        if self.repeat_class_tokens:
            return tokens
        values, mask = (part.unflatten(1, (-1, self.window_tokens)) for part in tokens)
        means = [Tokens(values[:, :, place], mask[:, :, place]).mean() for place in range(AST_CLASS_TOKENS)]
        patches = Tokens(*(part[:, :, AST_CLASS_TOKENS:].flatten(1, 2) for part in (values, mask)))
        return Tokens.join([Tokens.unmasked(torch.stack(means, 1)), patches])

    def _encode_window(self, frames: Tensor, mask: Tensor) -> Tokens:
        """AST attends to the fill, as it was trained to. Patches that start in it are masked afterwards."""
        hidden = self.model(frames).last_hidden_state.float()
        classes, patches = hidden[:, :AST_CLASS_TOKENS], hidden[:, AST_CLASS_TOKENS:]
        by_time = patches.unflatten(1, (self.rows, -1)).transpose(1, 2).flatten(1, 2)
        starts = torch.arange(by_time.shape[1], device=mask.device) // self.rows * self.time_stride
        return Tokens(torch.cat([classes, by_time], 1), mask[:, F.pad(starts, (AST_CLASS_TOKENS, 0))])


def _part_settings(part_samples: int) -> dict[str, int]:
    return {"sample_rate": SAMPLE_RATE, "part_samples": part_samples, "min_part_samples": WINDOW_SAMPLES}
