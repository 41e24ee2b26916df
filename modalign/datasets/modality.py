"""Whether something is a picture or a sound."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from modalign.datasets.media import Media

# Only these decoders see a stranger's file. Pillow's others include EPS, which runs Ghostscript.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI")

# Kinds that are not decoded count too, so that they get an error that says how to convert them.
_SUFFIXES = {
    "image": "jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif jp2 ppm pgm pbm pnm qoi heic heif",
    "audio": "wav wave flac mp3 ogg oga opus aif aiff aifc au caf w64 rf64 sph m4a aac wma amr",
}
_MODALITY_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
MAX_CHANNELS_OF_BARE_ARRAY = 8


def modality_of(path: str | os.PathLike[str]) -> str | None:
    """The modality that a file's suffix stands for: "image", "audio" or None."""
    _, dot, suffix = os.fspath(path).rpartition(".")
    return _MODALITY_OF_SUFFIX.get(suffix.lower()) if dot else None


def detect_modality(media: Media) -> str:
    """For media that no column name explains: go by the suffix, or else by the content."""
    return media.modality or modality_of(media.name) or ("image" if _is_picture(media.open()) else "audio")


def open_picture(content: Path | bytes) -> Image.Image:
    """Read the header, with the allowed decoders alone."""
    Image.init()
    formats = [name for name in IMAGE_FORMATS if name in Image.OPEN]
    return Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=formats)


def _is_picture(content: Any) -> bool:
    if isinstance(content, Path | bytes):
        try:
            open_picture(content).close()
        except UnidentifiedImageError:
            return False
        except Exception:  # A broken picture. Decoding it will say what is wrong.
            return True
        return True
    if isinstance(content, tuple | list | Mapping):
        return False
    shape = getattr(content, "shape", None)
    if shape is None:
        return True
    return len(shape) > 2 or (len(shape) == 2 and min(shape) > MAX_CHANNELS_OF_BARE_ARRAY)
