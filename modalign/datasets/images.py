"""Pictures in any form, as a viewer shows them: upright, 8-bit RGB, on white."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image, UnidentifiedImageError

from modalign.datasets.limits import MAX_PHOTO_PIXELS, MAX_PIXELS
from modalign.datasets.media import as_array, as_media, exif_orientation, is_tensor
from modalign.errors import ModalignError

if TYPE_CHECKING:
    import numpy as np

# Only these decoders see a stranger's file. Pillow's others include EPS, which runs Ghostscript.
IMAGE_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI")

_JPEG_START, _PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_CHANNEL_COUNTS = (1, 2, 3, 4)
_FLOAT_OVERSHOOT = 0.25  # Bicubic resizing leaves values a little outside 0..1.
_USUAL_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_WHITE_IS_ZERO = 0
_PIXEL_LIMIT_LOCK = threading.Lock()


def load_image(source: Any, min_side: int | None = None) -> Image.Image:
    """Decode a path, bytes, PIL image, array or tensor (HWC or CHW; integers, or floats in 0..1).

    With `min_side`, a JPEG may be decoded at a half, a quarter or an eighth of its size, which is
    several times faster, as long as both sides keep at least that many pixels.
    """
    media = as_media(source)
    content = media.open()
    try:
        if isinstance(content, Path | bytes):
            return _decode_despite_metadata(content, min_side)
        if not isinstance(content, Image.Image):
            return _as_shown(_from_array(content))
        _check_size(*content.size, content.format or "JPEG")  # With no format, it is already decoded.
        return _as_shown(content)
    except UnidentifiedImageError:
        raise ModalignError(
            f"{media.name} is not a picture in a format that can be read. If it is one (SVG, RAW), "
            "convert it to JPEG or PNG, for example with: magick INPUT OUTPUT.jpg"
        ) from None
    except Image.DecompressionBombError:
        raise ModalignError(
            f"{media.name} has more than the limit of {MAX_PIXELS:,} pixels "
            f"({MAX_PHOTO_PIXELS:,} for JPEG and HEIC)."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise ModalignError(f"{media.name} cannot be read as a picture: {error}") from error


def open_picture(content: Path | bytes) -> Image.Image:
    """Read the header, with the allowed decoders alone."""
    from PIL.JpegImagePlugin import JpegImageFile

    source = io.BytesIO(content) if isinstance(content, bytes) else content
    head = _head(content)
    if head.startswith(_JPEG_START):
        with _room_for_photos():
            return JpegImageFile(source)
    Image.init()
    try:
        return Image.open(source, formats=[name for name in IMAGE_FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        import pi_heif

        if not pi_heif.is_supported(head):
            raise
    return pi_heif.HeifImageFile(io.BytesIO(content) if isinstance(content, bytes) else content)


@contextmanager
def _room_for_photos() -> Iterator[None]:
    """Pillow refuses a phone's 200 megapixels, and its only setting for that is global."""
    with _PIXEL_LIMIT_LOCK:
        usual = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = usual and max(usual, MAX_PHOTO_PIXELS)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _head(content: Path | bytes) -> bytes:
    if isinstance(content, bytes):
        return content[:12]
    with content.open("rb") as file:
        return file.read(12)


def _decode_despite_metadata(content: Path | bytes, min_side: int | None) -> Image.Image:
    """Pillow gives up on metadata that is malformed or large, where a viewer shows the pixels."""
    try:
        return _decode(content, min_side)
    except Image.DecompressionBombError, MemoryError:
        raise
    except Exception:
        for stripped in _with_less_metadata(content):
            with suppress(OSError, ValueError, SyntaxError):
                return _decode(stripped, min_side)
        raise


def _decode(content: Path | bytes, min_side: int | None) -> Image.Image:
    with open_picture(content) as image:
        _check_size(*image.size, image.format)
        if image.format == "TIFF":  # Loading follows these pointers, and fails where they are junk.
            for pointer in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop):
                image.getexif().pop(pointer, None)
        if min_side:
            image.draft(None, (min_side, min_side))
        return _as_shown(image)


def _with_less_metadata(content: Path | bytes) -> Iterator[bytes]:
    """The file with no metadata but EXIF, which says which way is up, and then with none at all."""
    head = _head(content)
    is_avif = head[4:11] == b"ftypavi"
    if not (is_avif or head.startswith((_JPEG_START, _PNG_START))):
        return
    data = content if isinstance(content, bytes) else content.read_bytes()
    if is_avif:  # An item of an unknown type is skipped. The orientation is stored apart from it.
        yield data.replace(b"\0\0Exif", b"\0\0skip", 1)
        return
    parts = list(_png_chunks(data) if head.startswith(_PNG_START) else _jpeg_segments(data))
    for dropped in ({"metadata"}, {"metadata", "exif"}):
        if any(kind in dropped for kind, _ in parts):
            yield b"".join(part for kind, part in parts if kind not in dropped)


def _png_chunks(data: bytes) -> Iterator[tuple[str, bytes]]:
    start = len(_PNG_START)
    yield "pixels", data[:start]
    while (name := data[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(data[start : start + 4])
        is_needed = name[:1].isupper() or name == b"tRNS"
        yield "pixels" if is_needed else "exif" if name == b"eXIf" else "metadata", data[start:end]
        start = end
    yield "pixels", data[start:]


def _jpeg_segments(data: bytes) -> Iterator[tuple[str, bytes]]:
    start = 2
    yield "pixels", data[:start]
    while b"\xff\xc0" <= (marker := data[start : start + 2]) != b"\xff\xda":  # Until the first scan.
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment = data[start:end]
        # Of the application segments, only Adobe's bears on the pixels: it names their colour space.
        is_needed = not 0xE0 <= marker[1] <= 0xEF or segment.startswith(b"Adobe", 4)
        yield "pixels" if is_needed else "exif" if segment.startswith(b"Exif", 4) else "metadata", segment
        start = end
    yield "pixels", data[start:]


def _check_size(width: int, height: int, format: str | None = None) -> None:
    if width * height > (MAX_PHOTO_PIXELS if format in ("JPEG", "MPO", "HEIF") else MAX_PIXELS):
        raise Image.DecompressionBombError
    if width * height == 0:
        raise ValueError("it has no pixels.")


def _as_shown(image: Image.Image) -> Image.Image:
    _rescale_colour_key(image)
    image.load()
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on many cameras' odd tags.
    turn = _TURN_UPRIGHT.get(exif_orientation(image))

    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _apply_print_profile(image)
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        shown = Image.new("RGB", image.size, "white")
        shown.paste(layer, mask=layer)
    else:
        shown = image.convert("RGB")
    shown.info = {}  # Or a second pass would turn it again.
    return shown if turn is None else shown.transpose(turn)


def _rescale_colour_key(image: Image.Image) -> None:
    """Pillow scales a 16-bit PNG's pixels to 8 bits, but not the colour that stands for "transparent"."""
    tiles = getattr(image, "tile", None)
    if image.format == "PNG" and tiles and tiles[0][3] == "RGB;16B" and "transparency" in image.info:
        image.info["transparency"] = tuple(channel >> 8 for channel in image.info["transparency"])


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, where `convert` would clip all but the darkest values to white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    black, white = _grey_range(image, values)
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    grey = scaled.round().clip(0, 255).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey  # Pillow inverts only up to 8 bits.
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _grey_range(image: Image.Image, values: np.ndarray) -> tuple[float, float]:
    """The values that stand for black and for white."""
    low, peak = float(values.min()), float(values.max())
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # A TIFF may have 12 bits a sample, or say that its samples use only some of their 16.
        full_scale = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        for tag in (ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue):
            stated = tags.get(tag, (0,))[0]
            if isinstance(stated, int | float) and max(peak, 1) <= stated < full_scale:
                return 0, stated
        return 0, full_scale
    # Signed integers, 32-bit integers and floats state no range.
    if low < -_FLOAT_OVERSHOOT * abs(peak) and low < peak:
        return low, peak
    usual = _USUAL_WHITES if image.mode == "F" else _USUAL_WHITES[1:]
    return 0, next((white for white in usual if peak <= white * (1 + _FLOAT_OVERSHOOT)), peak)


def _apply_print_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    profile = io.BytesIO(image.info["icc_profile"])
    try:
        converted = ImageCms.profileToProfile(
            image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # Viewers ignore a broken profile too.
        return image
    return converted or image


def _from_array(value: Any) -> Image.Image:
    import numpy as np

    pixels = as_array(value)
    if pixels.dtype.kind not in "buif":
        raise TypeError("give a path, bytes, a PIL image, an array or a tensor.")
    # Where both ends could be the channels, each library's own convention decides.
    may_lead = pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS
    if may_lead and (is_tensor(value) or pixels.shape[2] not in _CHANNEL_COUNTS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS:
        raise ValueError(f"its shape {pixels.shape} is none of [H, W], [H, W, C] and [C, H, W].")
    _check_size(pixels.shape[1], pixels.shape[0])

    if pixels.dtype != np.uint8:
        white = 1 if pixels.dtype.kind in "bf" else 65_535 if pixels.dtype.str[1:] == "u2" else 255
        slack = _FLOAT_OVERSHOOT if pixels.dtype.kind == "f" else 0
        low, high = float(pixels.min()), float(pixels.max())
        if not -slack <= low <= high <= white + slack:
            raise ValueError(
                f"its values run from {low:g} to {high:g}. Give floats in 0..1 or integers in 0..255, "
                "before any normalisation."
            )
        if white > 255 and 0 < high < 2**12:
            raise ValueError(
                f"its 16-bit values reach only {high:g}: it may have 8, 10 or 12 bits, or be almost black. "
                "Divide it by the value that stands for white."
            )
        pixels = (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
