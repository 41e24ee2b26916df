"""Pictures, sounds and charts as data URIs, so that a page is one file."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

import base64
import io
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THUMBNAIL_PIXELS = 240
CLIP_SECONDS = 10
CLIP_SAMPLE_RATE = 16_000


def media_uri(raw: Any, modality: str, pixels: int = THUMBNAIL_PIXELS) -> str | None:
    """A JPEG thumbnail or the start of a clip as MP3; None for a modality that a browser cannot show."""
    from modalign.datasets import load_audio, load_image

    packed = io.BytesIO()
    if modality == "image":
        picture = load_image(raw, min_side=pixels)
        picture.thumbnail((pixels, pixels))
        picture.save(packed, "JPEG", quality=75)
        return _data_uri("image/jpeg", packed)
    if modality == "audio":
        import soundfile

        samples = load_audio(raw, sample_rate=CLIP_SAMPLE_RATE)[: CLIP_SECONDS * CLIP_SAMPLE_RATE]
        soundfile.write(packed, samples.clamp(-1, 1).numpy(), CLIP_SAMPLE_RATE, format="MP3")
        return _data_uri("audio/mpeg", packed)
    return None


def figure_uri(figure: Figure) -> str:
    """The figure as SVG. Its text stays text, drawn by the browser in any script."""
    from matplotlib import rc_context

    packed = io.BytesIO()
    # With a fixed salt and no date, the same figure gives the same bytes.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "modalign"}):
        figure.savefig(packed, format="svg", metadata={"Date": None})
    return _data_uri("image/svg+xml", packed)


def _data_uri(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
