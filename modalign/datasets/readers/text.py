"""A text file, gzipped or not, as a string and as lines."""

import gzip
import io
import zlib
from pathlib import Path

from modalign.datasets.limits import MAX_UNZIPPED_BYTES
from modalign.errors import ModalignError

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)


def decode_text(data: bytes, name: str, encoding: str) -> str:
    """Decode, less any byte-order mark, with every line ending as "\\n"."""
    try:
        return _unify_line_endings(data.decode(encoding).removeprefix("\ufeff"))
    except LookupError:
        raise ModalignError(f"--encoding {encoding} names no text encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = _unify_line_endings(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise ModalignError(
            f"{name} line {line} is not valid {encoding.upper()}. Save the file as UTF-8, or name its "
            "encoding with --encoding (Windows programs often write cp1252 or utf-16)."
        ) from None


def read_text(path: Path, encoding: str) -> str:
    data = _unzip(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    return decode_text(data, str(path), encoding)


def _unzip(path: Path) -> bytes:
    data = io.BytesIO()
    try:
        with gzip.open(path) as file:
            while block := file.read(2**20):
                if data.tell() + data.write(block) > MAX_UNZIPPED_BYTES:
                    raise ModalignError(
                        f"{path} unpacks to more than the limit of {MAX_UNZIPPED_BYTES:,} bytes."
                    )
    except GZIP_ERRORS as error:
        raise ModalignError(f"{path} is not a whole gzip file: {error}") from None
    return data.getvalue()


def _unify_line_endings(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank. Not `splitlines`, which also breaks at characters that captions hold."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
