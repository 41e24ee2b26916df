"""The media of a table's rows: which column names them, their files, and the segments of sounds."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from modalign.datasets.audio import ALREADY_CUT_TOLERANCE, Segment
from modalign.datasets.conversations import Attachment
from modalign.datasets.media import FileMedia, Media, as_media, is_number, is_stored_file, split_clip
from modalign.datasets.modality import detect_modality, modality_of
from modalign.datasets.readers.columns import MEDIA_FLAGS, MEDIA_NAMES, TIME_NAMES, Columns
from modalign.datasets.readers.locating import Locator, Lookup, path_parts
from modalign.datasets.readers.rows import Cells, cell_text, is_blank
from modalign.datasets.sound_files import duration
from modalign.errors import ModalignError

AUDIOSET_CLIP_SECONDS = 10
LENGTH_TOLERANCE = 1 + ALREADY_CUT_TOLERANCE
_ID_NAME = re.compile(r"(^|_)(y?t|u|uu|img|image|coco)?id$|key|name$|file|path")
_MEDIA_WORD = re.compile(r"image|img|photo|picture|audio_|sound|clip|file|youtube|ytid")
_YOUTUBE_NAME = re.compile(r"youtube_?id|yt_?id")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|\.\d+) ?s?", re.IGNORECASE)


class MediaCells:
    """Reads each row's media. From a sample of rows, it first settles how each column's files are found."""

    def __init__(self, sample: Sequence[Cells], columns: Columns, locator: Locator) -> None:
        self.sample, self.locator = sample, locator
        # Beside other media, a column of file names often only repeats theirs, so it is not searched for.
        self.lookups = {
            column: self._look_up(column, modality)
            if modality or len(columns.media) == 1
            else locator.lookup([], None)
            for column, modality in columns.media_names.items()
        }
        self.inferred = columns.may_infer_media and self._lead_nowhere() and self._infer_column(columns)
        if not columns.media and "conversation" not in columns.dialogue:  # Messages may hold their own.
            raise columns.refusal("picture or sound column", MEDIA_FLAGS)
        self.modalities, self.takes_lists = columns.media_names, bool(columns.dialogue)
        self.segments = _Segments(columns)
        self._named = functools.cache(self._attachments)  # Many rows name the same files.

    def read(self, cells: Cells, split: str | None) -> list[Attachment]:
        values = [cells.get(column) for column in self.modalities]
        are_names = {*map(type, values)} == {str}
        media = (self._named if are_names else self._attachments)(split, *values)
        if not self.segments.times:
            return media
        return [
            Attachment(kind, self.segments.cut(one, cells) if kind == "audio" else one) for kind, one in media
        ]

    def _attachments(self, split: str | None, *values: Any) -> list[Attachment]:
        media: list[Attachment] = []
        for (column, modality), cell in zip(self.modalities.items(), values, strict=True):
            lookup, earlier = self.lookups[column], [kind for kind, _ in media]
            listed = _files_in(cell)
            is_one_file = not self.takes_lists and (modality in MEDIA_NAMES or not (modality or earlier))
            if is_one_file and len(listed) > 1 and name_in(listed[0]):
                raise ModalignError("it lists several files for one caption. Give each a row of its own.")
            for value in listed if self.takes_lists else [cell]:
                # A number is an id only where files were found by it. Elsewhere it may be a sensor's reading.
                name = name_in(value) if lookup.share or not isinstance(value, int) else None
                repeats = not modality and earlier and modality_of((name or "").strip()) in (None, *earlier)
                if not is_blank(value) and not repeats:
                    found = lookup.find(name, split) if name else [as_media(value)]
                    media += [Attachment(modality or detect_modality(one), one) for one in found]
        return media

    def _values(self, column: str) -> list[Any]:
        return [
            value for cells in self.sample for value in _files_in(cells.get(column)) if not is_blank(value)
        ]

    def _names(self, column: str) -> list[str]:
        return list(filter(None, map(name_in, self._values(column))))

    def _look_up(self, column: str, modality: str | None) -> Lookup:
        return self.locator.lookup(
            self._names(column), modality, youtube=bool(_YOUTUBE_NAME.fullmatch(column))
        )

    def _lead_nowhere(self) -> bool:
        """Whether the media's columns, if there are any, hold only names of files that do not exist."""
        return not any(
            lookup.share or not all(map(name_in, self._values(column)))
            for column, lookup in self.lookups.items()
        )

    def _infer_column(self, columns: Columns) -> bool:
        """Take the column that names the most files, unless another names as many other ones."""
        if len(modalities := list(filter(None, columns.media))) > 1:
            return False
        modality = next(iter(modalities), None)
        by_rank: dict[tuple[float, bool], dict[str, Lookup]] = {}
        for column in columns.written:
            is_id = bool(_ID_NAME.search(column))
            is_text = column in columns.captions or column in columns.dialogue.values()
            if is_text or (not is_id and all(name.strip().isdigit() for name in self._names(column))):
                continue
            found = self._look_up(column, modality)
            if (
                found.example
                and modality in (None, modality_of(found.example))
                and (is_id or found.share >= 0.5)
            ):
                by_rank.setdefault((found.share, bool(_MEDIA_WORD.search(column))), {})[column] = found
        best = by_rank[max(by_rank)] if by_rank else {}
        if len({tuple(path_parts(name)[-1] for name in self._names(column)) for column in best}) != 1:
            return False
        column, named = next(iter(best)), columns.media
        self.lookups[column] = best[column]
        columns.media = {modality: column} | {
            kind: name for kind, name in named.items() if kind != modality and name != column
        }
        return columns.media != named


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


def name_in(value: Any) -> str | None:
    """The path or id in a cell, unless the cell holds the content itself."""
    if is_stored_file(value) and not value.get("bytes"):
        value = value.get("path")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str | os.PathLike):
        return None if is_blank(value) else os.fspath(value)
    return str(value) if type(value) is int else None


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
        if "start" not in self.times or _DATE.match(cell_text(cells.get(self.times["start"]))):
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
        if role not in self.times or is_blank(value := cells.get(column := self.times[role])):
            return None
        named = TIME_NAMES[role].fullmatch(column)
        unit = named and named["unit"]
        match = _TIME.fullmatch(text := cell_text(value))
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
    except ValueError, OSError:
        return 0
