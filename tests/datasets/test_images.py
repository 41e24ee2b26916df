import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from modalign.datasets import as_media, load_image, modality_of
from modalign.datasets.modality import as_list, detect_modality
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


def tiff(bits, row, **tags):
    """Two grey pixels, in kinds of TIFF that Pillow does not write."""
    fields = {"ImageWidth": 2, "ImageLength": 1, "BitsPerSample": bits, "PhotometricInterpretation": 1}
    fields |= {"StripOffsets": 8, "StripByteCounts": len(row), **tags}
    entries = sorted((ExifTags.Base[name], 4, 1, value) for name, value in fields.items())
    directory = struct.pack("<H", len(entries)) + b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<I", 16) + row.ljust(8, b"\0") + directory + bytes(4)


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
    "12-bit TIFF": (tiff(12, b"\x80\x88\x08"), GREY),
    "12 bits stated in 16": (tiff(16, b"\x08\x08" * 2, MaxSampleValue=4_095), GREY),
    "10 bits stated in 16": (tiff(16, b"\x02\x02" * 2, SMaxSampleValue=1_023), GREY),
    "a stated maximum that is untrue": (tiff(16, b"\x80\x80" * 2, MaxSampleValue=255), GREY),
    "dark 16-bit TIFF": (tiff(16, b"\x08\x08" * 2), (8, 8, 8)),
    "16-bit TIFF, white is zero": (tiff(16, bytes(4), PhotometricInterpretation=0), WHITE),
    "signed TIFF": (tiff(16, struct.pack("<2h", -200, -1_000), SampleFormat=2), WHITE),
    "12 bits in 32": (encoded(filled("I", 2_056), "TIFF"), GREY),
    "12-bit PGM": (b"P5 1 1 4095 \x08\x08", GREY),
    "TIFF, EXIF pointer into nothing": (tiff(8, b"\x80\x80", ExifOffset=9_999), GREY),
    "TIFF, junk interoperability pointer": (tiff(8, b"\x80\x80", ExifInteroperabilityOffset=9), GREY),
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


@pytest.mark.parametrize(
    ("name", "size", "red_at"), [("turned.heic", (64, 96), (56, 8)), ("ten-bit.heic", (96, 64), (8, 8))]
)
def test_heic(name, size, red_at):
    """Synthetic: 96×64, red at the top left. The first is stored with a quarter turn to the right."""
    file = Path(__file__).parent / "heic" / name
    for source in (file, file.read_bytes()):
        image = load_image(source, min_side=1)
        assert image.size == size and image.getpixel(red_at) == pytest.approx((255, 0, 0), abs=12)
    assert detect_modality(as_media(file.read_bytes())) == "image"
    with pytest.raises(ModalignError, match="cannot be read as a picture"):
        load_image(file.read_bytes()[:-20])


def flat_jpeg(width, height):
    """Middle grey at any size. With optimised tables, each block is two zero bits."""
    small = encoded(Image.new("L", (8, 8), 128), "JPEG", optimize=True)
    size, scan = small.index(b"\xff\xc0") + 5, small.index(b"\xff\xda") + 10
    blocks = bytes(min(width * height // 256, 10**6))
    return small[:size] + struct.pack(">HH", height, width) + small[size + 4 : scan] + blocks + b"\xff\xd9"


@pytest.mark.filterwarnings("error")
def test_a_phones_200_megapixels_are_read_and_far_more_are_refused():
    usual_limit = Image.MAX_IMAGE_PIXELS
    image = load_image(flat_jpeg(16_320, 12_240), min_side=224)
    assert image.size == (2_040, 1_530) and image.getpixel((2_039, 1_529)) == GREY
    with pytest.raises(ModalignError, match="more than the limit"):
        load_image(flat_jpeg(60_000, 60_000), min_side=224)
    assert usual_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    "junk", [b"no byte order", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff", b"II+\0"]
)
def test_junk_exif_leaves_the_pixels_readable(format, junk):
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = "some camera"
    clean = encoded(Image.fromarray(PIXELS), format, exif=exif)
    block = exif.tobytes()[6:]
    data = clean.replace(block, junk.ljust(len(block), b"\xff"))
    assert data != clean and np.array_equal(load_image(data), load_image(clean))


def test_an_open_picture_with_junk_exif_is_read_and_hashed():
    opened = Image.open(io.BytesIO(encoded(Image.fromarray(PIXELS), exif=b"Exif\0\0no byte order")))
    assert as_media(opened).digest == as_media(Image.fromarray(PIXELS)).digest
    assert np.array_equal(load_image(opened), PIXELS)


def test_large_or_broken_metadata_costs_neither_pixels_nor_orientation():
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation] = 6
    notes.add_itxt("XML:com.adobe.xmp", "history " * 200_000, zip=True)
    for extra in ({"pnginfo": notes}, {"icc_profile": bytes(2**21)}):
        data = encoded(Image.fromarray(PIXELS), exif=exif, **extra)
        assert np.array_equal(load_image(data), np.rot90(PIXELS, -1))
        with pytest.raises(ModalignError, match="cannot be read"):
            load_image(data[:-2_000])
    jpeg = encoded(Image.fromarray(PIXELS), "JPEG", exif=exif)
    for marker, body in ((0xFFED, b"Photoshop 3.0\08BIM\4\4"), (0xFFE2, b"ICC_PROFILE\0"), (0xFFE0, b"JFIF")):
        data = jpeg[:2] + struct.pack(">HH", marker, len(body) + 2) + body + jpeg[2:]
        assert np.array_equal(load_image(data), load_image(jpeg))


def test_a_16_bit_array_that_may_have_fewer_bits_is_an_error():
    for order in "<>":
        assert np.array_equal(load_image((PIXELS.astype(int) * 257).astype(f"{order}u2")), PIXELS)
    for factor in (1, 16):
        with pytest.raises(ModalignError, match="8, 10 or 12 bits"):
            load_image(PIXELS.astype("uint16") * factor)


@pytest.mark.parametrize(
    ("raws", "modality", "count"),
    [
        (PIXELS.tolist(), "image", 1),
        (PIXELS[:, :, 0].tolist(), "image", 1),
        ([PIXELS.tolist()] * 2, "image", 2),
        ([PIXELS[:, :, 0]] * 3, "image", 3),
        ([0.0] * 100, "audio", 1),
        ([[0.0, 0.0]] * 100, "audio", 1),
        ([[0.0] * 100] * 3, "audio", 3),
        ([np.zeros(100), 16_000], "audio", 1),
        ((np.zeros(100), torch.tensor(16_000)), "audio", 1),
        ([(16_000, np.zeros(100))] * 2, "audio", 2),
        ([([0.0] * 100, 16_000)] * 2, "audio", 2),
        (np.zeros((16_000, 12)), "audio", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nested_lists_and_pairs_are_told_from_batches(raws, modality, count):
    assert len(as_list(raws, modality)) == count
