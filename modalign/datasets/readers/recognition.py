"""Which layout a file, a folder or a pattern has."""

import os
import re
from pathlib import Path

from modalign.datasets.listing import list_files
from modalign.datasets.messages import examples
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.delimited import read_delimited
from modalign.datasets.readers.flickr import is_token_file_name, is_token_text, read_flickr
from modalign.datasets.readers.json_files import read_json
from modalign.datasets.readers.parquet import read_parquet
from modalign.datasets.readers.patterns import expand_pattern
from modalign.datasets.readers.rows import NotACaptionFile, Reading, join_readings
from modalign.datasets.readers.shards import read_shard
from modalign.datasets.readers.side_by_side import Sample, pair_files, read_sample
from modalign.datasets.readers.split_names import split_in_name
from modalign.datasets.readers.text import read_text
from modalign.errors import ModalignError

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def read_path(path: Path, options: ReadOptions) -> Reading:
    try:
        if path.is_dir():
            return _read_folder(path, options)
        if path.exists():
            return _read_file(path, options)
        if not (files := expand_pattern(str(path))):
            raise ModalignError(f"No file matches {path}.")
        root = Path(os.path.commonpath([file.parent for file in files]))
        return _read_parts(files, root, options)
    except OSError as error:
        raise ModalignError(f"{error.filename or path} cannot be read: {error.strerror}.") from error


def _read_file(path: Path, options: ReadOptions) -> Reading:
    name = path.name.lower()
    if name.endswith(SHARD_SUFFIXES):
        return read_shard(path, options)
    if name.endswith(".parquet"):
        return read_parquet(path, options)
    if name.endswith(SPREADSHEET_SUFFIXES):
        raise NotACaptionFile(f'{path} is a spreadsheet. Save it as "CSV UTF-8".')
    if name.endswith((".zip", ".gz")):
        raise NotACaptionFile(f"{path} is compressed. Unpack it first.")
    if modality_of(name) or not path.is_file():
        raise NotACaptionFile(
            f"{path} is not a caption file. Give the caption file, or the data set's folder."
        )
    text = read_text(path, options.encoding)
    if not text or text.isspace():
        raise NotACaptionFile(f"{path} is empty.")
    if name.endswith(JSON_SUFFIXES) or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return read_json(path, text, options)
    if is_token_file_name(name) or is_token_text(text):
        return read_flickr(path, text, options)
    return read_delimited(path, text, options)


def _read_parts(files: list[Path], root: Path, options: ReadOptions) -> Reading:
    return join_readings(
        [(_read_file(file, options), split_in_name(file.relative_to(root))) for file in files]
    )


def _read_folder(folder: Path, options: ReadOptions) -> Reading:
    files = list_files(folder)
    if tokens := [file for file in files if is_token_file_name(file.name)]:
        return _read_tables(tokens, folder, options)
    if metadata := [file for file in files if file.name.lower() in METADATA_NAMES]:
        if len({file.parent for file in metadata}) < len(metadata):
            raise _several(folder, metadata)
        return _read_parts(metadata, folder, options)

    samples = pair_files(files, options)
    refusals: list[ModalignError] = []
    sets = _candidate_sets(files, samples)
    for candidates in sets:
        try:
            if candidates[0].name.lower().endswith(TABLE_SUFFIXES):
                return _read_tables(candidates + _other_splits(candidates, sets, folder), folder, options)
            return _read_parts(candidates, folder, options)
        except NotACaptionFile as refusal:
            refusals.append(refusal)
    if any(text for _, text in samples):
        return _read_side_by_side(samples, options)
    raise next(iter(refusals), None) or ModalignError(
        f"{folder} holds no captions: no CSV, TSV, JSON, JSON Lines, Parquet or tar file, "
        "and no x.txt beside an x.jpg or x.wav."
    )


def _candidate_sets(files: list[Path], samples: list[Sample]) -> list[list[Path]]:
    """Sets of files that may hold the captions, the likeliest first: nearer the top, then by kind."""
    media_stems = {str(path).rpartition(".")[0] for paths, _ in samples for path in paths.values()}
    sidecars = {text for _, text in samples}
    tables = [
        file
        for file in files
        if file.name.lower().endswith(TABLE_SUFFIXES + SPREADSHEET_SUFFIXES)
        and file not in sidecars
        and str(file).rpartition(".")[0] not in media_stems
        and (file.suffix.lower() != ".txt" or "caption" in file.name.lower())
    ]
    # COCO keeps large files of other annotations beside its captions.
    tables = [file for file in tables if not file.name.startswith(("instances_", "person_keypoints_"))]
    sets = [
        [file for file in files if file.name.lower().endswith(SHARD_SUFFIXES[0])],
        [file for file in files if file.name.lower().endswith(".parquet")],
        *([file for file in tables if len(file.parts) == depth] for depth in {len(f.parts) for f in tables}),
        [file for file in files if file.name.lower().endswith(SHARD_SUFFIXES[1:])] if not samples else [],
    ]
    return sorted(filter(None, sets), key=lambda group: min(len(file.parts) for file in group))


def _other_splits(tables: list[Path], sets: list[list[Path]], folder: Path) -> list[Path]:
    """What completes tables that are named after splits, such as `test/test.csv` for `train.csv`."""
    named = {split_in_name(file.relative_to(folder)) for file in tables}
    if named == {None}:
        return []
    return [
        file
        for group in sets
        for file in group
        if file.name.lower().endswith(TABLE_SUFFIXES)
        and split_in_name(file.relative_to(folder)) not in {None, *named}
    ]


def _read_tables(files: list[Path], folder: Path, options: ReadOptions) -> Reading:
    """Read the one caption file among `files`, or one for each split."""
    readings, refusals = {}, []
    for file in files:
        try:
            readings[file] = _read_file(file, options)
        except NotACaptionFile as refusal:
            refusals.append((file, str(refusal)))
    if not readings:
        raise NotACaptionFile("\n".join(message for _, message in refusals[:5]))
    splits = [split_in_name(file.relative_to(folder)) for file in readings]
    if len(readings) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise _several(folder, list(readings))
    reading = join_readings(list(zip(readings.values(), splits, strict=True)))
    if refusals:
        reading.notes.append(f"Not read as caption files: {examples([file.name for file, _ in refusals])}.")
    return reading


def _several(folder: Path, files: list[Path]) -> ModalignError:
    names = examples([str(file.relative_to(folder)) for file in files], 10)
    return ModalignError(f"{folder} holds several caption files: {names}. Give the one that you mean.")


def _read_side_by_side(samples: list[Sample], options: ReadOptions) -> Reading:
    reading = Reading("captions beside their media")
    for sample in samples:
        reading.rows += read_sample(sample, options.encoding)
    if len(reading.rows) > len(samples):
        reading.notes.append("Each line of a caption file is taken as one caption.")
    return reading
