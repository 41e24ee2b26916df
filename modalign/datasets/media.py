"""A picture, sound or other input, wherever it is kept, and the hash of its content."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

import hashlib
import io
import os
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import ExifTags, Image

from modalign.errors import ModalignError

if TYPE_CHECKING:
    import numpy as np

COARSEST_FILE_CLOCK_SECONDS = 2  # FAT's.
_URL_STARTS = ("http://", "https://", "s3://", "gs://")


class FileStatus(NamedTuple):
    """It changes whenever the file may have: a program can set the mtime back, but not the ctime."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


def file_status(path: str | Path) -> FileStatus | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError, ValueError:
        return None
    return FileStatus(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def changed_while_read(name: str) -> ModalignError:
    return ModalignError(
        f"{name} changed after it was listed. Other finished work is kept; run the same command again."
    )


class Media(ABC):
    """One input. `name` is for messages; `open` gives what an encoder takes, and is thread-safe."""

    modality: str | None = None  # Set by kinds that can hold only one.

    def __init__(self, name: str) -> None:
        self.name = name
        self._digest: str | None = None

    @abstractmethod
    def open(self) -> Any:
        """A `Path`, bytes, or the user's own object."""

    @property
    def digest(self) -> str:
        """The SHA-256 of the content, in hex. A file and its bytes have the same one."""
        if self._digest is None:
            self.open_unchanged()
        return str(self._digest)

    def open_unchanged(self) -> Any:
        """`open`, or an error if the content is no longer what `digest` stands for."""
        content = self.open()
        try:
            digest = _hash_content(content)
        except (OSError, TypeError) as error:
            raise ModalignError(f"{self.name} cannot be read: {error}") from error
        if self._digest not in (None, digest):
            raise changed_while_read(self.name)
        self._digest = digest
        return content

    def check_untouched(self) -> None:  # noqa: B027 (content that is in memory needs no check)
        """After using what `open_unchanged` gave: an error if it may have changed meanwhile."""

    def __repr__(self) -> str:
        return f"Media({self.name!r})"


class FileMedia(Media):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path.absolute()
        self._hashed_status: FileStatus | None = None
        self._had_settled = False

    def open(self) -> Path:
        try:
            mode = self.path.stat().st_mode
        except OSError, ValueError:
            raise ModalignError(f"{self.name} does not exist.") from None
        if not stat.S_ISREG(mode):  # Reading a pipe or a device may never end.
            raise ModalignError(f"{self.name} is not a file.")
        return self.path

    def open_unchanged(self) -> Path:
        status, now = file_status(self.path), time.time_ns()
        if status != self._hashed_status or not self._had_settled:
            super().open_unchanged()
            self._hashed_status = status
            # A second write within one tick of the file system's clock leaves the status as it was.
            times = (status.modified_ns, status.changed_ns) if status else (now,)
            self._had_settled = all(abs(now - at) > COARSEST_FILE_CLOCK_SECONDS * 1e9 for at in times)
        return self.open()

    def check_untouched(self) -> None:
        if file_status(self.path) != self._hashed_status:
            raise changed_while_read(self.name)
        self.open_unchanged()


class MemoryMedia(Media):
    def __init__(self, value: Any, name: str | None = None) -> None:
        super().__init__(name or f"<{type(value).__name__} in memory>")
        self.value = value

    def open(self) -> Any:
        return self.value


def is_stored_file(raw: Any) -> bool:
    """Whether this is Hugging Face's undecoded form of a file: `{"bytes": ..., "path": ...}`."""
    return isinstance(raw, Mapping) and bool(raw) and set(raw) <= {"bytes", "path"}


def is_url(name: str) -> bool:
    return name.lstrip().lower().startswith(_URL_STARTS)


def refuse_url(name: str) -> None:
    if is_url(name):
        raise ModalignError(f"{name} is a URL. Download the media first, and give their paths.")


def as_media(raw: Any) -> Media:
    """Wrap a path, bytes, an open binary file or an in-memory object. Nothing is decoded."""
    if isinstance(raw, Media):
        return raw
    if isinstance(raw, str | os.PathLike):
        return FileMedia(Path(os.path.expanduser(raw)))  # noqa: PTH111 (Path's raises on "~draft.jpg")
    if isinstance(raw, bytearray | memoryview):
        return MemoryMedia(bytes(raw))
    if isinstance(raw, io.IOBase):
        if raw.seekable():
            raw.seek(0)
        return MemoryMedia(raw.read())
    if is_stored_file(raw):
        return MemoryMedia(raw["bytes"], raw.get("path")) if raw.get("bytes") else as_media(raw.get("path"))
    return MemoryMedia(raw, getattr(raw, "filename", None) if isinstance(raw, Image.Image) else None)


def is_tensor(value: Any) -> bool:
    """Tell a torch tensor without importing torch."""
    return hasattr(value, "detach")


def as_array(value: Any) -> np.ndarray:
    import numpy as np

    if is_tensor(value):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # NumPy has no bfloat16.
        return value.numpy()
    return np.asarray(value)


def exif_orientation(image: Image.Image) -> Any:
    """None where there is none, or where the EXIF block is junk."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow's parser raises many types.
        return None


def split_clip(value: Any) -> tuple[Any, Any] | None:
    """`(samples, rate)`, if this is such a pair. scipy.io.wavfile and Gradio put the rate first."""
    if isinstance(value, tuple | list) and len(value) == 2 and is_number(value[0]) != is_number(value[1]):
        return (value[1], value[0]) if is_number(value[0]) else (value[0], value[1])
    return None


def is_number(value: Any) -> bool:
    """NumPy's and torch's scalars count too."""
    return isinstance(value, Real) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))


def _hash_content(content: Any) -> str:
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    digest = hashlib.sha256()
    for part in _parts(content):
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    """Everything about an in-memory object that can change what an encoder sees."""
    if isinstance(value, bytes):
        yield value
    elif value is None or isinstance(value, str | int | float | Path):
        yield ascii(value).encode()
    elif isinstance(value, Image.Image):
        yield value.tobytes()
        colours = value.getpalette(None), value.info.get("transparency"), value.info.get("icc_profile")
        yield repr((value.mode, value.size, exif_orientation(value), colours)).encode()
    elif isinstance(value, Mapping):
        yield from _parts([(key, value[key]) for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        yield b"sequence of %d" % len(value)
        for element in value:
            yield from _parts(element)
    else:
        array = as_array(value)
        if array.dtype.hasobject:
            raise TypeError("give a path, bytes, a PIL image, an array, or lists and dicts of these.")
        yield f"{array.dtype.str}{array.shape}".encode()
        yield array.tobytes()
