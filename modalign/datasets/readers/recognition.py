"""Which layout a file, a folder or a pattern has."""

import os
import re
from collections.abc import Iterable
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
KINDS = ("tokens", "metadata", "shard", "parquet", "table", "gzipped shard")
PARTS = ("metadata", "shard", "parquet", "gzipped shard")
_CAPTION_TEXT_FILE = re.compile(r"caption|transcript|metadata|filelist")
_BACKUP_WORD = re.compile(r"(?<![a-z])(backups?|bak|bkp)(?![a-z])")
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
    files = list_files(folder)
    samples = pair_files(files, options)
    sidecars = {sample.text for sample in samples if sample.text}
    others = [file.relative_to(folder) for file in files if not modality_of(file) and file not in sidecars]
    stems = {path.with_suffix("") for sample in samples for path in sample.paths.values()} if others else ()
    candidates = [
        path
        for path in others
        if (kind := _kind(path))
        and not (kind == "table" and folder / path.with_suffix("") in stems)  # x.json describes x.jpg alone.
        and not (kind == "gzipped shard" and samples)  # The archive that the loose media came in.
    ]
    backups = _backups(candidates)

    attempts: dict[Path, Reading | NotACaptionFile] = {}
    found = _find_caption_files(
        folder, [path for path in candidates if path not in backups], options, attempts
    )
    if found and not (sidecars and all(part.inferred for part in found.values())):
        found = _one_for_each_split(folder, found)
        reading = _join(found)
        if unread := [
            str(path) for path in candidates if path not in found and (path in backups or not _is_text(path))
        ]:
            reading.notes.append(f"Not read as caption files: {examples(unread)}.")
    elif sidecars:
        reading = read_side_by_side(samples, options)
    else:
        refusals = {path: str(result) for path, result in attempts.items()}
        reading = _read_classes(folder, samples, others, refusals, options)
    reading.split_lists = [
        folder / path
        for path in candidates
        if path not in found and path not in backups and path.suffix.lower() in (".txt", ".csv", ".tsv")
    ]
    return reading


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
        return "table" if _CAPTION_TEXT_FILE.search(name) or parse_name(name)[0] else None
    return "table" if name.endswith((".csv", ".tsv", *JSON_SUFFIXES, *SPREADSHEET_SUFFIXES)) else None


def _backups(paths: list[Path]) -> set[Path]:
    """Files that say that they are backups, or that are named like another but for "old" or "copy"."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]+", "", text)

    names = {path: str(path).lower() for path in paths}
    originals = {letters(name) for name in names.values()}
    backups = {
        path
        for path, name in names.items()
        if _BACKUP_WORD.search(name)
        or (_COPY_MARK.search(name) and letters(_COPY_MARK.sub("", name)) in originals)
    }
    return backups if len(backups) < len(paths) else set()


def _find_caption_files(
    folder: Path, paths: list[Path], options: ReadOptions, attempts: dict[Path, Reading | NotACaptionFile]
) -> dict[Path, Reading]:
    """Read the likeliest set of files. One whose columns had to be inferred counts only if no other does."""
    inferred: dict[Path, Reading] = {}
    for files, by_split in _candidate_sets(paths):
        for path in files:
            if path not in attempts:
                try:
                    attempts[path] = _read_file(folder / path, options)
                except NotACaptionFile as refusal:
                    attempts[path] = refusal
        readings = {path: part for path in files if isinstance(part := attempts[path], Reading)}
        lacks_a_part = _kind(files[0]) in PARTS and len(readings) < len(files)
        if lacks_a_part or (by_split and not _make_splits(labels_of_files(readings).values())):
            continue
        if any(not part.inferred for part in readings.values()):
            return readings
        inferred = inferred or readings
    return inferred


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
    if any(not part.inferred for part in readings.values()):
        labels = labels_of_files(readings)
        plain = {labels.get(path) for path, part in readings.items() if not part.inferred}
        readings = {
            path: part
            for path, part in readings.items()
            if not part.inferred or labels.get(path) not in {None, *plain}
        }
    labels = labels_of_files(readings)
    names: dict[str | None, set[str]] = {}
    for path in readings:
        # Numbered parts make one table, and so do a split's tables of one name in several folders.
        name = path.name if path in labels else str(path)
        names.setdefault(labels.get(path), set()).add(_PART_NUMBER.sub("", name))
    if any(len(same) > 1 for same in names.values()) or (None in names and len(names) > 1):
        shown = examples(list(map(str, readings)), 10)
        raise ModalignError(f"{folder} holds several caption files: {shown}. Give the one that you mean.")
    return readings


def _read_classes(
    folder: Path, samples: list[Sample], others: list[Path], refusals: dict[Path, str], options: ReadOptions
) -> Reading:
    """Folder names are captions only if no file that could not be read is likely to hold the real ones."""
    stems = {sample.first.stem for sample in samples}
    names = {sample.first.name for sample in samples} | {stem for stem in stems if not stem.isdigit()}
    suspects = [
        path
        for path in others
        if (path.stem in stems and path.suffix.lower() in (".txt", ".json", ".lab"))
        or (_may_hold_captions(folder / path, names) and not (_is_text(path) and parse_name(path.name)[0]))
    ]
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


def _may_hold_captions(path: Path, media_names: set[str]) -> bool:
    if path.name.lower().endswith((".parquet", *SPREADSHEET_SUFFIXES)):
        return True
    if _kind(path) not in ("table", "metadata") or not path.is_file():
        return False
    if path.suffix.lower() == ".gz":
        return True
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES).decode(errors="replace")
    return not media_names.isdisjoint(word.strip() for word in re.split(r"""[\n\t,;|"'/\\#]""", head))
