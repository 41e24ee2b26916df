"""From a table's records to rows, whatever the table was stored in."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from modalign.datasets.items import canonical_split
from modalign.datasets.media import Media, as_media, is_stored_file
from modalign.datasets.modality import detect_modality, modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import CAPTION_NAMES, Columns, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.rows import Reading, Row
from modalign.errors import ModalignError

# A place for messages, and the cells by column name or else why they could not be read.
Record = tuple[str, Mapping[Any, Any] | str]


def read_records(
    layout: str, source: str, records: Sequence[Record], locate: Locator, options: ReadOptions
) -> Reading:
    """Read records that bring their own keys, as JSON objects and dicts do."""
    header = {key: None for _, cells in records if not isinstance(cells, str) for key in cells}
    if not header and records and isinstance(records[0][1], str):
        raise ModalignError(f"{records[0][0]}: {records[0][1]}")
    if not records:
        return Reading(layout)
    return read_table(layout, records, find_columns(header, source, options), locate)


def read_table(layout: str, records: Iterable[Record], columns: Columns, locate: Locator) -> Reading:
    reading = Reading(layout, notes=list(columns.notes))
    for place, cells in records:
        if isinstance(cells, str):
            reading.rows.append(Row(place, problem=cells))
            continue
        cells = {normalise(key): value for key, value in cells.items()}
        try:
            media, split = _media(cells, columns, locate), _split(cells.get(columns.split))
            reading.rows += [Row(place, media, caption, split) for caption in _captions(cells, columns)]
        except ModalignError as error:
            reading.rows.append(Row(place, problem=str(error)))
    return reading


def label_names(cells: dict[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Put the name of each numbered class in its place. Hugging Face marks "no label" with -1."""
    for column, names in classes.items():
        if isinstance(label := cells.get(column), int):
            cells[column] = names[label] if 0 <= label < len(names) else None
    return cells


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for "none".


def _split(value: Any) -> str | None:
    return None if _is_blank(value) else canonical_split(str(value))


def _media(cells: Mapping[str, Any], columns: Columns, locate: Locator) -> dict[str, Media]:
    media = {
        modality: _one_media(cells[column], locate)
        for modality, column in columns.media.items()
        if not _is_blank(cells.get(column))
    }
    if columns.file and not _is_blank(value := cells.get(columns.file)):
        if not media:
            file = _one_media(value, locate)
            media[detect_modality(file)] = file
        # Beside other media, this column often only repeats their name.
        elif isinstance(value, str) and (modality := modality_of(value.strip())) and modality not in media:
            media[modality] = locate(value)
    return media


def _one_media(value: Any, locate: Locator) -> Media:
    if is_stored_file(value) and not value.get("bytes"):
        value = value.get("path")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    return locate(os.fspath(value)) if isinstance(value, str | os.PathLike) else as_media(value)


def _captions(cells: Mapping[str, Any], columns: Columns) -> list[str]:
    # An item may have fewer captions than there are numbered columns.
    values = [cells[column] for column in columns.captions if not _is_blank(cells.get(column))]
    return list(_texts(values)) or [""]


def _texts(value: Any) -> Iterator[str]:
    if _is_blank(value):
        yield ""
    elif isinstance(value, Mapping):
        key = next((key for key in ("raw", *CAPTION_NAMES) if key in value), None)
        if key is None:
            raise ModalignError(f"the caption is an object with the keys {list(value)}, not text.")
        yield from _texts(value[key])
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _texts(element)
    elif hasattr(value, "tolist"):
        yield from _texts(value.tolist())
    elif isinstance(value, bool):
        yield str(value).lower()
    elif isinstance(value, str | int | float):
        yield str(value)
    else:
        raise ModalignError(f"the caption is of type {type(value).__name__}, not text.")
