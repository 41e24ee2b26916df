"""Parquet, with media as paths or embedded. Embedded media are read on demand, a row group at a time."""

import functools
import json
import operator
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modalign.datasets.media import Media, as_media, is_number, is_stored_file
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import PLAIN_TYPES, Columns, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.rows import Reading, Record
from modalign.datasets.readers.tables import label_names, read_table
from modalign.errors import ModalignError, import_extra

BATCH_ROWS = 64
CACHED_ROW_GROUPS = 4
_row_group_lock = threading.Lock()


class ParquetMedia(Media):
    def __init__(self, name: str, path: Path, modified: int, group: int, column: str, *at: int) -> None:
        super().__init__(name)
        self.group_key = path, modified, group, column
        self.at = at  # The row, and the position if the cell is a list.

    def open(self) -> Any:
        with _row_group_lock:  # Threads that want one group wait for it, instead of each reading it.
            values = _read_group(*self.group_key)
        return as_media(functools.reduce(operator.getitem, self.at, values).as_py()).open()


@functools.lru_cache(maxsize=CACHED_ROW_GROUPS)
def _read_group(path: Path, modified: int, group: int, column: str) -> Any:
    """`modified` is only part of the cache key, so that a rewritten file is read again."""
    with import_extra("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        return file.read_row_group(group, columns=[column]).column(0)


def read_parquet(path: Path, options: ReadOptions) -> Reading:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            columns = find_columns(file.schema_arrow.names, str(path), options)
            return read_table("Parquet", _records(file, path, columns), columns, Locator(path, options))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ModalignError(f"{path} cannot be read as Parquet: {error}") from error


def _records(file: Any, path: Path, columns: Columns) -> Iterator[Record]:
    # Any column of plain values may turn out to hold ids or splits.
    wanted = [
        field.name
        for field in file.schema_arrow
        if normalise(field.name) in columns.names or PLAIN_TYPES.match(str(field.type))
    ]
    media_columns = [name for name in wanted if normalise(name) in columns.media_names]
    classes = _class_names(file.schema_arrow.metadata or {})
    absolute, modified = path.absolute(), path.stat().st_mtime_ns

    def on_demand(value: Any, place: str, group: int, column: str, *at: int) -> Any:
        if columns.dialogue and isinstance(value, list) and not any(map(is_number, value[:1])):
            return [on_demand(one, place, group, column, *at, index) for index, one in enumerate(value)]
        stored = is_stored_file(value)
        if isinstance(value.get("bytes") if stored else value, str | None):
            return value
        name = (stored and value.get("path")) or f"the {column} in {place}"
        return ParquetMedia(name, absolute, modified, group, column, *at)

    number = 0
    for group in range(file.num_row_groups):
        batches = file.iter_batches(BATCH_ROWS, row_groups=[group], columns=wanted)
        for row, cells in enumerate(cells for batch in batches for cells in batch.to_pylist()):
            number += 1
            place = f"{path.name} row {number}"
            for column in media_columns:
                cells[column] = on_demand(cells[column], place, group, column, row)
            yield place, label_names(cells, classes)


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face stores class labels as numbers, and their names in the schema."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {column: list(feature["names"]) for column, feature in features.items() if "names" in feature}
    except KeyError, TypeError, AttributeError, ValueError, RecursionError:
        return {}
