"""JSON Lines, COCO captions, Karpathy splits, and plain JSON lists of records."""

import json
import re
from pathlib import Path
from typing import Any

from modalign.datasets.limits import MAX_JSON_DEPTH
from modalign.datasets.messages import counted, examples
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import ANSWER_NAMES, NotACaptionFile
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.rows import Reading, Record
from modalign.datasets.readers.tables import read_records
from modalign.datasets.readers.text import numbered_lines
from modalign.datasets.split_names import labels_of_names
from modalign.errors import ModalignError

_COCO_FOLDER = re.compile(r"(?:train|val|test)\d{4}")


class WrittenNumber(float):
    """A JSON number that keeps its spelling, so that the caption 1.50 does not become "1.5"."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


def parse_json(text: str) -> Any:
    """Parse, or raise a ValueError that says what is wrong."""
    too_deep = f"it nests deeper than the limit of {MAX_JSON_DEPTH} levels"
    try:
        document = _DECODER.decode(text)
    except RecursionError:
        raise ValueError(too_deep) from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        level = [document]
        for _ in range(MAX_JSON_DEPTH):
            children = (node.values() if isinstance(node, dict) else node for node in level)
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise ValueError(too_deep)
    return document


def read_json(path: Path, text: str, options: ReadOptions) -> Reading:
    """The content decides between JSON and JSON Lines, since each is often saved under the other's suffix."""
    is_json = path.name.lower().endswith((".json", ".json.gz"))
    try:
        document = parse_json(text)
    except ValueError as error:
        several_values = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        if several_values or not is_json:
            return _read_lines(path, text, options)
        raise ModalignError(f"{path} is not valid JSON: {error}.") from None

    images = _objects(document, "images")
    if images and (annotations := _objects(document, "annotations")):
        return _read_coco(path, images, annotations, options)
    if images and "sentences" in images[0]:
        return _read_karpathy(path, images, options)
    if isinstance(document, dict) and any(map(modality_of, document)):
        records: list[Record] = [
            (
                f"{path.name} key {name!r}",
                {"file": name, **(cell if isinstance(cell, dict) else {"text": cell})},
            )
            for name, cell in document.items()
        ]
    else:
        entries = enumerate(_entries(path, document), 1)
        records = [_record(f"{path.name} entry {number}", entry) for number, entry in entries]
    layout = "JSON" if is_json else "JSON Lines"
    return read_records(layout, str(path), records, Locator(path, options), options)


def _objects(document: Any, key: str) -> list[dict[str, Any]]:
    """The list of objects under `key`, or an empty list if there is none."""
    value = document.get(key) if isinstance(document, dict) else None
    return value if isinstance(value, list) and all(isinstance(entry, dict) for entry in value) else []


def _entries(path: Path, document: Any) -> list[Any]:
    if isinstance(document, list) and any(isinstance(entry, dict) for entry in document):
        return document
    if not isinstance(document, dict):
        raise NotACaptionFile(f"{path} holds no list of objects with a picture or sound and a caption.")
    lists = [key for key in document if _objects(document, key)]
    if document and all(isinstance(value, dict) for value in document.values()):  # By id, as in GQA.
        return [{"id": key, **value} for key, value in document.items()]
    is_record = any(isinstance(value, str) and modality_of(value) for value in document.values())
    is_record |= any(key in ANSWER_NAMES or {"role", "from"} & {*document[key][0]} for key in lists)
    if is_record or not lists:
        return [document]
    if len(lists) > 1 and len(labels_of_names(lists)) == len(lists):
        return [{**entry, "split": key} for key in lists for entry in document[key]]
    if len(lists) > 1:
        raise NotACaptionFile(f"{path} holds several lists ({examples(lists)}). Save them as one list.")
    return document[lists[0]]


def _record(place: str, entry: Any) -> Record:
    return place, entry if isinstance(entry, dict) else "it is not a JSON object."


def _read_lines(path: Path, text: str, options: ReadOptions) -> Reading:
    records = []
    for number, line in numbered_lines(text):
        place = f"{path.name} line {number}"
        try:
            records.append(_record(place, parse_json(line.removeprefix("\ufeff"))))
        except ValueError as error:
            reason = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            records.append((place, f"it is not valid JSON: {reason}."))
    return read_records("JSON Lines", str(path), records, Locator(path, options), options)


def _read_coco(
    path: Path, images: list[dict[str, Any]], annotations: list[dict[str, Any]], options: ReadOptions
) -> Reading:
    by_id = {str(image.get("id")): image for image in images}
    if len(by_id) < len(images):
        raise ModalignError(f"{path} has images without an id, or two with the same one.")
    records: list[Record] = []
    for number, annotation in enumerate(annotations, 1):
        image_id = str(annotation.get("image_id"))
        cells = {**by_id[image_id], **annotation} if image_id in by_id else f"no image has the id {image_id}."
        records.append((f"{path.name} annotation {number}", cells))

    # The official archives unpack to annotations/captions_val2017.json and val2017/.
    bases = [path.parent, path.absolute().parent.parent]
    folders = [name for year in _COCO_FOLDER.findall(path.name) for name in (year, f"images/{year}")]
    also = [*(base / name for base in bases for name in folders), bases[1]]
    reading = read_records("COCO captions", str(path), records, Locator(path, options, also), options)
    if uncaptioned := by_id.keys() - {str(annotation.get("image_id")) for annotation in annotations}:
        reading.notes.append(f"Left out {counted(len(uncaptioned), 'image')} with no caption in {path.name}.")
    return reading


def _read_karpathy(path: Path, images: list[dict[str, Any]], options: ReadOptions) -> Reading:
    records: list[Record] = []
    for number, image in enumerate(images, 1):
        # Here "filepath" is only the folder.
        folder, name = image.pop("filepath", None), image.pop("filename", None)
        file = f"{folder}/{name}" if folder and name else name or folder
        records.append((f"{path.name} image {number}", {"image": file, **image}))
    locate = Locator(path, options, [path.absolute().parent.parent])
    return read_records("Karpathy splits", str(path), records, locate, options)
