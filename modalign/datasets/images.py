"""Pictures in any form, as a viewer shows them: upright, 8-bit RGB, on white."""

import io
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError

from modalign.datasets.limits import MAX_PIXELS
from modalign.datasets.media import as_array, as_media, is_tensor
from modalign.datasets.modality import open_picture
from modalign.errors import ModalignError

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


def load_image(source: Any, min_side: int | None = None) -> Image.Image:
    """Decode a path, bytes, PIL image, array or tensor (HWC or CHW; integers, or floats in 0..1).

    With `min_side`, a JPEG may be decoded at a half, a quarter or an eighth of its size, which is
    several times faster, as long as both sides keep at least that many pixels.
    """
    media = as_media(source)
    content = media.open()
    try:
        if isinstance(content, Path | bytes):
            return _decode(content, min_side)
        return _as_shown(content if isinstance(content, Image.Image) else _from_array(content))
    except UnidentifiedImageError:
        raise ModalignError(
            f"{media.name} is not a picture in a format that can be read. If it is one (HEIC, SVG, RAW), "
            "convert it to JPEG or PNG, for example with: magick INPUT OUTPUT.jpg"
        ) from None
    except Image.DecompressionBombError:
        raise ModalignError(f"{media.name} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise ModalignError(f"{media.name} cannot be read as a picture: {error}") from error


def _decode(content: Path | bytes, min_side: int | None) -> Image.Image:
    with open_picture(content) as image:
        _check_size(*image.size)
        if min_side:
            image.draft(None, (min_side, min_side))
        return _as_shown(image)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if width * height == 0:
        raise ValueError("it has no pixels.")


def _as_shown(image: Image.Image) -> Image.Image:
    _check_size(*image.size)
    _rescale_colour_key(image)
    image.load()
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on many cameras' odd tags.
    turn = _TURN_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))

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
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for "transparent"."""
    tiles = getattr(image, "tile", None)
    if image.format != "PNG" or not tiles or "transparency" not in image.info:
        return
    stored_as, key = tiles[0][3], image.info["transparency"]
    if stored_as in ("L;2", "L;4"):
        image.info["transparency"] = key * 255 // (3 if stored_as == "L;2" else 15)
    elif stored_as == "RGB;16B":
        image.info["transparency"] = tuple(channel >> 8 for channel in key)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, where `convert` would clip all but the darkest values to white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        white = 65_535.0
    else:  # 32-bit integers and floats state no range: take the smallest usual one that fits.
        peak = float(values.max())
        usual = (1, 255, 65_535) if image.mode == "F" else (255, 65_535)
        white = next((top for top in usual if peak <= top * (1 + _FLOAT_OVERSHOOT)), peak)
    grey = (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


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
        white = 1 if pixels.dtype.kind in "bf" else 65_535 if pixels.dtype == np.uint16 else 255
        slack = _FLOAT_OVERSHOOT if pixels.dtype.kind == "f" else 0
        low, high = float(pixels.min()), float(pixels.max())
        if not -slack <= low <= high <= white + slack:
            raise ValueError(
                f"its values run from {low:g} to {high:g}. Give floats in 0..1 or integers in 0..255, "
                "before any normalisation."
            )
        pixels = (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
