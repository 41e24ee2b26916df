"""Gather the explanations, and write them as one self-contained HTML file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modalign.encoders import Encoder
from modalign.errors import ModalignError
from modalign.explanation.canvases import canvas_uri, matrix_uri, overlay_uris
from modalign.explanation.fusions import shares, view_fusion
from modalign.explanation.sentences import follow_word
from modalign.explanation.subjects import DEFAULT_TEXT_ENCODER, open_media, open_models, open_text_encoder
from modalign.explanation.words import choose_sentences
from modalign.explanation.worked_example import SENTENCES, work_through
from modalign.models.model import Model
from modalign.pages import media_uri, page_path, render
from modalign.storage import write_text


@torch.no_grad()
def explain(
    models: Model | str | Path | Sequence[Model | str | Path] = (),
    *,
    media: Any = (),
    text: str | None = None,
    other_text: str | None = None,
    word: str | None = None,
    text_encoder: str | Path | Encoder | None = None,
    out: str | Path = "explain.html",
) -> Path:
    """Write a page on what attention does, and return its path.

    Args:
        models: Models or their folders. A comparison's folder means its converter and perceiver.
        media: Pictures and sounds for the models to look at. One of each are fused together.
        text: The sentence to explain, and to match with the media.
        other_text: A second sentence with a word of the first. By default, that word alone.
        word: The word to follow through both sentences. By default, the longest that they share.
        text_encoder: An encoder or its name, to explain instead of the first model's own.
        out: The HTML file to write.
    """
    out = page_path(out)
    pair = choose_sentences(text, other_text, word)
    opened, subjects = open_models(models), open_media(media)
    if subjects and not opened:
        raise ModalignError("Media need a trained model to look at them: modalign explain MODEL --media FILE")

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # An untrained encoder gives the same page each time.
        views = [
            (subject, [(model, view_fusion(model, subject.raws, text)) for model in opened])
            for subject in subjects
        ]
        source = open_text_encoder(text_encoder, opened, pair)
        with _without_dropout(source.encoder):
            in_context = follow_word(source.encoder, pair)
    page = render(
        "explain.html",
        worked=[work_through(sentence) for sentence in SENTENCES],
        source=source,
        default_encoder=DEFAULT_TEXT_ENCODER,
        in_context=in_context,
        views=views,
        shares=shares,
        canvas_uri=canvas_uri,
        matrix_uri=matrix_uri,
        media_uri=media_uri,
        overlay_uris=overlay_uris,
    )
    write_text(out, page)
    return out


@contextmanager
def _without_dropout(encoder: Encoder) -> Iterator[None]:
    """The caller's own encoder may be in the middle of training."""
    was_training = encoder.training
    encoder.eval()
    try:
        yield
    finally:
        encoder.train(was_training)
