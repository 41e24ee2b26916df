"""Flickr8k's token file, `name.jpg#0<tab>caption`, with the three split lists beside it."""

import re
from pathlib import Path

from modalign.datasets.items import canonical_split
from modalign.datasets.messages import counted
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.locating import Locator
from modalign.datasets.readers.records import Record, read_records
from modalign.datasets.readers.rows import Reading
from modalign.datasets.readers.text import numbered_lines, read_text

_TOKEN_LINE = re.compile(r"([^\t]+?)#\d+(?: *+\t| |$)([^\t]*)")
_SPREADSHEET_QUOTING = re.compile(r'"(?:[^"]*+""[^"]*+)++"')
_SPLIT_LIST = re.compile(r"(train|dev|val|test)Images\.txt$", re.IGNORECASE)


def is_token_file_name(name: str) -> bool:
    return name.lower().endswith((".token.txt", ".token")) and "lemma" not in name.lower()


def is_token_text(text: str) -> bool:
    return re.match(r"\s*[^\t\n,;]+\.\w+#\d+\t", text) is not None


def read_flickr(path: Path, text: str, options: ReadOptions) -> Reading:
    listed = _read_split_lists(path.parent, options.encoding)
    records: list[Record] = []
    captioned = set()
    left_out = 0
    for number, line in numbered_lines(text):
        place = f"{path.name} line {number}"
        if not (match := _TOKEN_LINE.fullmatch(line.strip())):
            records.append((place, "it is not of the form name.jpg#0<tab>caption."))
            continue
        name, caption = match.groups()
        if _SPREADSHEET_QUOTING.fullmatch(caption):
            caption = caption[1:-1].replace('""', '"')
        captioned.add(name)
        if not listed:
            records.append((place, {"image": name, "caption": caption}))
        elif name in listed:
            records += [
                (place, {"image": name, "caption": caption, "split": split}) for split in listed[name]
            ]
        else:
            left_out += 1
    for name in [name for name in listed if name not in captioned]:
        records += [(place, f"{name} has no caption in {path.name}.") for place in listed[name].values()]

    # The official archives unpack to Flickr8k_text/ and Flicker8k_Dataset/, side by side.
    locate = Locator(path.parent, options, [path.absolute().parent.parent])
    reading = read_records("Flickr token file", str(path), records, locate, options)
    if left_out:
        unlisted = counted(len(captioned - listed.keys()), "picture")
        reading.notes.append(
            f"Left out {unlisted} ({counted(left_out, 'caption')}) that no split list names."
        )
    return reading


def _read_split_lists(folder: Path, encoding: str) -> dict[str, dict[str, str]]:
    """For each picture, the splits that list it, and where."""
    listed: dict[str, dict[str, str]] = {}
    for path in sorted(folder.glob("[!.]*")):
        if match := _SPLIT_LIST.search(path.name):
            for number, line in numbered_lines(read_text(path, encoding)):
                listed.setdefault(line.strip(), {})[canonical_split(match[1])] = f"{path.name} line {number}"
    return listed
