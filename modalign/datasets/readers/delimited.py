"""CSV and TSV, as people and spreadsheets save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from modalign.datasets.limits import MAX_CAPTION_CHARACTERS
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import Columns, find_columns, normalise
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.records import Record, read_table
from modalign.datasets.readers.rows import NotACaptionFile, Reading
from modalign.errors import ModalignError

DELIMITERS = ",\t;|"
MAX_LINES_ABOVE_HEADER = 50

_QUOTED = r""" "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' """
_QUOTED_TEXT = re.compile(_QUOTED, re.VERBOSE)
_LIST_OF_TEXTS = re.compile(rf"\[ \s*+ (?: (?:{_QUOTED}) \s*+ ,? \s*+ )*+ \]", re.VERBOSE)


def read_delimited(path: Path, text: str, options: ReadOptions) -> Reading:
    lines = [line + "\n" for line in text.split("\n")]
    start, delimiter, header, columns = _find_header(lines, str(path), options)
    for name in columns.names:
        if header.count(name) > 1:
            raise ModalignError(f"{path} has two columns named {name!r}. Rename one.")
    try:
        table = list(_split_cells(path, lines, start, delimiter, quoted=True))
    except ModalignError:
        if delimiter != "\t":
            raise
        # Most programs write TSV without quoting, and then a quotation mark is only a character.
        table = list(_split_cells(path, lines, start, delimiter, quoted=False))
    records = (
        _record(f"{path.name} line {number}", cells, header, columns, delimiter)
        for number, cells in table
        if any(map(str.strip, cells)) and not _repeats_header(cells, header)
    )
    return read_table("TSV" if delimiter == "\t" else "CSV", records, columns, Locator(path.parent, options))


def _find_header(lines: list[str], source: str, options: ReadOptions) -> tuple[int, str, list[str], Columns]:
    """The first line, and the delimiter, that give the needed columns. A title may stand above it."""
    widest: list[str] = []
    for index, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER]):
        for delimiter in DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                columns = find_columns(cells, source, options)
            except csv.Error:
                continue
            except NotACaptionFile:
                # Past the header, a caption full of commas must not pass for it in the message.
                if len(widest) < 2 and len(named := list(filter(str.strip, cells))) > len(widest):
                    widest = named
                continue
            return index + 1, delimiter, [normalise(cell) for cell in cells], columns
    if any(modality_of(cell.strip()) for cell in widest):
        raise NotACaptionFile(
            f"{source} has no header. Add a first line that names the columns: image, caption."
        )
    if any("\0" in cell for cell in widest):
        raise NotACaptionFile(f"{source} line 1 is not {options.encoding} text. Is it --encoding utf-16-le?")
    find_columns(widest, source, options)
    raise AssertionError("These cells were refused above.")


def _split_cells(
    path: Path, lines: list[str], start: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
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
            if any(_swallows_rows(cell, delimiter) for cell in cells if "\n" in cell):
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


def _swallows_rows(cell: str, delimiter: str) -> bool:
    """Two stray quotation marks make valid CSV in which the rows between them are one caption."""
    pieces = [piece for line in cell.split("\n")[1:] if delimiter in line for piece in line.split(delimiter)]
    return any(modality_of(piece) and " " not in piece.strip() for piece in pieces)


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Files that were joined end to end hold their header again."""
    return len(cells) == len(header) and all(normalise(a) == b for a, b in zip(cells, header, strict=True))


def _record(place: str, cells: list[str], header: list[str], columns: Columns, delimiter: str) -> Record:
    named = max(index for index, name in enumerate(header) if name) + 1
    if any(map(str.strip, cells[named:])):
        return (
            place,
            f"it has more cells than the header. Put quotes around a caption that holds {delimiter!r}.",
        )
    record: dict[str, str | list[str]] = dict(zip(header, cells, strict=False))
    for name in columns.captions:
        if isinstance(cell := record.get(name), str):
            record[name] = _unpack_list(cell)
    return place, record


def _unpack_list(cell: str) -> str | list[str]:
    """A list of captions in one cell, as JSON, pandas or NumPy prints it. Anything else is one caption."""
    if not _LIST_OF_TEXTS.fullmatch(cell.strip()):
        return cell
    try:
        return json.loads(cell) or cell
    except ValueError:
        pass
    try:
        return [ast.literal_eval(literal) for literal in _QUOTED_TEXT.findall(cell)]
    except (ValueError, SyntaxError):
        return cell
