"""From any source to `Pairs`: read rows, check them, merge them into items, settle the splits."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from modalign.datasets.audio import Segment
from modalign.datasets.checking import Problem, check_rows
from modalign.datasets.items import ContentKey, Item, Pairs, content_key
from modalign.datasets.messages import counted, examples, printable
from modalign.datasets.near_copies import group_near_copies
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.memory import read_objects
from modalign.datasets.readers.named_splits import assign_splits
from modalign.datasets.readers.recognition import read_path
from modalign.datasets.readers.rows import Row
from modalign.datasets.scenes import cached_scenes, is_generated, names_task
from modalign.datasets.split_names import SPLITS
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
        pairs.notes.append(f"Skipped {counted(pairs.skipped, 'bad row')}. The first: {problems[0].text}")
    return pairs


def read_pairs(data: Any, options: dict[str, Any]) -> Pairs:
    """`load_pairs`, with its notes printed."""
    pairs = load_pairs(data, **options)
    for remark in pairs.notes:
        note(remark)
    return pairs


def read_and_check(source: Any, **options: Any) -> tuple[Pairs, list[Problem]]:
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

    if settings.group_column and reading.rows and "group" not in reading.columns:
        raise ModalignError(f"--group-column needs a table, and {name} has {reading.layout}.")
    split_source = assign_splits(reading, settings)
    will_carve = not {"val", "test"} <= {row.split for row in reading.rows}
    rows, problems, signatures = check_rows(reading.rows, sign=will_carve)

    notes = list(dict.fromkeys(map(printable, reading.notes)))
    items, version_1_splits = _merge(rows, notes)
    items = group_near_copies(remove_leaks(items, notes), signatures, notes)
    items, carved = complete_splits(items, notes)
    pairs = Pairs(
        items,
        name,
        reading.layout,
        synthetic,
        notes,
        skipped=len(reading.rows) - len(rows),
        carved=carved,
        split_source=split_source,
        columns=reading.columns,
        version_1_splits=version_1_splits,
    )
    return pairs, problems


def _name_of(path: Path) -> str:
    path = Path(os.path.normpath(path.absolute()))
    return printable(path.name if path.is_dir() else f"{path.parent.name}/{path.name}")


def _merge(rows: list[Row], notes: list[str]) -> tuple[list[Item], dict[ContentKey, str]]:
    """One item for each content and split, with the captions of all its rows; and its version 1 split."""
    merged: dict[tuple[str, ContentKey], list[Row]] = {}
    for row in rows:
        merged.setdefault((row.split or "train", content_key(row.media)), []).append(row)

    copies = {
        media.name: None
        for first, *others in merged.values()
        for row in others
        for modality, media in row.media.items()
        if media.name != first.media[modality].name
    }
    if copies:
        notes.append(
            f"Merged with an earlier item of the same content: {counted(len(copies), 'file')} "
            f"({examples(list(copies))})."
        )

    recordings = {
        media.recording.digest for row in rows for media in row.media.values() if isinstance(media, Segment)
    }
    items, version_1_splits = [], {}
    for split, content in sorted(merged, key=lambda key: SPLITS.index(key[0])):  # The last split keeps it.
        version_1_splits[content] = merged[split, content][0].version_1_split or "train"
    for (split, _), same in merged.items():
        media = same[0].media
        wholes = {(one.recording if isinstance(one, Segment) else one).digest for one in media.values()}
        groups = {group for row in same for group in row.groups} | (wholes & recordings)
        items.append(Item(media, tuple(row.caption for row in same), split, tuple(sorted(groups))))
    return items, version_1_splits


def _refusal(pairs: Pairs, problems: list[Problem]) -> str:
    lines = [f"{pairs.name} has {counted(pairs.skipped, 'bad row')}:"]
    lines += [f"  {problem.text}" for problem in problems[:MAX_PROBLEMS_IN_ERROR]]
    if len(problems) > MAX_PROBLEMS_IN_ERROR:
        rest = len(problems) - MAX_PROBLEMS_IN_ERROR
        lines.append(f"  and {rest:,} more; `modalign inspect --json` lists all.")
    if pairs.items:
        lines.append("Mend them, or pass --skip-bad to leave them out.")
    else:
        lines.append("No row is usable, even with --skip-bad. If the media lie elsewhere, pass --media-root.")
    return "\n".join(lines)
