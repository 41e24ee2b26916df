"""Whether something is a picture or a sound, and whether it is one input or several."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import UnidentifiedImageError

from modalign.datasets.images import open_picture
from modalign.datasets.limits import MAX_ARRAY_CHANNELS
from modalign.datasets.media import Media, is_number, split_clip

# Kinds that are not decoded count too, so that they get an error that says how to convert them.
_SUFFIXES = {
    "image": "jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif heic heif hif "
    "jp2 ppm pgm pbm pnm qoi",
    "audio": "wav wave flac mp3 ogg oga opus aif aiff aifc au caf w64 rf64 sph m4a m4b mka weba aac wma amr",
}
_MODALITY_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_ITERABLE_SINGLES = str | bytes | bytearray | memoryview | io.IOBase | Mapping
_MAX_RECORDER_CHANNELS = 64


def modality_of(path: str | os.PathLike[str]) -> str | None:
    """The modality that a file's suffix stands for: "image", "audio" or None."""
    _, dot, suffix = os.fspath(path).rpartition(".")
    return _MODALITY_OF_SUFFIX.get(suffix.lower()) if dot else None


def detect_modality(media: Media) -> str:
    """For media that no column name explains: go by the suffix, or else by the content."""
    return media.modality or modality_of(media.name) or ("image" if _is_picture(media.open()) else "audio")


def as_list(raws: Any, modality: str = "") -> list[Any]:
    """Tell one input from a collection of them: a bare string is one item, not its characters."""
    if hasattr(raws, "shape") and hasattr(raws, "dtype"):
        return list(raws) if _is_batch(raws, modality) else [raws]
    if isinstance(raws, _ITERABLE_SINGLES) or not hasattr(raws, "__iter__"):
        return [raws]
    if split_clip(raws) and (isinstance(raws, tuple) or modality == "audio"):
        return [raws]
    items = list(raws)
    # What `tolist()` gives: a sample is no clip, and a row of pixels is no picture.
    shape = _list_shape(items)
    is_clip = modality == "audio" and (len(shape) == 1 or (len(shape) == 2 and shape[1] <= 2))
    is_picture = modality == "image" and (len(shape) == 2 or (len(shape) == 3 and min(shape[::2]) <= 4))
    return [items] if is_clip or is_picture else items


def _is_batch(array: Any, modality: str) -> bool:
    shape = array.shape
    if getattr(array.dtype, "kind", "f") in "OUST":  # Strings or other objects.
        return len(shape) > 0
    if modality == "audio" and len(shape) == 2:
        # A tall array is one clip with many channels, not thousands of clips of a few samples.
        return shape[0] > MAX_ARRAY_CHANNELS and shape[1] > _MAX_RECORDER_CHANNELS
    return (modality == "audio" and len(shape) > 2) or (modality == "image" and len(shape) == 4)


def _list_shape(value: Any) -> tuple[int, ...]:
    """The shape of nested lists of numbers, judged by their first elements; () for anything else."""
    shape = []
    while isinstance(value, list | tuple) and value and not split_clip(value):
        shape.append(len(value))
        value = value[0]
    return tuple(shape) if is_number(value) else ()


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
    return len(shape) > 2 or (len(shape) == 2 and min(shape) > MAX_ARRAY_CHANNELS)
