"""Pretrained sound encoders: Whisper, wav2vec2, the audio spectrogram transformer (AST) and CLAP."""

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
from modalign.encoders.pretrained.base import PretrainedEncoder, side_by_side
from modalign.encoders.tokens import Layout, Tokens
from modalign.errors import ModalignError

WHISPER_MIN_SECONDS = 1.0
WAVEFORM_WINDOW_SECONDS = 20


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
        states = []
        for layer in model.layers:
            states += [hidden] if self.layers else []
            hidden = layer(hidden, bias.expand(-1, -1, hidden.shape[1], -1))
        last = model.layer_norm(hidden)
        return Tokens(
            side_by_side(self.choose_layers([*states, last], last) if self.layers else [last]), mask
        )


class WaveformAudio(PretrainedAudio):
    """wav2vec2 and similar models, on raw samples."""

    window = WAVEFORM_WINDOW_SECONDS * SAMPLE_RATE

    def load_model(self, dtype: torch.dtype) -> Any:
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        model.config.apply_spec_augment = False  # It needs a weight that checkpoints often lack.
        config = model.config
        # Enough for one token, or for the several that SEW pools.
        squeezed = getattr(config, "squeeze_factor", 1) - 1
        self.min_samples = WINDOW_SAMPLES + squeezed * math.prod(config.conv_stride)
        # Each convolution's reach and stride. An adapter's are padded, and come after the last layer.
        self.convolutions = list(zip(config.conv_kernel, config.conv_stride, strict=True))
        if getattr(config, "add_adapter", False) and not self.layers:
            self.convolutions += [
                (config.adapter_kernel_size - 2, config.adapter_stride)
            ] * config.num_adapter_layers
        self.layout = Layout(rate=SAMPLE_RATE / math.prod(stride for _, stride in self.convolutions))
        return model

    def try_out(self, batch: Tokens) -> Tokens:
        tokens = self.forward(*batch)
        if tokens.mask.sum() != self._count_tokens(batch.mask.sum()):
            raise ValueError("it gives tokens at another rate than its convolutions")
        return tokens

    def _count_tokens(self, samples: Tensor) -> Tensor:
        for reach, stride in self.convolutions:
            samples = (samples - reach) // stride + 1
        return samples

    def prepare(self, raw: Any) -> Tensor:
        samples = load_audio(raw, SAMPLE_RATE)
        if self.extractor.do_normalize:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        last_window = (len(samples) - 1) % self.window + 1
        return F.pad(samples, (0, max(self.min_samples - last_window, 0)))

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        parts = _part_settings(self.window, self.min_samples)
        return {"kind": "waveform", "standardise": self.extractor.do_normalize, **parts}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Samples [B, L] -> Tokens [B, N, D]. Clips go one by one: group norm would count the padding."""
        if torch.compiler.is_exporting():
            return in_windows(self._encode_padded, inputs, mask, self.window)
        clips = Tokens(inputs.to(self.model.dtype), mask).rows()
        return Tokens.pad(
            [torch.cat([self._encode(part) for part in clip.split(self.window)]) for clip in clips]
        )

    def _encode(self, samples: Tensor) -> Tensor:
        return side_by_side(self.hidden_states(input_values=samples[None]))[0]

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
            hidden = side_by_side(self.hidden_states(input_values=samples, attention_mask=mask.long()))
        lengths = self._count_tokens(mask.sum(1, keepdim=True))
        return Tokens(hidden, torch.arange(hidden.shape[1]) < lengths)


class SpectrogramTransformerAudio(PretrainedAudio):
    """AST takes windows of one fixed length. Its patches come out in time order, class tokens first."""

    class_tokens = 2

    def load_model(self, dtype: torch.dtype) -> Any:
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        model = self.checkpoint.model(transformers.AutoModel, dtype)
        self.window = model.config.max_length
        self.rows = (model.config.num_mel_bins - model.config.patch_size) // model.config.frequency_stride + 1
        self.time_stride = model.config.time_stride
        patches = self.rows * ((self.window - model.config.patch_size) // self.time_stride + 1)
        self.window_tokens = self.class_tokens + patches
        self.layout = Layout(self.class_tokens, rate=patches * SAMPLE_RATE / (self.window * HOP_SAMPLES))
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
        return {"kind": "feature-extractor", **_part_settings(self.window * HOP_SAMPLES, WINDOW_SAMPLES)}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Filter-bank frames [B, windows * frames, bands] -> Tokens [B, N, D]."""
        sounding = (inputs - self.fill).abs().amax(-1) > 1e-5
        tokens = in_windows(self._encode_window, inputs.to(self.model.dtype), mask & sounding, self.window)
        return (
            tokens
            if self.repeat_class_tokens
            else _average_leading(tokens, self.window_tokens, self.class_tokens)
        )

    def _encode_window(self, frames: Tensor, mask: Tensor) -> Tokens:
        """AST attends to the fill, as it was trained to. Patches that start in it are masked afterwards."""
        hidden = side_by_side(self.hidden_states(input_values=frames))
        classes, patches = hidden[:, : self.class_tokens], hidden[:, self.class_tokens :]
        by_time = patches.unflatten(1, (self.rows, -1)).transpose(1, 2).flatten(1, 2)
        starts = torch.arange(by_time.shape[1], device=mask.device) // self.rows * self.time_stride
        return Tokens(torch.cat([classes, by_time], 1), mask[:, F.pad(starts, (self.class_tokens, 0))])


class ClapAudio(PretrainedAudio):
    """CLAP's sound tower: the embedding, then one token for each step in time, in windows of 10 s.

    Its extractor would crop a longer clip at random. Here the windows' embeddings are averaged,
    each weighted by the sound that it holds.
    """

    aligned = True

    def load_model(self, dtype: torch.dtype) -> Any:
        if self.layers:
            raise ModalignError("CLAP's earlier layers fold time into rows, so layer cannot choose them.")
        self.extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        whole = self.checkpoint.config()
        config = getattr(whole, "audio_config", whole)
        config.projection_dim = whole.projection_dim
        self.window = self.extractor.nb_max_samples // self.extractor.hop_length + 1
        self.steps = (
            config.spec_size**2
            // config.num_mel_bins
            // config.patch_stride[1]
            // 2 ** (len(config.depths) - 1)
        )
        self.layout = Layout(1, rate=self.steps / self.extractor.max_length_s)
        return self.checkpoint.model(transformers.ClapAudioModelWithProjection, dtype, config=config)

    def prepare(self, raw: Any) -> Tensor:
        """[windows * frames, bands + 1]. The last column is 0 where the extractor repeats or pads."""
        rate, windows = self.extractor.sampling_rate, []
        for part in load_audio(raw, rate).split(self.extractor.nb_max_samples):
            features = self.extractor(part.numpy(), sampling_rate=rate, return_tensors="pt")
            real = torch.arange(self.window) * self.extractor.hop_length < len(part)
            windows.append(torch.cat([features["input_features"][0, 0].float(), real[:, None]], 1))
        return torch.cat(windows)

    def save_preprocessing(self, folder: Path) -> dict[str, Any]:
        self.extractor.save_pretrained(folder)
        samples, rate = self.extractor.nb_max_samples, self.extractor.sampling_rate
        return {
            "kind": "clap",
            "sample_rate": rate,
            "part_samples": samples,
            "hop_samples": self.extractor.hop_length,
        }

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """What `prepare` gives, [B, L, bands + 1] -> Tokens [B, 1 + N, D]."""
        real = mask & (inputs[..., -1] > 0)
        tokens = in_windows(self._encode_window, inputs[..., :-1].to(self.model.dtype), real, self.window)
        return _average_leading(tokens, 1 + self.steps, 1, real.unflatten(1, (-1, self.window)).sum(-1))

    def _encode_window(self, frames: Tensor, mask: Tensor) -> Tokens:
        # A fusing model takes four views, alike for one window. Its extractor marks a lone clip as long.
        views = frames[:, None].expand(-1, 4 if self.model.config.enable_fusion else 1, -1, -1)
        output = self.model(input_features=views, is_longer=torch.ones_like(mask[:, :1]))
        steps = self.model.audio_projection(output.last_hidden_state.mean(2).mT)
        starts = torch.arange(self.steps, device=mask.device) * self.window // self.steps
        return Tokens(
            torch.cat([output.audio_embeds[:, None], steps], 1).float(), mask[:, F.pad(starts, (1, 0))]
        )


def _average_leading(
    tokens: Tokens, window_tokens: int, leading: int, weights: Tensor | None = None
) -> Tokens:
    """Windows end to end -> their leading tokens' means by `weights` [B, windows], then the others."""
    values, mask = (part.unflatten(1, (-1, window_tokens)) for part in tokens)
    weights = (mask[:, :, 0] if weights is None else weights).float()
    shares = weights / weights.sum(1, keepdim=True).clamp(min=1)
    means = (values[:, :, :leading] * shares[..., None, None]).sum(1)
    others = Tokens(*(part[:, :, leading:].flatten(1, 2) for part in (values, mask)))
    return Tokens.join([Tokens.unmasked(means), others])


def _part_settings(part_samples: int, min_samples: int) -> dict[str, int]:
    return {"sample_rate": SAMPLE_RATE, "part_samples": part_samples, "min_part_samples": min_samples}
