import base64
import io

import numpy as np
import soundfile
from matplotlib.figure import Figure
from PIL import Image

from modalign.datasets import as_media
from modalign.pages import figure_uri, media_uri


def content(uri, media_type):
    header, packed = uri.split(",")
    assert header == f"data:{media_type};base64"
    return io.BytesIO(base64.b64decode(packed))


def test_a_picture_becomes_a_thumbnail_and_is_left_as_it_was():
    picture = Image.new("RGB", (960, 480), "red")
    for raw in (picture, as_media(picture)):
        assert Image.open(content(media_uri(raw, "image"), "image/jpeg")).size == (240, 120)
    assert picture.size == (960, 480)


def test_a_long_sound_becomes_a_short_small_clip():
    tone = np.sin(np.arange(12 * 16_000, dtype=np.float32) / 5) / 2
    clip = content(media_uri((tone, 16_000), "audio"), "audio/mpeg")
    assert round(soundfile.info(clip).duration) == 10
    assert len(clip.getvalue()) < 100_000


def test_other_modalities_have_no_preview():
    assert media_uri(np.zeros(3), "depth") is None


def test_a_figure_always_gives_the_same_svg():
    figure = Figure()
    figure.text(0, 0, "recall")
    assert figure_uri(figure) == figure_uri(figure)
    assert b">recall<" in content(figure_uri(figure), "image/svg+xml").getvalue()
