"""WebDataset tar shards. Members are found by offset and read on demand; nothing is unpickled."""

import functools
import gzip
import os
import re
import shutil
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from modalign.datasets.limits import MAX_MEMBER_BYTES, MAX_TEXT_MEMBER_BYTES
from modalign.datasets.media import FileMedia, Media
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import (
    CAPTION_NAMES,
    FILE_NAMES,
    MEDIA_NAMES,
    SEVERAL_MEDIA,
    chosen_media_columns,
    normalise,
)
from modalign.datasets.readers.json_files import parse_json
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.rows import Reading, Record
from modalign.datasets.readers.tables import read_records
from modalign.datasets.readers.text import GZIP_ERRORS, decode_text, numbered_lines
from modalign.datasets.split_names import is_split_column
from modalign.errors import ModalignError
from modalign.storage import cache_root

GZIPPED_SUFFIXES = (".tar.gz", ".tgz")
_METADATA_MEMBER = re.compile(r"__[^/]*__($|/)")
_PATH_FIELDS = {*FILE_NAMES, *MEDIA_NAMES["image"], *MEDIA_NAMES["audio"]}
_scratch_lock = threading.Lock()


class ShardMember(Media):
    def __init__(self, shard: Path, modified: int, member: tarfile.TarInfo) -> None:
        super().__init__(f"{shard.name}/{member.name}")
        self.shard, self.modified, self.offset, self.size = shard, modified, member.offset_data, member.size

    def open(self, limit: int = MAX_MEMBER_BYTES) -> bytes:
        if self.size > limit:
            raise ModalignError(f"{self.name} is larger than the limit of {limit:,} bytes.")
        if _is_gzipped(self.shard):
            with _scratch_lock:
                start = _unzip(self.shard, self.modified, os.getpid())[self.offset]
                scratch = _scratch_file(os.getpid())
                scratch.seek(start)
                return scratch.read(self.size)
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def text(self, encoding: str) -> str:
        return decode_text(self.open(MAX_TEXT_MEMBER_BYTES), self.name, encoding)


def _is_gzipped(shard: Path) -> bool:
    return shard.name.lower().endswith(GZIPPED_SUFFIXES)


@functools.cache
def _scratch_file(process: int) -> IO[bytes]:
    """It has no name, so it goes however the process ends. Not in /tmp, which is often memory."""
    cache_root().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_root())


@functools.cache
def _unzip(shard: Path, modified: int, process: int) -> dict[int, int]:
    """Gzip cannot be read by offset. Copy the members to the scratch file, and map their offsets there."""
    scratch, offsets = _scratch_file(process), {}
    for archive, member in _members(shard):
        if member.isreg() and member.size <= MAX_MEMBER_BYTES and (content := archive.extractfile(member)):
            offsets[member.offset_data] = scratch.seek(0, os.SEEK_END)
            shutil.copyfileobj(content, scratch)
    return offsets


class _BoundedHeader(tarfile.TarInfo):
    """tarfile reads a long-name or PAX header whole, at whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (not self.isreg() and self.size > MAX_TEXT_MEMBER_BYTES):
            raise tarfile.ReadError(f"a header is past the limit of {MAX_TEXT_MEMBER_BYTES:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _MembersOnly(Locator):
    def _as_written(self, written: str) -> FileMedia:
        raise ModalignError(f"it names the file {written}, but only a shard's members are read.")


def read_shard(path: Path, options: ReadOptions) -> Reading:
    records: list[Record] = []
    samples = _samples(path)
    has_text_members = any("txt" in members for _, members in samples)
    for key, members in samples:
        place = f"{path.name} sample {key}"
        try:
            records.append((place, _cells(members, options)))
        except ValueError as error:
            records.append((place, str(error)))
    reading = read_records(
        "WebDataset shards", str(path), records, _MembersOnly(None, options), options, may_infer_media=False
    )
    if has_text_members and not options.caption_column:
        reading.columns["caption"] = "txt"
    if has_text_members and len(reading.rows) > len(records):
        reading.notes.append("Each line of a text member is taken as one caption.")
    return reading


def _samples(path: Path) -> list[tuple[str, dict[str, ShardMember]]]:
    """Group members as webdataset does: the key ends at the base name's first dot, and a field follows."""
    shard, modified = path.absolute(), path.stat().st_mtime_ns
    samples = []
    by_key: dict[str, dict[str, ShardMember]] = {}
    for _, member in _members(path):
        folder, slash, base = member.name.rpartition("/")
        stem, _, field = base.partition(".")
        if member.isreg() and stem and field and not _METADATA_MEMBER.match(member.name):
            key, field = folder + slash + stem, field.lower()
            if key not in by_key or field in by_key[key]:
                by_key[key] = {}
                samples.append((key, by_key[key]))
            by_key[key][field] = ShardMember(shard, modified, member)
    return samples


def _members(path: Path) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    gzipped = _is_gzipped(path)
    try:
        with (
            gzip.open(path) if gzipped else path.open("rb") as file,
            tarfile.open(fileobj=file, mode="r:", tarinfo=_BoundedHeader) as archive,
        ):
            for member in archive:
                if member.issparse() or member.size < 0:
                    raise tarfile.ReadError(f"{member.name!r} is not stored whole")
                yield archive, member
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile would stop in silence.
                raise tarfile.ReadError("it is truncated")
            if gzipped:
                file.read(tarfile.RECORDSIZE)  # Reaching the end checks gzip's checksum.
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, *GZIP_ERRORS) as error:
        if gzipped:
            raise ModalignError(f"{path} is not a whole, gzipped tar file: {error}.") from None
        raise ModalignError(
            f"{path} is not a whole, uncompressed tar file: {error}. "
            "If it is gzipped, end its name in .tar.gz."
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
            hidden |= {
                name
                for name in map(normalise, document)
                for many in SEVERAL_MEDIA.values()
                if many.fullmatch(name)
            }
            cells = {key: value for key, value in document.items() if normalise(key) not in hidden}

    for field, member in members.items():
        modality = modality_of(f".{field}")
        if field in (*CAPTION_NAMES, options.caption_column):
            cells[field] = [line for _, line in numbered_lines(member.text(options.encoding))]
        elif is_split_column(field) or field in (options.split_column, options.group_column):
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
