"""From a name to an encoder."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from modalign.encoders.base import ENCODERS, Encoder
from modalign.encoders.hub import Checkpoint
from modalign.encoders.tokens import SEQUENCE, TEXT, square_layout
from modalign.errors import ModalignError
from modalign.hardware import choose_device, compute_dtype

VERSION_1_OPTIONS: dict[str, dict[str, Any]] = {
    "image": {"crop": True},
    "text": {"sentence_modules": False},
    "audio": {"repeat_class_tokens": True},
}


@dataclass(frozen=True)
class EncoderSpec:
    """How a model folder names an encoder: enough to build it again, with no import path.

    `square_layout` keeps the layout that format version 1 assumed, for the models that were trained on it.
    """

    name: str
    width: int
    aligned: bool = False
    revision: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    square_layout: bool = False


def load_encoder(
    name: str | Path,
    modality: str | None = None,
    *,
    precision: str = "auto",
    device: str | torch.device = "cpu",
    frozen: bool = True,
    tune_layers: int = 0,
    revision: str | None = None,
    captions: list[str] | None = None,
    **options: Any,
) -> Encoder:
    """Build the encoder that `name` stands for.

    Args:
        name: `scratch`, a registered name, a Hugging Face id or a folder.
        modality: Picks the tower of a model that has two (by default, the picture tower).
        precision: `auto`, `float32` or `bfloat16`, for a frozen pretrained encoder.
        device: Where it runs.
        frozen: False makes all of a pretrained encoder trainable, in float32.
        tune_layers: Make only this many last layers of a pretrained picture encoder trainable.
        revision: The Hub commit to use.
        captions: Training captions, from which our text encoders learn their vocabulary.
        options: Constructor arguments, such as a pretrained picture encoder's `crop`.
    """
    device = choose_device(device)
    if name == "scratch":
        if modality is None:
            raise ModalignError("Say which scratch encoder: modality='text', 'image' or 'audio'.")
        name = f"scratch-{modality}"
    try:
        if str(name) in ENCODERS:
            registered = ENCODERS[str(name)]
            encoder = registered.for_training(captions, **options) if captions else registered(**options)
        else:
            checkpoint = Checkpoint(name, revision)
            wrapper = _wrapper_for(checkpoint, modality)
            encoder = wrapper(checkpoint, precision, device, frozen and not tune_layers, **options)
    except TypeError as error:
        if not options:
            raise
        raise ModalignError(f"The options {sorted(options)} do not suit {name}: {error}") from error
    if modality not in (None, encoder.modality):
        raise ModalignError(f"{name} encodes {encoder.modality}, and cannot be the {modality} encoder.")
    if tune_layers:
        from modalign.encoders.pretrained.tuning import PretrainedVision, TunedVision

        if not isinstance(encoder, PretrainedVision):
            raise ModalignError(
                f"Only a pretrained picture encoder has layers to tune, and {name} is not one."
            )
        encoder = TunedVision(encoder, tune_layers, compute_dtype(precision, device))
    return encoder.to(device).eval()


def build_encoder(
    spec: EncoderSpec, modality: str, precision: str = "auto", device: str | torch.device = "cpu"
) -> Encoder:
    """The encoder that a model folder names."""
    encoder = load_encoder(
        spec.name, modality, precision=precision, device=device, revision=spec.revision, **spec.options
    )
    if encoder.width != spec.width:
        raise ModalignError(f"{spec.name} is {encoder.width} wide, but this model needs {spec.width}.")
    if spec.square_layout:
        assume_version_1_layout(encoder)
    return encoder


def assume_version_1_layout(encoder: Encoder) -> None:
    """Replace the declared layout: a square grid for pictures, and no leading token but a text's."""
    count = encoder.layout.count
    if encoder.modality != "image":
        encoder.layout = TEXT if encoder.modality == "text" else replace(encoder.layout, leading=0, grid=None)
        return
    encoder.assumes_square = True
    encoder.layout = square_layout(count) if count else SEQUENCE
    if not count:
        # A user's encoder may read something other than pictures. Its tokens still get their layout.
        with suppress(Exception), torch.no_grad():
            encoder.layout = encoder.encode(encoder.examples()).layout


def version_1_options(modality: str, name: str) -> dict[str, Any]:
    """The options under which an encoder gives the tokens that it gave in format version 1."""
    return {} if name == "scratch" or name in ENCODERS else dict(VERSION_1_OPTIONS.get(modality, {}))


def describe_encoder(encoder: Encoder, name: str, options: dict[str, Any]) -> EncoderSpec:
    """The spec of an encoder that `load_encoder(name, **options)` built."""
    checkpoint = getattr(encoder, "checkpoint", None)
    name, revision = (checkpoint.name, checkpoint.revision) if checkpoint else (name, None)
    return EncoderSpec(name, encoder.width, encoder.aligned, revision, {**options, **encoder.settings()})


def _wrapper_for(checkpoint: Checkpoint, modality: str | None) -> Any:
    from modalign.encoders.pretrained import audio, text, vision

    config = checkpoint.config()
    by_model_type = {
        "siglip": text.SiglipText if modality == "text" else vision.SiglipVision,
        "siglip_text_model": text.SiglipText,
        "siglip_vision_model": vision.SiglipVision,
        "clip": text.ClipText if modality == "text" else vision.ClipVision,
        "clip_text_model": text.ClipText,
        "clip_vision_model": vision.ClipVision,
        "timm_wrapper": vision.TimmVision,
        "vit_mae": vision.MaskedAutoencoderVision,
        "whisper": audio.WhisperAudio,
        "audio-spectrogram-transformer": audio.SpectrogramTransformerAudio,
    }
    by_config_field = {
        "conv_stride": audio.WaveformAudio,
        "num_channels": vision.PretrainedVision,
        "vocab_size": text.PretrainedText,
    }
    if config.model_type in by_model_type:
        return by_model_type[config.model_type]
    for config_field, wrapper in by_config_field.items():
        if hasattr(config, config_field):
            return wrapper
    raise ModalignError(
        f"{checkpoint.name} is a {config.model_type} model, which modalign cannot use as an encoder. "
        "Wrap it in an Encoder of your own, and register that."
    )
