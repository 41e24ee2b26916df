"""What every reader produces, and the one way from a table's records to it."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modalign.datasets.audio import ALREADY_CUT_TOLERANCE, Segment
from modalign.datasets.conversations import (
    Attachment,
    Conversation,
    first_of_each,
    plain_text,
    question_and_answer,
    read_turns,
)
from modalign.datasets.media import FileMedia, Media, as_media, is_number, is_stored_file, split_clip
from modalign.datasets.messages import counted
from modalign.datasets.modality import detect_modality, modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import (
    CAPTION_NAMES,
    MEDIA_FLAGS,
    TIME_NAMES,
    Columns,
    find_columns,
    normalise,
)
from modalign.datasets.readers.locating import Locator, Lookup, path_parts
from modalign.datasets.sound_files import duration
from modalign.datasets.split_names import may_name_split
from modalign.errors import ModalignError

SAMPLED_RECORDS = 200
AUDIOSET_CLIP_SECONDS = 10
LENGTH_TOLERANCE = 1 + ALREADY_CUT_TOLERANCE
_ID_NAME = re.compile(r"(^|_)(y?t|u|uu|img|image|coco)?id$|key|name$|file|path")
_MEDIA_WORD = re.compile(r"image|img|photo|picture|audio_|sound|clip|file|youtube|ytid")
_YOUTUBE_NAME = re.compile(r"youtube_?id|yt_?id")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|\.\d+) ?s?", re.IGNORECASE)

# A place for messages, and the cells by column name or else why they could not be read.
Record = tuple[str, Mapping[Any, Any] | str]
Cells = Mapping[str, Any]


@dataclass(slots=True)
class Row:
    """One caption or conversation of one item, not yet checked. `place` tells the user where to look.

    Until `assign_splits` has run, `split` is the label of the row's file, and `split_cells` holds the cells
    that may name its split, by column. A conversation's `caption` is its last answer.
    """

    place: str
    media: dict[str, Media] = field(default_factory=dict)
    caption: str = ""
    groups: tuple[str, ...] = ()
    split_cells: dict[str, str] = field(default_factory=dict)
    split: str | None = None
    version_1_split: str | None = None
    problem: str | None = None
    conversation: Conversation | None = None

    def __post_init__(self) -> None:
        self.caption = plain_text(self.caption)

    @property
    def attachments(self) -> Iterable[tuple[str, Media]]:
        return self.conversation.attachments if self.conversation else self.media.items()


@dataclass
class Reading:
    """The rows of a source.

    Attributes:
        columns: The column that was read for each role.
        spellings: How each normalised column name is written.
        inferred: Whether the media column was told by its values, as it had no usual name.
        split_lists: Text files nearby that may list the media of a split.
    """

    layout: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    inferred: bool = False
    split_lists: list[Path] = field(default_factory=list)

    @property
    def has_conversations(self) -> bool:
        return "answer" in self.columns or "conversation" in self.columns

    def name_split(self, label: str | None, version_1_split: str | None) -> "Reading":
        for row in self.rows:
            row.split, row.version_1_split = row.split or label, row.version_1_split or version_1_split
        return self


def join_readings(parts: Sequence[Reading]) -> Reading:
    whole = Reading(parts[0].layout)
    for part in parts:
        whole.rows += part.rows
        whole.notes += part.notes
        whole.columns = part.columns | whole.columns
        whole.spellings |= part.spellings
        whole.inferred |= part.inferred
    return whole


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
        (place, cells if isinstance(cells, str) else {normalise(key): value for key, value in cells.items()})
        for place, cells in records
    ]
    readable = [cells for _, cells in table if not isinstance(cells, str)]
    named = dict(columns.media)
    lookups = _find_media(readable[:: len(readable) // SAMPLED_RECORDS + 1], columns, locator)
    reading = Reading(layout, notes=columns.notes, spellings=columns.written, inferred=columns.media != named)
    for column, lookup in lookups.items():
        if lookup.searched:
            reading.notes.append(
                f"The files of {columns.written[column]!r} were found under {lookup.searched}."
            )

    unused, segments = columns.unused, _Segments(columns)
    split_column, group_column = columns.others.get("split", ""), columns.others.get("group", "")
    for place, cells in table:
        if isinstance(cells, str):
            reading.rows.append(Row(place, problem=cells))
            continue
        split_cells = {name: _text(cells[name]) for name in unused if may_name_split(name, cells.get(name))}
        if split_column and not _is_blank(cells.get(split_column)):
            split_cells[split_column] = _text(cells[split_column])
        group = cells.get(group_column) if group_column else None
        groups = () if _is_blank(group) else (f"group {_text(group)}",)
        try:
            found = [
                Attachment(modality, segments.cut(one, cells) if modality == "audio" else one)
                for modality, one in _media(cells, columns, lookups, split_cells.get(split_column))
            ]
            if columns.dialogue:
                talk = _conversation(cells, columns, found, locator)
                media, answer = first_of_each(talk.attachments), talk.turns[-1].text
                reading.rows.append(Row(place, media, answer, groups, split_cells, conversation=talk))
            else:
                media = dict(found)
                reading.rows += [
                    Row(place, media, text, groups, split_cells) for text in _captions(cells, columns)
                ]
        except ModalignError as error:
            reading.rows.append(Row(place, problem=str(error)))

    if segments.lone_starts:
        reading.notes.append(
            "The rows give start times but no ends, so each file is taken as a clip that is already cut."
        )
    if text_alone := sum(bool(row.conversation) and not row.media for row in reading.rows):
        reading.notes.append(f"With text alone: {counted(text_alone, 'conversation')}.")
    roles = {role: [name] for role, name in columns.dialogue.items()}
    roles = roles or {"caption" if len(columns.captions) == 1 else "captions": columns.captions}
    for name, modality in columns.media_names.items():
        roles.setdefault(modality or "file", []).append(name)
    roles |= {
        role: [name] for role, name in columns.others.items() if role not in TIME_NAMES or segments.used
    }
    reading.columns = {
        role: ", ".join(map(columns.written.__getitem__, names)) for role, names in roles.items()
    }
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


def _text(value: Any) -> str:
    return str(value).strip()


def _files_in(value: Any) -> list[Any]:
    """The media in a cell, which may list several. A list of numbers is one sound or picture."""
    if isinstance(value, str):
        return [value]
    if getattr(getattr(value, "dtype", None), "kind", "f") in "OU" and value.ndim:  # As in a data frame.
        return list(value)
    is_content = not isinstance(value, list | tuple) or split_clip(value)
    return (
        [value]
        if is_content or any(is_number(one) or isinstance(one, list) for one in value[:1])
        else list(value)
    )


def _name_in(value: Any) -> str | None:
    """The path or id in a cell, unless the cell holds the content itself."""
    if is_stored_file(value) and not value.get("bytes"):
        value = value.get("path")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str | os.PathLike):
        return None if _is_blank(value) else os.fspath(value)
    return str(value) if type(value) is int else None


def _find_media(sample: Sequence[Cells], columns: Columns, locator: Locator) -> dict[str, Lookup]:
    """How to find each media column's files. If no column leads to any, take the one whose values do."""
    # Beside other media, a column of file names often only repeats their names: nothing is searched for it.
    lookups = {
        column: _look_up(sample if modality or len(columns.media) == 1 else [], column, modality, locator)
        for column, modality in columns.media_names.items()
    }
    modalities: list[str | None] = [*filter(None, columns.media)] or [None]
    values = [value for cells in sample for column in lookups for value in _files_in(cells.get(column))]
    lead_nowhere = all(_is_blank(value) or _name_in(value) for value in values) and not any(
        found.share for found in lookups.values()
    )
    if columns.may_infer_media and lead_nowhere and len(modalities) == 1:
        candidates = [
            name for name in columns.written if name not in (*columns.captions, *columns.dialogue.values())
        ]
        if best := _best_media_column(sample, candidates, modalities[0], locator):
            others = {modality: name for modality, name in columns.media.items() if name != best[0]}
            columns.media = {modalities[0]: best[0]} | {
                key: name for key, name in others.items() if key != modalities[0]
            }
            lookups[best[0]] = best[1]
    if not columns.media and "conversation" not in columns.dialogue:  # Messages may hold their own.
        raise columns.refusal("picture or sound column", MEDIA_FLAGS)
    return lookups


def _names_in(sample: Sequence[Cells], column: str) -> list[str]:
    return [name for cells in sample for value in _files_in(cells.get(column)) if (name := _name_in(value))]


def _look_up(sample: Sequence[Cells], column: str, modality: str | None, locator: Locator) -> Lookup:
    return locator.lookup(_names_in(sample, column), modality, youtube=bool(_YOUTUBE_NAME.fullmatch(column)))


def _best_media_column(
    sample: Sequence[Cells], candidates: list[str], modality: str | None, locator: Locator
) -> tuple[str, Lookup] | None:
    """The column that names the most files, unless another names as many other ones."""
    by_rank: dict[tuple[float, bool], list[tuple[str, Lookup]]] = {}
    for column in candidates:
        is_id = bool(_ID_NAME.search(column))
        if is_id or not all(name.strip().isdigit() for name in _names_in(sample, column)):  # Not a count.
            found = _look_up(sample, column, modality, locator)
            if (
                found.example
                and modality in (None, modality_of(found.example))
                and (is_id or found.share >= 0.5)
            ):
                by_rank.setdefault((found.share, bool(_MEDIA_WORD.search(column))), []).append(
                    (column, found)
                )
    best = by_rank[max(by_rank)] if by_rank else []
    stems = {tuple(path_parts(name)[-1] for name in _names_in(sample, column)) for column, _ in best}
    return best[0] if len(stems) == 1 else None


def _media(
    cells: Cells, columns: Columns, lookups: dict[str, Lookup], split: str | None
) -> list[tuple[str, Media]]:
    media: list[tuple[str, Media]] = []
    for column, modality in columns.media_names.items():
        earlier = [kind for kind, _ in media]
        for value in _files_in(cells.get(column)) if columns.dialogue else [cells.get(column)]:
            if _is_blank(value):
                continue
            # A number is an id only where files were found by it. Elsewhere it may be a sensor's reading.
            name = _name_in(value) if lookups[column].share or not isinstance(value, int) else None
            if modality is None and earlier and modality_of((name or "").strip()) in (None, *earlier):
                continue
            found = lookups[column].find(name, split) if name else [as_media(value)]
            media += [(modality or detect_modality(one), one) for one in found]
    return media


def _conversation(cells: Cells, columns: Columns, media: list[Attachment], locator: Locator) -> Conversation:
    if "question" in columns.dialogue:
        questions = list(_texts(cells.get(columns.dialogue["question"]), "question")) or [""]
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
        return locator.as_written(name) if (name := _name_in(value)) else as_media(value)

    turns = read_turns(
        messages, media, {*filter(None, columns.media), *(one.modality for one in media)}, find
    )
    while turns and turns[-1].role != "assistant":  # Nothing is learned from what follows the last answer.
        turns = turns[:-1]
    if not turns:
        raise ModalignError("the conversation has no assistant turn.")
    return Conversation(turns)


class _Segments:
    """Cuts each sound to the times in its row."""

    def __init__(self, columns: Columns) -> None:
        self.times = {role: columns.others[role] for role in TIME_NAMES if role in columns.others}
        self.from_youtube = any(map(_YOUTUBE_NAME.fullmatch, columns.written))
        self.segment: Callable[..., Media] = functools.cache(Segment)  # One object each, checked once.
        self.lone_starts: dict[Media, float] = {}
        self.used = False

    def cut(self, sound: Media, cells: Cells) -> Media:
        # A duration alone only describes the file, and a date says when it was recorded.
        if "start" not in self.times or _DATE.match(_text(cells.get(self.times["start"]))):
            return sound
        start, end, length = (self._seconds(role, cells) for role in TIME_NAMES)
        if start is None:
            # A manifest may give an offset only where a row is not its whole file.
            if end is None and (length is None or _length(sound) <= LENGTH_TOLERANCE * length):
                return sound
            raise ModalignError(f"its {self.times['start']!r} is empty, so its segment is not known.")
        if end is None and length is not None:
            end = round(start + length, 9)
        if end is None and not self._reads_to_the_end():
            if self.from_youtube and _length(sound) > LENGTH_TOLERANCE * AUDIOSET_CLIP_SECONDS:
                end = start + AUDIOSET_CLIP_SECONDS
            elif self.lone_starts.setdefault(sound, start) != start:
                raise ModalignError(f"{sound.name!r} has several start times, but no end times or durations.")
            else:  # It says where in its source the clip was cut.
                return sound
        self.used = True
        return self.segment(sound, start, end)

    def _reads_to_the_end(self) -> bool:
        """Whether a start with no end means "from there on", as an offset does in NeMo's manifests."""
        return "end" in self.times or "offset" in self.times["start"]

    def _seconds(self, role: str, cells: Cells) -> float | None:
        if role not in self.times or _is_blank(value := cells.get(column := self.times[role])):
            return None
        named = TIME_NAMES[role].fullmatch(column)
        unit = named and named["unit"]
        match = _TIME.fullmatch(text := _text(value))
        # "1,500" is 1.5 in some countries, and 1500 in others.
        if not match or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) or (unit and not unit.startswith("m")):
            raise ModalignError(
                f"the value {text!r} of {column!r} is no time in seconds, such as 75.5 or 1:15.5. "
                "Rename the column if it does not say which part of the sound is meant."
            )
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
        return (3600 * hours + 60 * minutes + seconds) / (1000 if unit else 1)


def _length(sound: Media) -> float:
    """In seconds. Zero for a broken file, which the checking of files names."""
    try:
        return duration(sound.open()) if isinstance(sound, FileMedia) else 0
    except (ValueError, OSError):
        return 0


def _captions(cells: Cells, columns: Columns) -> list[str]:
    # An item may have fewer captions than there are numbered columns.
    values = [cells[column] for column in columns.captions if not _is_blank(cells.get(column))]
    return list(_texts(values)) or [""]


def _texts(value: Any, role: str = "caption") -> Iterator[str]:
    if _is_blank(value):
        yield ""
    elif isinstance(value, bool):
        yield str(value).lower()
    elif isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, Mapping):
        key = next((key for key in ("raw", role, *CAPTION_NAMES) if key in value), None)
        if key is None:
            raise ModalignError(f"the {role} is an object with the keys {list(value)}, not text.")
        yield from _texts(value[key], role)
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _texts(element, role)
    elif hasattr(value, "tolist"):
        yield from _texts(value.tolist(), role)
    else:
        raise ModalignError(f"the {role} is of type {type(value).__name__}, not text.")
