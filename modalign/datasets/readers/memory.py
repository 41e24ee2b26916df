"""Lists of tuples or dicts, data frames, and Hugging Face data sets (without importing `datasets`)."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from modalign.datasets.items import SPLIT_OF_NAME, Item
from modalign.datasets.media import Media, as_media, is_stored_file
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import Columns, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.records import Record, label_names, read_records, read_table
from modalign.datasets.readers.rows import Reading, join_readings
from modalign.errors import ModalignError

LAYOUT = "Python objects"


class DatasetMedia(Media):
    """One cell of a Hugging Face data set, which stays in that data set's memory-mapped files."""

    def __init__(self, name: str, single_column: Any, row: int) -> None:
        super().__init__(name)
        self.single_column, self.row = single_column, row

    def open(self) -> Any:
        (value,) = self.single_column[self.row].values()
        return as_media(value).open()


def read_objects(source: Any, options: ReadOptions) -> Reading:
    if isinstance(source, Mapping):
        return _read_splits(source, options)
    locate = Locator(Path(), options)
    if hasattr(source, "cast_column") and source.features:
        columns = find_columns(source.features, "The data set", options)
        return read_table("Hugging Face data set", _dataset_records(source, columns), columns, locate)
    if hasattr(source, "iterrows"):
        source = source.to_dict("records")
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise ModalignError(
            f"Pairs cannot be read from {type(source).__name__}. Give a path, a list of (media, caption) "
            "tuples or of dicts, or a Hugging Face data set."
        )
    records = [_record(f"entry {index}", entry) for index, entry in enumerate(source)]
    return read_records(LAYOUT, "The list", records, locate, options)


def _read_splits(parts: Mapping[Any, Any], options: ReadOptions) -> Reading:
    splits = {name: SPLIT_OF_NAME.get(str(name).lower()) for name in parts}
    if not any(splits.values()):
        raise ModalignError(f"A dict of data sets needs the keys train, val or test, not {list(parts)[:5]}.")
    readings = [
        (str(name), read_objects(parts[name], options), splits[name]) for name in parts if splits[name]
    ]
    for name, part, _ in readings:
        for row in part.rows:
            row.place = f"{name} {row.place}"
    reading = join_readings([(part, split) for _, part, split in readings])
    reading.notes += [
        f"Left out {name!r}: it is not train, val or test." for name in parts if not splits[name]
    ]
    return reading


def _record(place: str, entry: Any) -> Record:
    if isinstance(entry, Mapping):
        return place, entry
    if isinstance(entry, Item):
        return place, {**entry.media, "caption": entry.captions, "split": entry.split}
    if isinstance(entry, tuple | list) and len(entry) in (2, 3):
        media, *rest = entry
        by_modality = isinstance(media, Mapping) and not is_stored_file(media) and "array" not in media
        return place, {**(media if by_modality else {"file": media}), **dict(zip(("caption", "split"), rest))}  # noqa: B905
    return place, "it is neither a dict nor a tuple of (media, captions) or (media, captions, split)."


def _dataset_records(dataset: Any, columns: Columns) -> Iterator[Record]:
    features = {
        name: feature for name, feature in dataset.features.items() if normalise(name) in columns.names
    }
    classes = {name: feature.names for name, feature in features.items() if hasattr(feature, "names")}
    dataset = dataset.select_columns(list(features)).with_format(None)
    stored = [name for name, feature in features.items() if hasattr(feature, "decode")]
    for name in stored:  # Take the files' bytes, so that they are decoded and hashed like any other file.
        dataset = dataset.cast_column(name, dataclasses.replace(features[name], decode=False))
    # A streamed data set cannot be read again by row, so its media stay in memory.
    on_demand = {name: dataset.select_columns([name]) for name in stored if hasattr(dataset, "__len__")}
    for row, cells in enumerate(dataset):
        for column, single_column in on_demand.items():
            if cells[column] and cells[column].get("bytes"):
                name = cells[column].get("path") or f"the {column} in row {row}"
                cells[column] = DatasetMedia(name, single_column, row)
        yield f"row {row}", label_names(cells, classes)
