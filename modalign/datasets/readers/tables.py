"""The one way from a table's records to rows, whatever the file's format."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from modalign.datasets.conversations import (
    Attachment,
    Conversation,
    first_of_each,
    question_and_answer,
    read_turns,
)
from modalign.datasets.media import Media, as_media
from modalign.datasets.messages import counted
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import CAPTION_NAMES, TIME_NAMES, Columns, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.media_cells import MediaCells, name_in
from modalign.datasets.readers.rows import Cells, Reading, Record, Row, cell_text, is_blank
from modalign.datasets.split_names import may_name_split
from modalign.errors import ModalignError

SAMPLED_RECORDS = 200


def read_records(
    layout: str,
    source: str,
    records: Sequence[Record],
    locator: Locator,
    options: ReadOptions,
    may_infer_media: bool = True,
) -> Reading:
    """Read records that bring their own keys, as JSON objects and dicts do."""
    header = {key: None for _, cells in records if not isinstance(cells, str) for key in cells}
    if not header and records and isinstance(records[0][1], str):
        raise ModalignError(f"{records[0][0]}: {records[0][1]}")
    if not records:
        return Reading(layout)
    columns = find_columns(header, source, options)
    columns.may_infer_media &= may_infer_media
    return read_table(layout, records, columns, locator)


def read_table(layout: str, records: Iterable[Record], columns: Columns, locator: Locator) -> Reading:
    table = [
        (place, cells)
        if isinstance(cells, str) or cells.keys() <= columns.written.keys()
        else (place, {normalise(key): value for key, value in cells.items()})
        for place, cells in records
    ]
    readable = [cells for _, cells in table if not isinstance(cells, str)]
    media = MediaCells(readable[:: len(readable) // SAMPLED_RECORDS + 1], columns, locator)
    split_column, group_column = columns.others.get("split"), columns.others.get("group")
    unused = columns.unused

    def rows_of(place: str, cells: Cells) -> list[Row]:
        split_cells = {
            name: cell_text(cells[name]) for name in unused if may_name_split(name, cells.get(name))
        }
        split = None
        if split_column and not is_blank(cells.get(split_column)):
            split = split_cells[split_column] = cell_text(cells[split_column])
        has_group = group_column and not is_blank(group := cells.get(group_column))
        groups = (f"group {cell_text(group)}",) if has_group else ()
        attachments = media.read(cells, split)
        if not columns.dialogue:
            return [
                Row(place, dict(attachments), text, groups, split_cells) for text in _captions(cells, columns)
            ]
        talk = _conversation(cells, columns, attachments, locator)
        first, answer = first_of_each(talk.attachments), talk.turns[-1].text
        return [Row(place, first, answer, groups, split_cells, conversation=talk)]

    rows: list[Row] = []
    for place, cells in table:
        try:
            rows += [Row(place, problem=cells)] if isinstance(cells, str) else rows_of(place, cells)
        except ModalignError as error:
            rows.append(Row(place, problem=str(error)))
    notes = [*columns.notes, *_notes(rows, columns, media)]
    return Reading(layout, rows, notes, _roles(columns, media.segments.used), columns.written, media.inferred)


def _notes(rows: list[Row], columns: Columns, media: MediaCells) -> list[str]:
    notes = [
        f"The files of {columns.written[column]!r} were found under {lookup.searched}."
        for column, lookup in media.lookups.items()
        if lookup.searched
    ]
    if media.segments.lone_starts:
        notes.append(
            "The rows give start times but no ends, so each file is taken as a clip that is already cut."
        )
    if columns.dialogue and (alone := sum(not row.media and not row.problem for row in rows)):
        notes.append(f"With text alone: {counted(alone, 'conversation')}.")
    return notes


def _roles(columns: Columns, has_segments: bool) -> dict[str, str]:
    """The columns that were read for each role, as they are written."""
    roles = {role: [name] for role, name in columns.dialogue.items()}
    roles = roles or {"caption" if len(columns.captions) == 1 else "captions": columns.captions}
    for name, modality in columns.media_names.items():
        roles.setdefault(modality or "file", []).append(name)
    roles |= {role: [name] for role, name in columns.others.items() if role not in TIME_NAMES or has_segments}
    return {role: ", ".join(columns.written[name] for name in names) for role, names in roles.items()}


def label_names(cells: dict[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Put the name of each numbered class in its place. Hugging Face marks "no label" with -1."""
    for column, names in classes.items():
        if isinstance(label := cells.get(column), int):
            cells[column] = names[label] if 0 <= label < len(names) else None
    return cells


def _conversation(cells: Cells, columns: Columns, media: list[Attachment], locator: Locator) -> Conversation:
    if "question" in columns.dialogue:
        questions = _texts(cells.get(columns.dialogue["question"]), "question") or [""]
        if len(questions) > 1:
            raise ModalignError("it holds a list of questions. Give each question a row of its own.")
        return question_and_answer(
            questions[0], _texts(cells.get(columns.dialogue["answer"]), "answer"), media
        )

    messages = cells.get(columns.dialogue["conversation"])
    if isinstance(messages, Conversation):
        return messages
    if isinstance(messages, str):
        with contextlib.suppress(ValueError, RecursionError):  # It is then refused as no list.
            messages = json.loads(messages)

    def find(value: Any) -> Media:
        return locator.as_written(name) if (name := name_in(value)) else as_media(value)

    turns = read_turns(
        messages, media, {*filter(None, columns.media), *(one.modality for one in media)}, find
    )
    while turns and turns[-1].role != "assistant":  # Nothing is learned from what follows the last answer.
        turns = turns[:-1]
    if not any(turn.role == "user" for turn in turns):
        raise ModalignError("the conversation has no assistant turn after the user's.")
    return Conversation(turns)


def _captions(cells: Cells, columns: Columns) -> list[str]:
    texts = []
    for column in columns.captions:
        # An item may have fewer captions than there are columns.
        if not is_blank(value := cells.get(column)):
            texts += _texts(value, "caption")
    return texts or [""]


def _texts(value: Any, role: str) -> list[str]:
    if isinstance(value, str):
        return [str(value)]
    if is_blank(value):
        return [""]
    if isinstance(value, int | float):
        return [str(value).lower() if isinstance(value, bool) else str(value)]
    if isinstance(value, Mapping):
        if (key := next((key for key in ("raw", role, *CAPTION_NAMES) if key in value), None)) is None:
            raise ModalignError(f"the {role} is an object with the keys {list(value)}, not text.")
        return _texts(value[key], role)
    if isinstance(value, list | tuple):
        return [text for element in value for text in _texts(element, role)]
    if hasattr(value, "tolist"):
        return _texts(value.tolist(), role)
    raise ModalignError(f"the {role} is of type {type(value).__name__}, not text.")
