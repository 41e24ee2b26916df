"""Which layout a file, a folder or a pattern has, and so which reader takes it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from modalign.datasets.listing import expand_pattern, list_files
from modalign.datasets.messages import examples
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.columns import NotACaptionFile
from modalign.datasets.readers.delimited import (
    is_token_file_name,
    is_token_text,
    read_delimited,
    read_token_file,
)
from modalign.datasets.readers.folders import Sample, pair_files, read_class_folders, read_side_by_side
from modalign.datasets.readers.json_files import read_json
from modalign.datasets.readers.parquet import read_parquet
from modalign.datasets.readers.rows import Reading, join_readings
from modalign.datasets.readers.shards import GZIPPED_SUFFIXES, read_shard
from modalign.datasets.readers.text import read_text
from modalign.datasets.split_names import (
    labels_of_files,
    parse_name,
    splits_of_labels,
    version_1_split_of_file,
)
from modalign.errors import ModalignError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

# The kinds of caption file, the likeliest first. Many files of one of the `PARTS` kinds make one data set.
KINDS = ("tokens", "metadata", "shard", "parquet", "table", "gzipped shard", "text")
PARTS = ("metadata", "shard", "parquet", "gzipped shard")
_CAPTION_TEXT_FILE = re.compile(r"caption|transcript|metadata|filelist")
_BACKUP_WORD = re.compile(r"(?<![a-z])(backups?|bak|bkp)(?![a-z])")
_BACKUP_FOLDER = re.compile(r"(old[\W_])?(backups?|bak)[\W_\d]*", re.IGNORECASE)
_VERSION_FOLDER = re.compile(r"_?(old|archived?|prev(ious)?|v\d+|\d{4}[-_]\d\d[-_]\d\d)", re.IGNORECASE)
_COPY_MARK = re.compile(
    r"(?<![a-z])(copy( of| \d+)?|old|orig|original|prev|previous|archived?)(?![a-z])|\(\d+\)"
)
_PART_NUMBER = re.compile(r"(?<!\d)0\d\d+(-of-\d+)?|(?<=part)[_-]?\d+|(?<=shard)[_-]?\d+")
HEAD_BYTES = 2**16


def read_path(path: Path, options: ReadOptions) -> Reading:
    try:
        if path.is_dir():
            return _read_folder(path, options)
        if path.exists():
            reading = _read_file(path, options)
            if not parse_name(path.name)[0]:  # One split's own table is not divided again.
                siblings = sorted(path.parent.glob("[!.]*"))
                reading.split_lists = [
                    file for file in siblings if _is_text(file) and file.is_file() and file != path
                ]
            return reading
        files = expand_pattern(str(path))
        root = Path(os.path.commonpath([file.parent for file in files]))
        return _join({file.relative_to(root): _read_file(file, options) for file in files})
    except OSError as error:
        raise ModalignError(f"{error.filename or path} cannot be read: {error.strerror}.") from error


def _read_file(path: Path, options: ReadOptions) -> Reading:
    name = path.name.lower()
    if name.endswith((".tar", *GZIPPED_SUFFIXES)):
        return read_shard(path, options)
    if name.endswith(".parquet"):
        return read_parquet(path, options)
    if name.endswith(SPREADSHEET_SUFFIXES):
        raise NotACaptionFile(f'{path} is a spreadsheet. Save it as "CSV UTF-8".')
    if name.endswith((".zip", ".7z", ".rar", ".bz2", ".xz", ".zst")):
        raise NotACaptionFile(f"{path} is compressed. Unpack it first.")
    if modality_of(name) or not path.is_file():
        raise NotACaptionFile(
            f"{path} is not a caption file. Give the caption file, or the data set's folder."
        )
    text = read_text(path, options.encoding)
    if not text or text.isspace():
        raise NotACaptionFile(f"{path} is empty.")
    if name.removesuffix(".gz").endswith(JSON_SUFFIXES) or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return read_json(path, text, options)
    if is_token_file_name(name) or is_token_text(text):
        return read_token_file(path, text, options)
    return read_delimited(path, text, options)


def _join(readings: dict[Path, Reading]) -> Reading:
    """One reading of files, each with the split in its relative path."""
    labels = labels_of_files(readings)
    return join_readings(
        [part.name_split(labels.get(path), version_1_split_of_file(path)) for path, part in readings.items()]
    )


def _read_folder(folder: Path, options: ReadOptions) -> Reading:
    contents = _list_contents(folder, options)
    search = _Search(folder, options)
    tables = [path for path in contents.candidates if _kind(path) != "text"]
    found = search.likeliest(tables)
    captioned = sum(bool(sample.text) for sample in contents.samples)
    if options.asks_for_conversations or not (captioned or _are_plain(found)):
        conversations = search.likeliest(tables, conversations=True)
        if conversations and (options.asks_for_conversations or _are_plain(conversations) or not found):
            found, captioned = conversations, 0
    if not found and not captioned:
        texts = [path for path in contents.candidates if _kind(path) == "text"]
        found = search.likeliest(list(filter(contents.may_hold_captions, texts)))

    if found and (_are_plain(found) or not captioned or len(_media_names(found.values())) > captioned):
        found = _one_for_each_split(folder, found)
        reading = _join(found)
    elif captioned:
        reading = read_side_by_side(contents.samples, options)
    else:
        reading = _read_classes(contents, search.refusals, options)

    unread = [path for path in contents.candidates if path not in found]
    reading.split_lists = [
        folder / path for path in unread if path.suffix.lower() in (".txt", ".csv", ".tsv")
    ]
    if passed_over := [*contents.backups, *(path for path in unread if found and not _is_text(path))]:
        reading.notes.append(f"Not read as caption files: {examples(list(map(str, passed_over)))}.")
    return reading


@dataclass
class _Contents:
    """What a folder holds. All but the samples' paths are relative to it.

    Attributes:
        candidates: Files that may hold the captions.
        descriptions: Files such as x.json beside x.jpg, which are about that picture alone.
    """

    folder: Path
    samples: list[Sample]
    candidates: list[Path] = field(default_factory=list)
    descriptions: list[Path] = field(default_factory=list)
    backups: list[Path] = field(default_factory=list)

    @cached_property
    def media_names(self) -> set[str]:
        paths = [sample.first for sample in self.samples]
        return {path.name for path in paths} | {path.stem for path in paths if not path.stem.isdigit()}

    def may_hold_captions(self, path: Path) -> bool:
        """Whether a candidate's start names any of the media. One that is not plain text may."""
        if (
            path.suffix.lower() not in (".txt", ".csv", ".tsv", *JSON_SUFFIXES)
            or not (self.folder / path).is_file()
        ):
            return True
        with (self.folder / path).open("rb") as file:
            words = re.split(r"""[\n\t,;|"'/\\#]""", file.read(HEAD_BYTES).decode(errors="replace"))
        return any(
            word.strip() in self.media_names or word.partition(" ")[0] in self.media_names for word in words
        )


def _list_contents(folder: Path, options: ReadOptions) -> _Contents:
    files = list_files(folder)
    depth = len(folder.parts)
    current = [file for file in files if not any(map(_BACKUP_FOLDER.fullmatch, file.parts[depth:-1]))]
    contents = _Contents(folder, pair_files(current, options) or pair_files(files, options))
    sidecars = {sample.text for sample in contents.samples if sample.text}
    others = [file for file in files if not modality_of(file) and file not in sidecars]
    stems = (
        {path.with_suffix("") for sample in contents.samples for path in sample.paths.values()}
        if others
        else ()
    )
    for file in others:
        kind, path = _kind(file), file.relative_to(folder)
        if kind in ("table", "text", None) and file.with_suffix("") in stems:
            contents.descriptions.append(path)
        # Beside loose media, a .tar.gz is the archive that they came in.
        elif kind and not (kind == "gzipped shard" and contents.samples):
            contents.candidates.append(path)

    backups = _backups(contents, has_sidecars=bool(sidecars))
    if sidecars or len(backups) < len(contents.candidates):
        contents.backups = sorted(backups)
        contents.candidates = [path for path in contents.candidates if path not in backups]
    return contents


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def _kind(path: Path) -> str | None:
    name = path.name.lower()
    if name.endswith((".tar", *GZIPPED_SUFFIXES)):
        return "shard" if name.endswith(".tar") else "gzipped shard"
    name = name.removesuffix(".gz")
    if is_token_file_name(name):
        return "tokens"
    if name in METADATA_NAMES or name.endswith(".trans.txt"):  # LibriSpeech has one in each chapter's folder.
        return "metadata"
    if name.endswith(".parquet"):
        return "parquet"
    if name.startswith(("instances_", "person_keypoints_")):  # COCO's large files of other annotations.
        return None
    if name.endswith(".txt"):
        return "table" if _CAPTION_TEXT_FILE.search(name) or parse_name(name)[0] else "text"
    return "table" if name.endswith((".csv", ".tsv", *JSON_SUFFIXES, *SPREADSHEET_SUFFIXES)) else None


def _backups(contents: _Contents, has_sidecars: bool) -> set[Path]:
    """Files that say so, that are named like another but for "old" or "copy", or that lie in `v1/`."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]+", "", name)

    names = {path: str(path).lower() for path in contents.candidates}
    originals = set(map(letters, names.values()))
    backups = {
        path
        for path, name in names.items()
        if _BACKUP_WORD.search(name)
        or (_COPY_MARK.search(name) and letters(_COPY_MARK.sub("", name)) in originals)
    }
    if older := {path for path in names if any(map(_VERSION_FOLDER.fullmatch, path.parent.parts))}:
        depth = min(len(path.parts) for path in older)
        above = [path for path in names.keys() - backups if len(path.parts) < depth and _kind(path) != "text"]
        if has_sidecars or any(map(contents.may_hold_captions, above)):
            backups |= older
    return backups


class _Search:
    """Tries a folder's files as caption files, each at most once."""

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        self.folder, self.options = folder, options
        self.readings: dict[Path, Reading] = {}
        self.refusals: dict[Path, str] = {}

    def likeliest(self, paths: list[Path], conversations: bool = False) -> dict[Path, Reading]:
        """The first set that reads. One with inferred columns yields to a plain one of as many media."""
        inferred: dict[Path, Reading] = {}
        for files, by_split in _candidate_sets(paths):
            found = {
                path: self.readings[path]
                for path in files
                if self._reads(path) and self.readings[path].has_conversations == conversations
            }
            lacks_a_part = _kind(files[0]) in PARTS and len(found) < len(files)
            if lacks_a_part or (by_split and not _make_splits(labels_of_files(found).values())):
                continue
            if _are_plain(found):
                is_smaller = inferred and len(_media_names(found.values())) < len(
                    _media_names(inferred.values())
                )
                return inferred if is_smaller else found
            inferred = inferred or found
        return inferred

    def _reads(self, path: Path) -> bool:
        if path not in self.readings and path not in self.refusals:
            try:
                self.readings[path] = _read_file(self.folder / path, self.options)
            except NotACaptionFile as refusal:
                self.refusals[path] = str(refusal)
        return path in self.readings


def _are_plain(readings: dict[Path, Reading]) -> bool:
    """Whether any of them says by its columns' names that it holds media and captions."""
    return any(not part.inferred for part in readings.values())


def _media_names(readings: Iterable[Reading]) -> set[str]:
    return {media.name for part in readings for row in part.rows for media in row.media.values()}


def _candidate_sets(paths: list[Path]) -> list[tuple[list[Path], bool]]:
    """Sets of files that may hold the captions: first those with a file for each split, then from the top."""
    ranked = []
    for rank, kind in enumerate(KINDS):
        same = [path for path in paths if _kind(path) == kind]
        labels = labels_of_files(same)
        depths = sorted({len(path.parts) for path in same})
        for depth in depths if kind == "table" else depths[:1]:
            files = [path for path in same if kind != "table" or len(path.parts) == depth]
            named = {labels[path] for path in files if path in labels}
            if named and kind == "table":  # test/captions.csv completes train.csv.
                files += [path for path in labels if labels[path] not in named]
            by_split = [path for path in files if path in labels]
            if _make_splits(map(labels.__getitem__, by_split)) and (kind == "table" or by_split == files):
                # In splits/ or train/ they are the data's own. In v1/ they may be an earlier version's.
                plain = not any(parse_name(part)[1] for path in by_split for part in path.parent.parts)
                ranked.append(((0 if plain else depth, -1, rank), by_split, True))
            ranked.append(((depth, rank, 0), files, False))
    return [(files, by_split) for _, files, by_split in sorted(ranked, key=lambda entry: entry[0])]


def _make_splits(labels: Iterable[str]) -> bool:
    """Whether these name a split to train on and another."""
    present = set(labels)
    return len(present) > 1 and "train" in map(splits_of_labels(present).get, present)


def _one_for_each_split(folder: Path, readings: dict[Path, Reading]) -> dict[Path, Reading]:
    """Of several tables for the same rows, keep the one that is plainly the captions', or refuse."""
    if _kind(next(iter(readings))) in PARTS:
        return readings
    if _are_plain(readings):
        labels = labels_of_files(readings)
        plain = {labels.get(path) for path, part in readings.items() if not part.inferred}
        readings = {
            path: part
            for path, part in readings.items()
            if not part.inferred or labels.get(path) not in {None, *plain}
        }
    labels = labels_of_files(readings)
    by_split: dict[str | None, list[Path]] = {}
    for path in readings:
        by_split.setdefault(labels.get(path), []).append(path)

    def are_parts(paths: list[Path]) -> bool:
        """Numbered tables, or a split's tables of one name in several folders, that share no media."""
        names = {_PART_NUMBER.sub("", path.name if path in labels else str(path)) for path in paths}
        media = [_media_names([readings[path]]) for path in paths]
        return len(names) == 1 and sum(map(len, media)) == len(set().union(*media))

    if (None in by_split and len(by_split) > 1) or not all(
        len(paths) == 1 or are_parts(paths) for paths in by_split.values()
    ):
        shown = examples(list(map(str, readings)), 10)
        raise ModalignError(f"{folder} holds several caption files: {shown}. Give the one that you mean.")
    return readings


def _read_classes(contents: _Contents, refusals: dict[Path, str], options: ReadOptions) -> Reading:
    """Folder names are captions only if no file that could not be read is likely to hold the real ones."""
    folder, samples = contents.folder, contents.samples
    # A split list holds no captions, nor does a copy of it in another format.
    lists = {
        path.with_suffix(".txt")
        for path in contents.candidates
        if _is_text(path) and parse_name(path.name)[0]
    }
    suspects = [
        path
        for path in contents.candidates
        if path.with_suffix(".txt") not in lists and contents.may_hold_captions(path)
    ]
    suspects += [path for path in contents.descriptions if path.suffix.lower() in (".txt", ".json", ".lab")]
    if not suspects and not options.caption_column and (reading := read_class_folders(samples, folder)):
        return reading
    if messages := [refusals[path] for path in suspects or refusals if path in refusals]:
        raise NotACaptionFile("\n".join(messages[:5]))
    if suspects:
        raise ModalignError(
            f"{folder} holds no captions in a known layout. If {examples(list(map(str, suspects)), 1)} "
            "holds them, give that file, or its suffix as --caption-column. "
            "If they are the folders' names, move it away."
        )
    raise ModalignError(
        f"{folder} holds no captions: no CSV, TSV, JSON, JSON Lines, Parquet or tar file, "
        "no x.txt beside an x.jpg or x.wav, and no folder for each class."
    )
