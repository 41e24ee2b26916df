"""From the user's arguments to the models, media and text encoder that a page explains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modalign.datasets import as_media, load_audio
from modalign.datasets.messages import printable
from modalign.datasets.modality import detect_modality
from modalign.encoders import Encoder, load_encoder
from modalign.encoders.audio import SAMPLE_RATE
from modalign.encoders.batching import as_list
from modalign.errors import ModalignError
from modalign.explanation.words import SentencePair
from modalign.models.folder import CONFIG_FILE, load
from modalign.models.model import Model
from modalign.models.spec import STRATEGIES
from modalign.pages.data_uris import CLIP_SECONDS
from modalign.progress import note
from modalign.settings import Settings

DEFAULT_TEXT_ENCODER = Settings.text_encoder


@dataclass(frozen=True)
class Subject:
    """Media that are fused together: each modality's raw input, and its name."""

    raws: dict[str, Any]
    names: dict[str, str]


@dataclass(frozen=True)
class TextSource:
    """`origin` is "named", "model", "default" or "fallback"."""

    encoder: Encoder
    name: str
    origin: str
    untrained: bool = False


def open_models(models: Any) -> list[Model]:
    opened = []
    for given in as_list(models):
        if isinstance(given, Model):
            opened.append(given)
        else:
            compared = [Path(given, name) for name in STRATEGIES if Path(given, name, CONFIG_FILE).exists()]
            opened += map(load, compared or [given])
    return opened


def open_media(media: Any) -> list[Subject]:
    """One picture and one sound are fused together. In any other mix, each file stands alone."""
    alone = [_open_one(raw) for raw in as_list(media)]
    raws = {modality: raw for subject in alone for modality, raw in subject.raws.items()}
    names = {modality: name for subject in alone for modality, name in subject.names.items()}
    return [Subject(raws, names)] if alone and len(raws) == len(alone) else alone


def _open_one(raw: Any) -> Subject:
    media = as_media(raw)
    modality, content = detect_modality(media), media.open()
    name = printable(Path(media.name).name)
    if modality == "audio":
        samples = load_audio(content, SAMPLE_RATE)
        if len(samples) > CLIP_SECONDS * SAMPLE_RATE:  # More would not fit the overlays, or the player.
            content = samples[: CLIP_SECONDS * SAMPLE_RATE], SAMPLE_RATE
            name += f" (first {CLIP_SECONDS} s)"
    return Subject({modality: content}, {modality: name})


def open_text_encoder(
    named: str | Path | Encoder | None, models: Sequence[Model], pair: SentencePair
) -> TextSource:
    """The one that was named, or else the first model's, the default, or an untrained one of our own."""

    def by_name(name: str | Path, origin: str) -> TextSource:
        # An untrained encoder learns its subwords from the two sentences, so that words stay whole.
        encoder = load_encoder(name, "text", precision="float32", captions=[pair.text, pair.other_text])
        return TextSource(encoder, str(name), origin, untrained=encoder.trainable)

    if isinstance(named, Encoder):
        if named.modality != "text":
            raise ModalignError(f"{type(named).__name__} encodes {named.modality}, not text.")
        return TextSource(named, type(named).__name__, "named")
    if named is not None:
        return by_name(named, "named")
    for model in models:
        if "text" in model.spec.encoders:
            return TextSource(model.encoder("text"), model.spec.encoders["text"].name, "model")
    try:
        return by_name(DEFAULT_TEXT_ENCODER, "default")
    except ModalignError:
        note(f"{DEFAULT_TEXT_ENCODER} is not available, so the page shows an untrained encoder.")
        return by_name("scratch", "fallback")
