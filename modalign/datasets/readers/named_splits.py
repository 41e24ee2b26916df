"""The splits that a source names: in a column, its files' names, split lists, or the media's folders.

What looks like a split and is not understood is an error, since carving over it would train on test rows.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

from modalign.datasets.audio import Segment
from modalign.datasets.media import FileMedia
from modalign.datasets.messages import counted, examples
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import normalise
from modalign.datasets.readers.delimited import FLICKR_LAYOUT
from modalign.datasets.readers.folders import CLASS_LAYOUT
from modalign.datasets.readers.locating import path_parts
from modalign.datasets.readers.rows import Reading, Row
from modalign.datasets.readers.text import numbered_lines, read_text
from modalign.datasets.split_names import (
    HELD_OUT,
    PLAIN_NAMES,
    TRAINED_ON,
    flag_label,
    is_split_column,
    labels_of_names,
    parse_name,
    splits_of_labels,
    unknown_split,
)
from modalign.errors import ModalignError

MAX_SPLIT_VALUES = 12
LISTED_PARTS = 3  # How much of a path's end is compared with a split list's line.
_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}
_PURPOSE_COLUMN = re.compile("usage|use|phase|stage|purpose|role|part|group|dataset|division")
# VQA-RAD marks its test rows only in the column phrase_type, as test_freeform and test_para.
_HELD_OUT_KIND = re.compile(r"(test|val|valid|eval)[_-][a-z]+|[a-z]+[_-](val|valid|eval)", re.IGNORECASE)
_FOLD_FOLDER = re.compile(r"(fold|split|partition|subset)[\W_]*(\d+|[a-z])", re.IGNORECASE)
_HELD_OUT_FOLDER = re.compile(
    r"unseen|query|gallery|probe|blind|challenge|benchmark|h[oe]ld.?back", re.IGNORECASE
)
_ALSO_SUBJECTS = {"train", "training", "development"}
_REMEDY = (
    "Name train, val and test in a column and give it as --split-column, "
    "or pass --split-column none to carve new splits."
)


def assign_splits(reading: Reading, options: ReadOptions) -> str | None:
    """Set each row's split to train, val, test or None, and say where the source names them."""
    chosen = normalise(options.split_column or "split")
    _record_version_1_splits(reading.rows, chosen)
    if options.ignores_splits:
        for row in reading.rows:
            row.split = None
        reading.columns.pop("split", None)
        return None

    doubts: list[str] = []
    sources = ["the names of the data's parts"] if any(row.split for row in reading.rows) else []
    columns = list(dict.fromkeys(column for row in reading.rows if row.caption for column in row.split_cells))
    column = _from_chosen_column(reading.rows, chosen)
    column = column or _from_other_column(reading, list(filter(is_split_column, columns)), doubts)
    if (
        not column
        and not sources
        and (other := _from_lists(reading, options) or _from_folders(reading, options, doubts))
    ):
        sources.append(other)
        for row in reading.rows:
            if row.conversation and not row.media:  # Text alone is in no list and no folder.
                row.split = "train"
    if not column and HELD_OUT.isdisjoint(row.split for row in reading.rows):
        column = _from_other_column(reading, columns, doubts)  # Its values alone may give it away.
    if column:
        reading.columns["split"] = reading.spellings[column]
        sources.insert(0, f"the column {reading.columns['split']!r}")

    labels = {row.split for row in reading.rows if row.split}
    if doubts and HELD_OUT.isdisjoint(labels):
        raise ModalignError(f"{doubts[0]} {_REMEDY}")

    meanings = splits_of_labels(labels)
    for row in reading.rows:
        if row.split and row.split not in meanings:
            row.problem = row.problem or unknown_split(row.split)
        elif labels and not row.split:  # A blank could hide a test item.
            row.problem = row.problem or "it names no split, though other rows do."
        row.split = meanings.get(row.split or "")
    if not sources:
        return None
    renamed = [f"{label} is {split}" for label, split in meanings.items() if label in labels - {split}]
    return " and ".join(sources) + (f" ({', '.join(renamed)})" if renamed else "")


def _values(rows: list[Row], column: str) -> set[str]:
    return {row.split_cells[column] for row in rows if column in row.split_cells}


def _labels_of_values(column: str, values: Collection[str]) -> dict[str, str]:
    """The values that name a split, in words or as the truth of a column such as `is_test`."""
    if (marked := flag_label(column)) and all(value.lower() in _TRUTH for value in values):
        unmarked = "train" if marked in HELD_OUT else "test"
        return {value: marked if _TRUTH[value.lower()] else unmarked for value in values}
    return labels_of_names(value for value in values if not modality_of(value))


def _from_chosen_column(rows: list[Row], column: str) -> str | None:
    labels = _labels_of_values(column, values := _values(rows, column))
    for row in rows:
        if (value := row.split_cells.get(column)) is not None:
            row.split = labels.get(value)
            row.problem = row.problem or (None if row.split else unknown_split(value))
    return column if values else None


def _judge_column(rows: list[Row], column: str) -> dict[str, str] | None:
    """The label of each value if the column names splits; nothing if it does not; None if it seems to."""
    values = _values(rows, column)
    labels = _labels_of_values(column, values)
    kinds = set(labels.values())
    holds_out = not HELD_OUT.isdisjoint(kinds)
    labelled = sum(row.split_cells.get(column) in labels for row in rows) / len(rows)

    if is_split_column(column):
        if len(labels) == len(values):
            return labels if holds_out else {}
        # "is_balanced_subset" picks no split, and a column of many sets holds subjects.
        has_few_values = 1 < len(values) <= MAX_SPLIT_VALUES and not column.startswith("is_")
        return None if holds_out or has_few_values else {}
    if len(values) > MAX_SPLIT_VALUES:  # Ids such as train_0042.
        return {}
    if not labels and sum(bool(_HELD_OUT_KIND.fullmatch(value)) for value in values) > 1:
        return None
    if holds_out and len(kinds) > 1 and labelled >= 0.5:
        # fastai's is_valid marks validation rows, and other tools' marks the usable ones.
        return labels if labelled == 1 and column not in ("valid", "is_valid") else None
    partly = (_PURPOSE_COLUMN.fullmatch(column) and labelled >= 0.5) or (flag_label(column) and holds_out)
    return None if partly and labelled < 1 else {}


def _from_other_column(reading: Reading, columns: list[str], doubts: list[str]) -> str | None:
    """Of these columns, take the one whose values are splits."""
    readable = [row for row in reading.rows if row.caption]
    found = {}
    for column in columns:
        if labels := _judge_column(readable, column):
            found[column] = labels
        elif labels is None:
            shown = examples(sorted(map(repr, _values(readable, column))), 5)
            doubts.append(
                f"The column {reading.spellings[column]!r} looks like a split ({shown}), but does not say "
                f"plainly which rows are for testing. If it marks folds, pass --group-column {column}."
            )
    by_row = {
        tuple(labels.get(row.split_cells.get(column, "")) for row in readable)
        for column, labels in found.items()
    }
    if len(by_row) > 1:
        doubts.append(f"The columns {examples(list(map(repr, found)))} name different splits.")
    if len(by_row) != 1:
        return None

    column, labels = next(iter(found.items()))
    # The files' own splits stand. The column may only add one, as val to train.csv and test.csv.
    by_files = HELD_OUT & {row.split for row in readable}
    for row in readable:
        label = labels.get(row.split_cells.get(column, ""))
        if row.split not in by_files and label and label not in by_files:
            row.split = label
    return column


def _from_lists(reading: Reading, options: ReadOptions) -> str | None:
    """Text files such as `train.txt` and `testing_list.txt`, with a file's name on each line."""
    labels = labels_of_names(path.name for path in reading.split_lists)
    if reading.layout == FLICKR_LAYOUT:  # Even a lone Flickr_8k.testImages.txt.
        labels = {path.name: label for path in reading.split_lists if (label := parse_name(path.name)[0])}
    lists = {path: labels[path.name] for path in reading.split_lists if path.name in labels}
    if not lists:
        return None
    by_ending: dict[tuple[str, ...], list[Row]] = {}
    for row in reading.rows:
        parts = path_parts(str(path)) if (path := _file_of(row)) else []
        for length in range(1, min(len(parts), LISTED_PARTS) + 1):
            by_ending.setdefault(tuple(parts[-length:]), []).append(row)

    used, absent, twice = {}, [], set()
    for path in sorted(lists, key=lambda path: (lists[path] in HELD_OUT, lists[path] not in ("val", "dev"))):
        lines = numbered_lines(read_text(path, options.encoding))
        listed = [_listed_rows(line, path.parent, by_ending) for _, line in lines]
        if any(listed):
            used[path.name] = lists[path]
            absent += [
                (f"{path.name} line {number}", line)
                for (number, line), rows in zip(lines, listed, strict=True)
                if not rows
            ]
        for row in (row for rows in listed for row in rows):
            if row.split not in (None, lists[path]):
                twice.add(str(_file_of(row)))
            row.split = lists[path]
    if not used:
        return None
    if twice:
        reading.notes.append(
            f"Kept only in the later split, because two lists name them: {counted(len(twice), 'file')} "
            f"({examples(sorted(twice))})."
        )

    unlisted = [row for row in reading.rows if not row.split and row.media]
    if TRAINED_ON.isdisjoint(used.values()) and reading.layout != FLICKR_LAYOUT:
        for row in unlisted:
            row.split = "train"
    elif unlisted:
        reading.rows = [row for row in reading.rows if row.split or not row.media]
        noun = "picture" if "image" in unlisted[0].media else "file"
        files = counted(len(set(map(_file_of, unlisted))), noun)
        reading.notes.append(
            f"Left out {files} ({counted(len(unlisted), 'caption')}) that no split list names."
        )
    if reading.layout == FLICKR_LAYOUT:
        for row in reading.rows:
            row.version_1_split = PLAIN_NAMES.get(row.split or "")
        reading.rows += [Row(place, problem=f"{line.strip()} has no caption.") for place, line in absent]
    elif absent:
        reading.notes.append(
            f"The split lists name {counted(len(absent), 'file')} with no caption ({absent[0][0]})."
        )
    return f"the lists {examples(list(used))}"


def _listed_rows(line: str, folder: Path, by_ending: dict[tuple[str, ...], list[Row]]) -> list[Row]:
    """A line holds a path, a name or an id, and perhaps a class after it."""
    first = re.split(r"[\s,;|]", line.strip())[0].strip('"')
    for name in [line] if first.isdigit() else [line, first]:  # A number before others may be a log's epoch.
        parts = [part for part in path_parts(name) if part != "."]
        if rows := by_ending.get(tuple(parts[-LISTED_PARTS:])):
            return rows
        # A path on another machine still gives the file's name, if only one file has it.
        rows, parent = by_ending.get(tuple(parts[-1:]), []), folder / "/".join(path_parts(name)[:-1])
        if len(set(map(_file_of, rows))) == 1 and not os.path.isdir(parent):  # noqa: PTH112 (never raises)
            return rows
    return []


def _file_of(row: Row) -> Path | None:
    media = next(iter(row.media.values()), None)
    whole = media.recording if isinstance(media, Segment) else media
    return whole.path if isinstance(whole, FileMedia) else None


def _media_folders(rows: list[Row]) -> tuple[list[str], dict[str, tuple[str, ...]]]:
    """Each row's folder, and each folder's parts below the one that holds all media, wherever that lies."""
    of_row = [os.path.dirname(os.path.normpath(_file_of(row) or "")) for row in rows]  # noqa: PTH120 (faster)
    parts = {folder: Path(folder).parts for folder in set(of_row) if folder and Path(folder).is_dir()}
    shared = len(os.path.commonprefix(list(parts.values())))
    return of_row, {folder: path[shared:] for folder, path in parts.items()}


def _from_folders(reading: Reading, options: ReadOptions, doubts: list[str]) -> str | None:
    of_row, folders = _media_folders(reading.rows)
    names = {part for parts in folders.values() for part in parts}
    labels = labels_of_names(names)
    # In "test/train", the second is a class. In "development/val", the first holds several splits.
    found = {
        folder: min(
            (labels[part] for part in parts if part in labels), key=TRAINED_ON.__contains__, default=None
        )
        for folder, parts in folders.items()
    }
    if found and all(found.values()):
        for row, folder in zip(reading.rows, of_row, strict=True):
            row.split = found.get(folder)
        reading.notes.append("The splits are taken from the names of the media's folders.")
        return "the media's folders"

    # A lone "train" among several others is a class, and does no harm. A lone "test" must not be trained on.
    tops = {parts[:1] for parts in folders.values()}
    suspects = [name for name, label in labels.items() if label in HELD_OUT]
    # Mixtures such as LLaVA's draw on the training folders of many data sets.
    if labels and not suspects and not reading.has_conversations:
        beside_one_other = len(tops) == 2 and reading.layout != CLASS_LAYOUT
        suspects = [
            name
            for name in labels
            if (beside_one_other and (name,) in tops) or name.lower() not in _ALSO_SUBJECTS
        ]
        suspects += filter(_HELD_OUT_FOLDER.fullmatch, names)
    if suspects:
        others = sorted({"/".join(folders[folder]) or "." for folder, label in found.items() if not label})
        doubts.append(
            f"Some media lie in a folder named after a split ({examples(sorted(suspects))}), "
            f"and others do not ({examples(others)})."
        )
    elif len(folds := sorted(filter(_FOLD_FOLDER.fullmatch, names))) > 1 and not options.group_column:
        doubts.append(f"The media's folders ({examples(folds)}) look like splits, but none says test.")
    return None


def _record_version_1_splits(rows: list[Row], column: str) -> None:
    """Format version 1 knew only the plain names: in one column, in file names, or in media folders."""
    for row in rows:
        row.version_1_split = PLAIN_NAMES.get(row.split_cells.get(column, "").lower(), row.version_1_split)
    if any(row.version_1_split for row in rows):
        return
    of_row, folders = _media_folders(rows)
    names = [
        [PLAIN_NAMES.get(part.lower().rstrip("0123456789_-")) for part in parts] for parts in folders.values()
    ]
    if level := next(filter(all, zip(*names, strict=False)), None):
        splits = dict(zip(folders, level, strict=True))
        for row, folder in zip(rows, of_row, strict=True):
            row.version_1_split = splits.get(folder)
