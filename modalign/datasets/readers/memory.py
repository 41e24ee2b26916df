"""Lists of tuples or dicts, data frames, and Hugging Face data sets (without importing `datasets`)."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from PIL import Image

from modalign.datasets.items import Item
from modalign.datasets.media import Media, as_media, is_stored_file
from modalign.datasets.modality import detect_modality, modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import PLAIN_TYPES, Columns, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.rows import Reading, Record, join_readings
from modalign.datasets.readers.tables import label_names, read_records, read_table
from modalign.datasets.split_names import PLAIN_NAMES, labels_of_names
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
    locate = Locator(None, options)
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
    entries = {f"entry {index}": entry for index, entry in enumerate(source)}
    records: list[Record] = []
    for place, entry in entries.items():
        if isinstance(entry, Item) and entry.conversations:
            records += [(place, {"conversation": one, "split": entry.split}) for one in entry.conversations]
        else:
            records.append(_record(place, entry))
    reading = read_records(LAYOUT, "The list", records, locate, options)
    for row in reading.rows:
        if isinstance(item := entries[row.place], Item):
            row.groups = item.groups
    return reading


def _read_splits(parts: Mapping[Any, Any], options: ReadOptions) -> Reading:
    labels = labels_of_names(map(str, parts))
    if not labels:
        raise ModalignError(f"A dict of data sets needs the keys train, val or test, not {list(parts)[:5]}.")
    readings = []
    for name, part in parts.items():
        if label := labels.get(str(name)):
            readings.append(read_objects(part, options).name_split(label, PLAIN_NAMES.get(str(name).lower())))
            for row in readings[-1].rows:
                row.place = f"{name} {row.place}"
    reading = join_readings(readings)
    reading.notes += [
        f"Left out {name!r}: it is not train, val or test." for name in parts if str(name) not in labels
    ]
    return reading


def _record(place: str, entry: Any) -> Record:
    if isinstance(entry, Mapping):
        return place, entry
    if isinstance(entry, Item):
        return place, {**entry.media, "caption": entry.captions, "split": entry.split}
    if isinstance(entry, list) and entry and all(isinstance(one, Mapping) and "role" in one for one in entry):
        return place, {"messages": entry}
    if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
        return place, "it is neither a dict nor a tuple of (media, captions) or (media, captions, split)."
    media, captions, *split = entry
    if fault := _tuple_fault(media, captions):
        return place, fault
    by_modality = isinstance(media, Mapping) and not is_stored_file(media) and "array" not in media
    cells = {**(media if by_modality else {"file": media}), "caption": captions}
    return place, {**cells, "split": split[0]} if split else cells


def _tuple_fault(media: Any, captions: Any) -> str | None:
    """Other pairs of things look like `(media, captions)`, and their second would be read as text."""
    use_a_dict = 'Give a dict that names each part: {"image": ..., "audio": ..., "caption": ...}.'
    if isinstance(media, Real) or (isinstance(captions, Real) and _is_samples(media)):
        return (
            "it may be a sound and its rate. Give ((samples, rate), caption), with the caption as a string."
        )
    texts = captions.tolist() if hasattr(captions, "tolist") else captions
    if (
        isinstance(texts, list | tuple)
        and texts
        and not any(isinstance(text, str | Mapping | None) for text in texts)
    ):
        return f"its second part is no text, where the captions belong. {use_a_dict}"
    if _are_files(captions if isinstance(captions, list | tuple) else [captions]):
        return f"its second part is a picture or sound, where the captions belong. {use_a_dict}"
    if isinstance(media, list | tuple) and len(media) > 1 and _are_files(media[:1]):
        return f"it has several pictures or sounds. {use_a_dict}"
    return None


def _is_samples(media: Any) -> bool:
    if isinstance(media, list):
        return bool(media) and isinstance(media[0], Real)
    return hasattr(media, "shape") and detect_modality(as_media(media)) == "audio"


def _are_files(values: Sequence[Any]) -> bool:
    """Whether these are media or their paths. A sentence may end in a file's name."""
    return bool(values) and all(
        isinstance(value, os.PathLike | bytes | Image.Image | Media)
        or (isinstance(value, str) and modality_of(value) and (" " not in value or os.path.isfile(value)))  # noqa: PTH113
        for value in values
    )


def _undecoded(feature: Any) -> Any:
    """Take the files' bytes, at any depth, so that they are decoded and hashed like any other file."""
    if hasattr(feature, "decode"):
        return dataclasses.replace(feature, decode=False)
    if hasattr(feature, "feature"):
        return dataclasses.replace(feature, feature=_undecoded(feature.feature))
    if isinstance(feature, dict):
        return {key: _undecoded(inner) for key, inner in feature.items()}
    return list(map(_undecoded, feature)) if isinstance(feature, list) else feature


def _dataset_records(dataset: Any, columns: Columns) -> Iterator[Record]:
    features = {
        name: feature
        for name, feature in dataset.features.items()
        if normalise(name) in columns.names or PLAIN_TYPES.match(str(getattr(feature, "pa_type", "")))
    }
    classes = {name: feature.names for name, feature in features.items() if hasattr(feature, "names")}
    dataset = dataset.select_columns(list(features)).with_format(None)
    for name, feature in features.items():
        if (undecoded := _undecoded(feature)) != feature:
            dataset = dataset.cast_column(name, undecoded)
    stored = [name for name, feature in features.items() if hasattr(feature, "decode")]
    # A streamed data set cannot be read again by row, so its media stay in memory.
    on_demand = {name: dataset.select_columns([name]) for name in stored if hasattr(dataset, "__len__")}
    for row, cells in enumerate(dataset):
        for column, single_column in on_demand.items():
            if cells[column] and cells[column].get("bytes"):
                name = cells[column].get("path") or f"the {column} in row {row}"
                cells[column] = DatasetMedia(name, single_column, row)
        yield f"row {row}", label_names(cells, classes)
