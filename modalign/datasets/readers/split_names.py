"""Splits that are given by the names of files and folders."""

import os
import re
from pathlib import Path

from modalign.datasets.items import SPLIT_OF_NAME
from modalign.datasets.media import FileMedia
from modalign.datasets.messages import examples
from modalign.datasets.readers.rows import Reading
from modalign.errors import ModalignError


def split_in_name(relative: Path) -> str | None:
    """The split in `train/metadata.csv`, `test-00001.parquet` or `captions_val2017.json`."""
    for part in reversed(relative.parts):
        splits = {SPLIT_OF_NAME[word] for word in re.findall("[a-z]+", part.lower()) if word in SPLIT_OF_NAME}
        if len(splits) == 1:
            return splits.pop()
    return None


def split_by_media_folders(reading: Reading) -> None:
    """Where nothing else names a split, media in `train/` and `test/` folders belong to those.

    Only folders below the one that holds all media count, so it does not matter where the data lies.
    """
    if any(row.split for row in reading.rows):
        return
    located = [
        (row, os.path.dirname(os.path.normpath(media.path)))  # noqa: PTH120 (faster than a Path)
        for row in reading.rows
        if isinstance(media := next(iter(row.media.values()), None), FileMedia)
    ]
    splits = _splits_of_folders(set(filter(os.path.isdir, {folder for _, folder in located})))
    for row, folder in located:
        row.split = splits.get(folder)
    if splits:
        reading.notes.append("The splits are taken from the names of the media's folders.")


def _splits_of_folders(folders: set[str]) -> dict[str, str]:
    parts = {folder: Path(folder).parts for folder in folders}
    shared = len(os.path.commonprefix(list(parts.values())))
    # "train2017" counts, and "train_station" does not.
    names = {
        folder: [SPLIT_OF_NAME.get(part.lower().rstrip("0123456789_-")) for part in path[shared:]]
        for folder, path in parts.items()
    }
    for level in zip(*names.values(), strict=False):
        if None not in level:
            return dict(zip(names, level, strict=True))
    # A lone "train" may be a class, and does no harm. A lone "test" must not be trained on.
    if held_out := sorted(folder for folder, splits in names.items() if {"val", "test"} & set(splits)):
        raise ModalignError(
            f"Some media lie in a folder named after a split ({examples(held_out)}), and others do not. "
            "Add a split column, put all of them in such folders, or rename that folder."
        )
    return {}
