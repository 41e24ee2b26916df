"""From a name to an encoder."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modalign.encoders.base import ENCODERS, Encoder
from modalign.encoders.hub import Checkpoint, LoadedCheckpoint, model_class_of
from modalign.encoders.tokens import SEQUENCE, TEXT, square_layout
from modalign.errors import ModalignError
from modalign.hardware import choose_device, compute_dtype

VERSION_1_OPTIONS: dict[str, dict[str, Any]] = {
    "image": {"crop": True, "int8": False},
    "text": {"sentence_modules": False, "int8": False},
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
    name: str | Path | nn.Module,
    modality: str | None = None,
    *,
    precision: str = "auto",
    device: str | torch.device = "cpu",
    frozen: bool = True,
    tune_layers: int = 0,
    revision: str | None = None,
    captions: list[str] | None = None,
    preprocessor: Any = None,
    **options: Any,
) -> Encoder:
    """Build the encoder that `name` stands for.

    Args:
        name: `scratch`, a registered name, a Hugging Face id, a folder, a transformers model that
            is already loaded (which is copied), or an `Encoder` (which is used as it is).
        modality: Picks the tower of a model that has two (by default, not the text tower).
        precision: `auto`, `float32` or `bfloat16`, for a frozen pretrained encoder.
        device: Where it runs.
        frozen: False makes all of a pretrained encoder trainable, in float32.
        tune_layers: Make only this many last layers of a pretrained picture encoder trainable.
        revision: The Hub commit to use.
        captions: Training captions, from which our text encoders learn their vocabulary.
        preprocessor: A loaded model's tokenizer or processor, if it is not where that came from.
        options: Constructor arguments, such as a pretrained encoder's `layer`, `image_size` or `prefix`.
    """
    device = choose_device(device)
    if name == "scratch":
        if modality is None:
            raise ModalignError("Say which scratch encoder: modality='text', 'image' or 'audio'.")
        name = f"scratch-{modality}"
    if isinstance(name, Encoder) and options:
        raise ModalignError(f"The options {sorted(options)} cannot change an encoder that is built already.")
    if preprocessor is not None and not hasattr(name, "config"):
        raise ModalignError("preprocessor= goes only with a transformers model that is already loaded.")
    try:
        if isinstance(name, Encoder):
            encoder, name = name, type(name).__name__
        elif not isinstance(name, nn.Module) and str(name) in ENCODERS:
            registered = ENCODERS[str(name)]
            encoder = registered.for_training(captions, **options) if captions else registered(**options)
        else:
            checkpoint = _open_checkpoint(name, modality, revision, preprocessor)
            name, wrapper = checkpoint.name, _wrapper_for(checkpoint, modality)
            encoder = wrapper(checkpoint, precision, device, frozen and not tune_layers, **options)
    except TypeError as error:
        if not options:
            raise
        raise ModalignError(f"The options {sorted(options)} do not suit {name}: {error}") from error
    _check_modality(name, encoder.modality, modality)
    if tune_layers:
        from modalign.encoders.pretrained.tuning import PretrainedVision, TunedVision

        if not isinstance(encoder, PretrainedVision):
            raise ModalignError(
                f"Only a pretrained picture encoder has layers to tune, and {name} is not one."
            )
        encoder = TunedVision(encoder, tune_layers, compute_dtype(precision, device))
    return encoder.to(device).eval()


def _open_checkpoint(
    name: str | Path | nn.Module, modality: str | None, revision: str | None, preprocessor: Any
) -> Checkpoint:
    if isinstance(name, nn.Module):
        return LoadedCheckpoint(name, preprocessor)
    if not Path(name).is_dir():  # Refuse an unsuitable model before its weights are downloaded.
        _wrapper_for(Checkpoint(name, revision, weights=False), modality)
    return Checkpoint(name, revision)


def _check_modality(name: object, encodes: str, wanted: str | None) -> None:
    if wanted not in (None, encodes):
        raise ModalignError(f"{name} encodes {encodes}, and cannot be the {wanted} encoder.")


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
    if isinstance(checkpoint, LoadedCheckpoint):
        raise ModalignError(
            f"A model folder cannot name a {checkpoint.name} in memory. Save it, and give its folder."
        )
    name, revision = (checkpoint.name, checkpoint.revision) if checkpoint else (name, None)
    return EncoderSpec(name, encoder.width, encoder.aligned, revision, {**options, **encoder.settings()})


def aligned_pair(checkpoint: Checkpoint) -> dict[str, EncoderSpec]:
    """The two towers of SigLIP, CLIP or CLAP, by modality."""
    config = checkpoint.config()
    if config.model_type not in ("siglip", "clip", "clap"):
        raise ModalignError(
            f"{checkpoint.name} is a {config.model_type} model, not an aligned pair such as SigLIP, CLIP or "
            "CLAP. Train an alignment on it, or open it with modalign.encoders.load_encoder."
        )
    width = config.text_config.projection_size if config.model_type == "siglip" else config.projection_dim
    tower = EncoderSpec(checkpoint.name, width, aligned=True, revision=checkpoint.revision)
    return {"audio" if config.model_type == "clap" else "image": tower, "text": tower}


def _wrapper_for(checkpoint: Checkpoint, modality: str | None) -> Any:
    wrapper = _wrapper_of_family(checkpoint, modality)
    _check_modality(checkpoint.name, wrapper.modality, modality)
    return wrapper


def _wrapper_of_family(checkpoint: Checkpoint, modality: str | None) -> Any:
    from transformers import AutoModel

    from modalign.encoders.pretrained import audio, text, vision
    from modalign.encoders.pretrained.base import unusable

    config = checkpoint.config()
    by_model_type = {
        "siglip": text.SiglipText if modality == "text" else vision.SiglipVision,
        "siglip_text_model": text.SiglipText,
        "siglip_vision_model": vision.SiglipVision,
        "clip": text.ClipText if modality == "text" else vision.ClipVision,
        "clip_text_model": text.ClipText,
        "clip_vision_model": vision.ClipVision,
        "clap": text.ClapText if modality == "text" else audio.ClapAudio,
        "clap_text_model": text.ClapText,
        "clap_audio_model": audio.ClapAudio,
        "timm_wrapper": vision.TimmVision,
        "vit_mae": vision.MaskedAutoencoderVision,
        "whisper": audio.WhisperAudio,
        "audio-spectrogram-transformer": audio.SpectrogramTransformerAudio,
    }
    if config.model_type in by_model_type:
        return by_model_type[config.model_type]
    main_input = getattr(model_class_of(AutoModel, config), "main_input_name", None)
    if main_input == "input_values" and hasattr(config, "conv_stride"):
        return audio.WaveformAudio
    if (main_input == "pixel_values" or hasattr(config, "num_channels")) and not hasattr(
        config, "text_config"
    ):
        return vision.PretrainedVision
    # Of a model that also sees or hears, only the text side is supported, and only when asked for.
    reads_text = main_input == "input_ids" and hasattr(config.get_text_config(), "vocab_size")
    if reads_text and (modality == "text" or not hasattr(config, "text_config")):
        return text.PretrainedText
    raise unusable(checkpoint, "it is none of the supported text, picture and sound families")
