"""WebDataset tar shards. Members are found by offset and read on demand; nothing is unpacked or unpickled."""

import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modalign.datasets.limits import MAX_MEMBER_BYTES, MAX_TEXT_MEMBER_BYTES
from modalign.datasets.media import Media
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import (
    CAPTION_NAMES,
    FILE_NAMES,
    MEDIA_NAMES,
    SPLIT_NAMES,
    chosen_media_columns,
    normalise,
)
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.records import Record, read_records
from modalign.datasets.readers.rows import Reading
from modalign.datasets.readers.text import decode_text, parse_json
from modalign.errors import ModalignError

_METADATA_MEMBER = re.compile(r"__[^/]*__($|/)")
_PATH_FIELDS = {*FILE_NAMES, *MEDIA_NAMES["image"], *MEDIA_NAMES["audio"]}


class ShardMember(Media):
    def __init__(self, shard: Path, member: tarfile.TarInfo) -> None:
        super().__init__(f"{shard.name}/{member.name}")
        self.shard, self.offset, self.size = shard, member.offset_data, member.size

    def open(self, limit: int = MAX_MEMBER_BYTES) -> bytes:
        if self.size > limit:
            raise ModalignError(f"{self.name} is larger than the limit of {limit:,} bytes.")
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def text(self, encoding: str) -> str:
        return decode_text(self.open(MAX_TEXT_MEMBER_BYTES), self.name, encoding)


class _BoundedHeader(tarfile.TarInfo):
    """tarfile reads a long-name or PAX header whole, at whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (not self.isreg() and self.size > MAX_TEXT_MEMBER_BYTES):
            raise tarfile.ReadError(f"a header is past the limit of {MAX_TEXT_MEMBER_BYTES:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def read_shard(path: Path, options: ReadOptions) -> Reading:
    records: list[Record] = []
    for key, members in _samples(path):
        place = f"{path.name} sample {key}"
        try:
            records.append((place, _cells(members, options)))
        except ValueError as error:
            records.append((place, str(error)))
    return read_records("WebDataset shards", str(path), records, Locator(path.parent, options), options)


def _samples(path: Path) -> list[tuple[str, dict[str, ShardMember]]]:
    """Group members as webdataset does: the key ends at the base name's first dot, and a field follows."""
    shard = path.absolute()
    samples = []
    by_key: dict[str, dict[str, ShardMember]] = {}
    for member in _members(path):
        folder, slash, base = member.name.rpartition("/")
        stem, _, field = base.partition(".")
        if member.isreg() and stem and field and not _METADATA_MEMBER.match(member.name):
            key, field = folder + slash + stem, field.lower()
            if key not in by_key or field in by_key[key]:
                by_key[key] = {}
                samples.append((key, by_key[key]))
            by_key[key][field] = ShardMember(shard, member)
    return samples


def _members(path: Path) -> Iterator[tarfile.TarInfo]:
    try:
        with (
            path.open("rb") as file,
            tarfile.open(fileobj=file, mode="r:", tarinfo=_BoundedHeader) as archive,
        ):
            for member in archive:
                if member.issparse() or member.size < 0:
                    raise tarfile.ReadError(f"{member.name!r} is not stored whole")
                yield member
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile would stop in silence.
                raise tarfile.ReadError("it is truncated")
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise ModalignError(
            f"{path} is not a whole, uncompressed tar file: {error}. If it is compressed, run gunzip on it."
        ) from None


def _cells(members: dict[str, ShardMember], options: ReadOptions) -> dict[str, Any]:
    """A sample as a record: the fields of its JSON member, then its other members by suffix."""
    chosen = chosen_media_columns(options)
    cells: dict[str, Any] = {}
    if "json" in members:
        try:
            document = parse_json(members["json"].text(options.encoding))
        except ValueError as error:
            raise ValueError(f"its JSON cannot be read: {error}") from None
        if isinstance(document, dict):
            # Paths in there describe the machine that wrote the shard. Only members are media.
            hidden = _PATH_FIELDS | {normalise(column) for column in chosen.values()}
            cells = {key: value for key, value in document.items() if normalise(key) not in hidden}

    text_fields = {*CAPTION_NAMES, *SPLIT_NAMES, options.caption_column, options.split_column}
    for field, member in members.items():
        modality = modality_of(f".{field}")
        if field in text_fields:
            cells[field] = member.text(options.encoding)
        elif modality is None or modality in chosen or field in chosen.values():
            cells[field] = member
        elif modality in cells:
            raise ValueError(f"it has several {modality} members. Pick a suffix with --{modality}-column.")
        else:
            cells[modality] = member
    if "txt" in cells and not options.caption_column:
        cells["caption"] = cells.pop("txt")
    return cells
