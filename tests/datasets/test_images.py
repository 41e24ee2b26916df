import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from modalign.datasets import load_image, modality_of
from modalign.errors import ModalignError
from tests.datasets.sample_files import encoded, write

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 64, 3), dtype="uint8")
WHITE, GREY = (255, 255, 255), (128, 128, 128)


def png(width, height, bits, colour_type, row=b"", transparent=None):
    """Kinds of PNG that Pillow does not write."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", transparent)] if transparent else []
    chunks += [(b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )


def filled(mode, value):
    return Image.new(mode, (2, 2), value)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_the_same_from_a_path_bytes_or_pil(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(Image.fromarray(PIXELS), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    opened = Image.open(io.BytesIO(data))
    for source in (write(tmp_path / "a", data), data, opened, opened, load_image(data)):
        assert np.array_equal(load_image(source), upright)
    assert upright.size == ((40, 64) if orientation > 4 else (64, 40))


SHOWN_AS = {
    "CMYK": (encoded(filled("CMYK", (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    "CMYK JPEG, broken profile": (encoded(filled("CMYK", (0, 0, 0, 0)), "JPEG", icc_profile=b"x"), WHITE),
    "grey": (encoded(filled("L", 128)), GREY),
    "one bit": (encoded(filled("1", 1)), WHITE),
    "palette": (encoded(filled("RGB", (255, 0, 0)).convert("P"), "GIF"), (255, 0, 0)),
    "16-bit PNG": (encoded(filled("I;16", 32_896)), GREY),
    "16-bit big-endian TIFF": (encoded(filled("I;16B", 32_896), "TIFF"), GREY),
    "16-bit PGM": (b"P5 1 1 65535 \x80\x80", GREY),
    "float TIFF": (encoded(filled("F", 0.502), "TIFF"), GREY),
    "alpha": (encoded(filled("RGBA", (0, 0, 0, 127))), GREY),
    "grey alpha": (encoded(filled("LA", (0, 0))), WHITE),
    "premultiplied": (filled("La", (0, 127)), GREY),
    "palette key": (encoded(filled("P", 0), transparency=0), WHITE),
    "colour key": (encoded(filled("RGB", (1, 2, 3)), transparency=(1, 2, 3)), WHITE),
    "16-bit grey key": (encoded(filled("I;16", 300), transparency=300), WHITE),
    "2-bit grey key": (png(1, 1, 2, 0, b"\x40", b"\0\1"), WHITE),
    "16-bit colour key": (png(1, 1, 16, 2, b"\x10\x20" * 3, b"\x10\x20" * 3), WHITE),
}


@pytest.mark.parametrize("kind", SHOWN_AS)
def test_colours_are_what_a_viewer_shows_on_white(kind):
    source, colour = SHOWN_AS[kind]
    image = load_image(source)
    assert image.mode == "RGB" and image.getpixel((0, 0)) == colour


def grey_ink_profile():
    """An ICC profile of a press that prints middle grey (L* 53.7) with any ink, and black with all four."""
    curve = bytes(range(256))
    matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = bytes([255, 128, 128] + [137, 128, 128] * 14 + [0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + curve * 4 + corners + curve * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x0210_0000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
@pytest.mark.parametrize(("ink", "colour"), [((255, 0, 0, 0), GREY), ((0, 0, 0, 0), WHITE)])
def test_cmyk_goes_through_its_profile(format, ink, colour):
    data = encoded(filled("CMYK", ink), format, icc_profile=grey_ink_profile())
    for source in (data, Image.open(io.BytesIO(data))):
        assert load_image(source).getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 1)])
def test_tiny_and_narrow(size):
    assert load_image(encoded(Image.new("RGB", size), "JPEG"), min_side=224).size == size


def test_reduced_decoding_keeps_both_sides_large_enough():
    assert load_image(encoded(Image.new("RGB", (1600, 900)), "JPEG"), min_side=224).size == (400, 225)


def test_arrays_and_tensors():
    tensor = torch.from_numpy(PIXELS)
    channels_first = tensor.permute(2, 0, 1)
    for source in (PIXELS, PIXELS / 255, PIXELS.astype(int), tensor, channels_first, channels_first / 255):
        assert np.array_equal(load_image(source), PIXELS)
    assert load_image(PIXELS[:3, :, 0]).size == (64, 3)
    with pytest.raises(ModalignError, match="floats in 0..1"):
        load_image(PIXELS / 64 - 2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
@pytest.mark.parametrize("min_side", [None, 1])
def test_truncation_is_found(tmp_path, format, min_side):
    data = encoded(Image.fromarray(PIXELS), format)
    with pytest.raises(ModalignError, match="cut.img"):
        load_image(write(tmp_path / "cut.img", data[: len(data) * 3 // 4]), min_side)


@pytest.mark.parametrize("content", [b"", b"<html>404</html>", b"%!PS-Adobe-3.0\n%%BoundingBox: 0 0 1 1\n"])
def test_not_a_picture(tmp_path, content):
    with pytest.raises(ModalignError, match="a.jpg is not a picture"):
        load_image(write(tmp_path / "a.jpg", content))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ModalignError, match="more than the limit"):
        load_image(png(side, side, 8, 2))


def test_modality_by_suffix():
    assert [modality_of(name) for name in ("a.JPG", "a.m4a", "a.txt", "jpg")] == [
        "image",
        "audio",
        None,
        None,
    ]
