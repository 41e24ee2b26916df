"""Delimited text: CSV and TSV with a header or without, and Flickr's token file."""

import ast
import contextlib
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from modalign.datasets.limits import MAX_CAPTION_CHARACTERS
from modalign.datasets.messages import examples
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import MEDIA_FLAGS, Columns, NotACaptionFile, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.rows import Reading, Record
from modalign.datasets.readers.tables import SAMPLED_RECORDS, read_records, read_table
from modalign.datasets.readers.text import numbered_lines
from modalign.datasets.split_names import PLAIN_NAMES
from modalign.errors import ModalignError

DELIMITERS = ",\t;|"
UNQUOTED_DELIMITERS = "\t|"  # Most programs write these without quoting.
MAX_LINES_ABOVE_HEADER = 50
FLICKR_LAYOUT = "Flickr token file"

_QUOTED = r""" "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' """
_QUOTED_TEXT = re.compile(_QUOTED, re.VERBOSE)
_LIST_OF_TEXTS = re.compile(rf"\[ \s*+ (?: (?:{_QUOTED}) \s*+ ,? \s*+ )*+ \]", re.VERBOSE)
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{(?=.*["'](answer|role|from)["']\s*:)""", re.DOTALL)
_NUMBER = re.compile(r"[+-]?[\d.,:]+")
_TOKEN_LINE = re.compile(r"([^\t]+?)#\d+(?: *+\t| |$)([^\t]*)")
_SPREADSHEET_QUOTING = re.compile(r'"(?:[^"]*+""[^"]*+)++"')


class _Header(NamedTuple):
    """`start` is the index of the first line of data. The columns of a table with no header are numbered."""

    start: int
    delimiter: str
    names: list[str]
    columns: Columns
    numbered: bool = False


def read_delimited(path: Path, text: str, options: ReadOptions) -> Reading:
    lines = [line + "\n" for line in text.split("\n")]
    locator = Locator(path, options)
    header = _find_header(lines, str(path), locator, options)
    for name in header.columns.names:
        if header.names.count(name) > 1:
            raise ModalignError(f"{path} has two columns named {name!r}. Rename one.")
    try:
        table = list(_split_cells(path, lines, header, locator, quoted=True))
    except ModalignError:
        if header.delimiter not in UNQUOTED_DELIMITERS:
            raise
        table = list(_split_cells(path, lines, header, locator, quoted=False))
    records = _records(path.name, table, header)
    layout = {"\t": "TSV", " ": "transcript list"}.get(header.delimiter, "CSV")
    reading = read_table(layout, records, header.columns, locator)
    if header.numbered:
        reading.layout, reading.inferred = f"{layout} with no header", True
    return reading


def _find_header(lines: list[str], source: str, locator: Locator, options: ReadOptions) -> _Header:
    """The first line, and the delimiter, that give the needed columns. A title may stand above it."""
    widest: list[str] = []
    captions_only = None
    for index, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER]):
        for delimiter in DELIMITERS:
            cells = _cells(line, delimiter)
            named = list(filter(str.strip, cells))
            try:
                columns = find_columns(cells, source, options)
            except NotACaptionFile:
                # Past the header, a caption full of commas must not pass for it in the message.
                widest = named if len(widest) < 2 and len(named) > len(widest) else widest
                continue
            header = _Header(index + 1, delimiter, list(map(normalise, cells)), columns)
            if columns.media and not any(modality_of(cell.strip()) for cell in cells):
                return header
            # In a row of data, the caption may happen to be "title".
            if len(named) > 1 and not captions_only and not locator.lookup(named, None).share:
                captions_only = header
    if not captions_only and any("\0" in cell for cell in widest):
        raise NotACaptionFile(f"{source} line 1 is not {options.encoding} text. Is it --encoding utf-16-le?")
    if found := captions_only or _number_columns(lines, source, locator, options):
        return found
    if any(modality_of(cell.strip()) for cell in widest):
        raise NotACaptionFile(
            f"{source} has no header. Add a first line that names the columns: image, caption."
        )
    raise find_columns(widest, source, options).refusal("picture or sound column", MEDIA_FLAGS)


def _number_columns(lines: list[str], source: str, locator: Locator, options: ReadOptions) -> _Header | None:
    """For a table with no header: the column that names files, and the one with the longest text."""
    for delimiter in "\t|;, ":  # Those that captions seldom hold come first.
        rows = [_cells(line, delimiter) for line in lines[:SAMPLED_RECORDS]]
        # A title may stand above the rows. It has one cell.
        start = next((n for n, row in enumerate(rows) if len(list(filter(str.strip, row))) > 1), None)
        if start is None or any(modality_of(row[0].strip()) for row in rows[:start] if row):
            continue
        rows = [row for row in rows[start:] if any(map(str.strip, row))]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        if width < 2:
            continue
        cells = {str(n + 1): [row[n].strip() for row in rows if len(row) > n] for n in range(width)}
        texts = [name for name, values in cells.items() if any(map(_is_text, values))]
        lookups = {name: locator.lookup(cells[name], None) for name in ("1", *texts)}  # The first may be ids.
        media: dict[str | None, str] = {}
        for name, lookup in sorted(lookups.items(), key=lambda entry: -entry[1].share):
            if lookup.example and (not media or modality_of(cells[name][0])):
                media.setdefault(modality_of(lookup.example), name)
        texts = [name for name in texts if name not in media.values()]
        # At a space, only "id words of the transcript" is meant, not a list of names that hold spaces.
        if not media or not texts or (delimiter == " " and any(map(modality_of, cells["2"]))):
            continue
        # A header's cell neither names a file nor looks as if it could.
        first = cells[next(iter(media.values()))][0]
        if not (
            modality_of(first) or locator.lookup([first], None).share or len(re.findall(r"\d", first)) > 1
        ):
            return None

        _refuse_unnamed_times(cells, source)
        longest = max(reversed(texts), key=lambda name: sum(map(len, cells[name])))
        columns = find_columns(
            cells, source, replace(options, caption_column=options.caption_column or longest)
        )
        columns.media = columns.media or (media if len(media) > 1 else {None: next(iter(media.values()))})
        if len(texts) > 1 and not options.caption_column:
            if delimiter in ",;":  # They may be the halves of one caption.
                raise NotACaptionFile(
                    f"{source} has no header, and text in the columns {examples(texts)}. Put quotes around a "
                    f"caption that holds {delimiter!r}, or pick a number with --caption-column."
                )
            columns.notes.append(
                f"Column {longest} is taken for the captions. --caption-column picks another."
            )
        return _Header(start, delimiter, list(cells), columns, numbered=True)
    return None


def _is_text(cell: str) -> bool:
    return bool(cell) and not _NUMBER.fullmatch(cell) and cell.lower() not in PLAIN_NAMES


def _refuse_unnamed_times(cells: dict[str, list[str]], source: str) -> None:
    for (name, starts), (_, ends) in pairwise(cells.items()):
        spans = list(zip(starts, ends, strict=False))
        are_decimals = all(re.fullmatch(r"\d+\.\d+", value) for span in spans for value in span)
        if are_decimals and all(float(start) < float(end) for start, end in spans):
            raise ModalignError(
                f"{source} has no header, and column {name} and the next look like times. "
                "Add a first line that names the columns, such as: audio, start, end, caption."
            )


def _cells(line: str, delimiter: str) -> list[str]:
    """The cells of one line by itself."""
    if delimiter == " ":
        return line.strip().split(" ", 1)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return [cell.strip(' "\n') for cell in line.split(delimiter)]


def _split_cells(
    path: Path, lines: list[str], header: _Header, locator: Locator, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    start, delimiter = header.start, header.delimiter
    if delimiter == " ":
        yield from enumerate((_cells(line, delimiter) for line in lines[start:]), start + 1)
        return
    reader = csv.reader(
        lines[start:],
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = start + 1
    try:
        for cells in reader:
            if _swallows_rows(cells, delimiter, locator):
                raise csv.Error("a quotation runs on into the next rows")
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ModalignError(
                f"{path} line {number} has a cell longer than the limit of {MAX_CAPTION_CHARACTERS:,} "
                "characters, or a quotation mark that is never closed."
            ) from None
        raise ModalignError(
            f"{path} line {number} cannot be split into cells: {error}. A cell that holds a quotation mark "
            'must be quoted as a whole, with that mark doubled: "a ""big"" dog".'
        ) from None


def _swallows_rows(cells: list[str], delimiter: str, locator: Locator) -> bool:
    """Two stray quotation marks make valid CSV in which the rows between them are one caption.

    That caption then holds other rows' media.
    """
    for cell in cells:
        if "\n" not in cell:
            continue
        pieces = [
            piece.strip() for line in cell.split("\n") if delimiter in line for piece in line.split(delimiter)
        ]
        names = list(filter(None, pieces[delimiter in cell.partition("\n")[0] :]))  # Less its own start.
        if any(modality_of(other.strip()) for other in cells if "\n" not in other):
            names = list(filter(modality_of, names))
        if any(modality_of(name) and " " not in name for name in names) or locator.lookup(names, None).share:
            return True
    return False


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Files that were joined end to end hold their header again."""
    may_repeat = cells[0].strip()[-1:].casefold() in (header[0][-1:], "-")  # Normalising every row is slow.
    return may_repeat and list(map(normalise, cells)) == header


def _records(name: str, table: list[tuple[int, list[str]]], header: _Header) -> Iterator[Record]:
    names, lists = header.names, header.columns.lists
    named = max(index for index, name in enumerate(names) if name) + 1
    too_many = (
        f"it has more cells than the header. Put quotes around a caption that holds {header.delimiter!r}."
    )
    for number, cells in table:
        if not any(map(str.strip, cells)) or _repeats_header(cells, names):
            continue
        record: dict[str, Any] = dict(zip(names, cells, strict=False))
        for column in lists:
            if "[" in (cell := record.get(column, "")):
                record[column] = (
                    [] if cell == "[]" and column in header.columns.media_names else _unpack_list(cell)
                )
        yield f"{name} line {number}", too_many if any(map(str.strip, cells[named:])) else record


def _unpack_list(cell: str) -> Any:
    """A list in one cell, as JSON, pandas or NumPy prints it. Anything else is one text."""
    if _LIST_OF_OBJECTS.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    if not _LIST_OF_TEXTS.fullmatch(cell.strip()):
        return cell
    try:
        return json.loads(cell) or cell
    except ValueError:
        pass
    try:
        return [ast.literal_eval(literal) for literal in _QUOTED_TEXT.findall(cell)]
    except ValueError, SyntaxError:
        return cell


def is_token_file_name(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith((".token.txt", ".token")) and "lemma" not in name.lower()


def is_token_text(text: str) -> bool:
    return re.match(r"\s*[^\t\n,;]+\.\w+#\d+\t", text) is not None


def read_token_file(path: Path, text: str, options: ReadOptions) -> Reading:
    """Flickr's `name.jpg#0<tab>caption`."""
    records: list[Record] = []
    for number, line in numbered_lines(text):
        place = f"{path.name} line {number}"
        if not (match := _TOKEN_LINE.fullmatch(line.strip())):
            records.append((place, "it is not of the form name.jpg#0<tab>caption."))
            continue
        name, caption = match.groups()
        if _SPREADSHEET_QUOTING.fullmatch(caption):
            caption = caption[1:-1].replace('""', '"')
        records.append((place, {"image": name, "caption": caption}))
    # The official archives unpack to Flickr8k_text/ and Flicker8k_Dataset/, side by side.
    locator = Locator(path, options, [path.absolute().parent.parent])
    return read_records(FLICKR_LAYOUT, str(path), records, locator, options)
