"""From any source to `Pairs`: read rows, check them, merge them into items, settle the splits."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from modalign.datasets.checking import separate_bad_rows
from modalign.datasets.items import Item, Pairs
from modalign.datasets.messages import counted, examples, printable
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.memory import read_objects
from modalign.datasets.readers.recognition import read_path
from modalign.datasets.readers.rows import Reading, Row
from modalign.datasets.readers.split_names import split_by_media_folders
from modalign.datasets.scenes import cached_scenes, is_generated, names_task
from modalign.datasets.splits import complete_splits, remove_leaks
from modalign.errors import ModalignError
from modalign.progress import note

MAX_PROBLEMS_IN_ERROR = 200


def load_pairs(source: Any, **options: Any) -> Pairs:
    """Read and check a data set.

    Args:
        source: A caption file, a folder or a pattern of shards; a list of `(media, captions)` tuples or
            of dicts; a Hugging Face data set; `Pairs`; or "scenes" or "scenes-joint" for generated ones.
        **options: The fields of `ReadOptions`.
    """
    pairs, problems = read_and_check(source, **options)
    if problems and not (options.get("skip_bad") and pairs.items):
        raise ModalignError(_refusal(pairs, problems))
    if not pairs.items:
        raise ModalignError(f"{pairs.name} holds no captioned pictures or sounds.")
    if problems:
        pairs.notes.append(f"Skipped {counted(pairs.skipped, 'bad row')}. The first: {problems[0]}")
    return pairs


def read_pairs(data: Any, options: dict[str, Any]) -> Pairs:
    """`load_pairs`, with its notes printed."""
    pairs = load_pairs(data, **options)
    for remark in pairs.notes:
        note(remark)
    return pairs


def read_and_check(source: Any, **options: Any) -> tuple[Pairs, list[str]]:
    """The pairs that the good rows make, and what is wrong with the other rows."""
    known = [option.name for option in fields(ReadOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise ModalignError(f"Unknown option {examples(unknown)}. The options are: {', '.join(known)}.")
    if isinstance(source, Pairs):
        return source, []

    settings = ReadOptions(**options)
    name, synthetic = "pairs", False
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on "~draft.csv")
        if names_task(source):
            path = cached_scenes(str(source))
        reading = read_path(path, settings)
        name, synthetic = _name_of(path), is_generated(path)
    else:
        reading = read_objects(source, settings)

    split_by_media_folders(reading)
    rows, problems = separate_bad_rows(_flag_missing_splits(reading))
    notes = list(dict.fromkeys(map(printable, reading.notes)))
    items = remove_leaks(_merge(rows, notes), notes)
    named = {item.content_key: item.split for item in items}
    items, carved = complete_splits(items, notes)
    origin = "the data" if any(row.split for row in rows) else None
    skipped = len(reading.rows) - len(rows)
    return Pairs(items, name, reading.layout, synthetic, notes, skipped, carved, origin, {}, named), problems


def _name_of(path: Path) -> str:
    path = Path(os.path.normpath(path.absolute()))
    return printable(path.name if path.is_dir() else f"{path.parent.name}/{path.name}")


def _flag_missing_splits(reading: Reading) -> list[Row]:
    """Where other rows name their split, a blank could hide a test item."""
    if not any(row.split for row in reading.rows):
        return reading.rows
    problem = "it names no split, though other rows do."
    return [row if row.split or row.problem else replace(row, problem=problem) for row in reading.rows]


def _merge(rows: list[Row], notes: list[str]) -> list[Item]:
    """One item for each content and split, with the captions of all its rows."""
    groups: dict[tuple[str, frozenset[tuple[str, str]]], list[Row]] = {}
    for row in rows:
        content = frozenset((modality, media.digest) for modality, media in row.media.items())
        groups.setdefault((row.split or "train", content), []).append(row)

    copies = {
        media.name: None
        for first, *others in groups.values()
        for row in others
        for modality, media in row.media.items()
        if media.name != first.media[modality].name
    }
    if copies:
        notes.append(
            f"Merged with an earlier item of the same content: {counted(len(copies), 'file')} "
            f"({examples(list(copies))})."
        )
    return [
        Item(group[0].media, tuple(row.caption for row in group), split)
        for (split, _), group in groups.items()
    ]


def _refusal(pairs: Pairs, problems: list[str]) -> str:
    lines = [f"{pairs.name} has {counted(pairs.skipped, 'bad row')}:"]
    lines += [f"  {problem}" for problem in problems[:MAX_PROBLEMS_IN_ERROR]]
    if len(problems) > MAX_PROBLEMS_IN_ERROR:
        lines.append(f"  and {len(problems) - MAX_PROBLEMS_IN_ERROR:,} more; `modalign inspect` lists all.")
    if pairs.items:
        lines.append("Mend them, or pass --skip-bad to leave them out.")
    else:
        lines.append("No row is usable, even with --skip-bad. If the media lie elsewhere, pass --media-root.")
    return "\n".join(lines)
