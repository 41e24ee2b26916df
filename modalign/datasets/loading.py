"""From any source to `Pairs`: read rows, check them, merge them, settle splits."""

import functools
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from modalign.datasets.audio import Segment
from modalign.datasets.checking import Problem, check_rows
from modalign.datasets.items import ContentKey, Item, Pairs, content_key
from modalign.datasets.messages import counted, examples, printable
from modalign.datasets.near_copies import group_near_copies
from modalign.datasets.options import ConversationOptions, ReadOptions
from modalign.datasets.readers.memory import read_objects
from modalign.datasets.readers.named_splits import assign_splits
from modalign.datasets.readers.recognition import read_path
from modalign.datasets.readers.rows import Row
from modalign.datasets.scenes import cached_scenes, is_generated, names_task
from modalign.datasets.split_names import SPLITS
from modalign.datasets.splits import (
    complete_splits,
    is_split_by_question,
    remove_leaks,
    remove_repeated_conversations,
)
from modalign.errors import ModalignError
from modalign.progress import note

MAX_PROBLEMS_IN_ERROR = 200


def load_pairs(source: Any, *, prefer_conversations: bool = False, **options: Any) -> Pairs:
    """Read and check a data set.

    Args:
        source: A caption file, a folder or a pattern of shards; a list of `(media, captions)` tuples or
            of dicts; a Hugging Face data set; `Pairs`; or the name of generated scenes, such as "scenes".
        prefer_conversations: If the data has both captions and conversations, read the conversations.
        **options: The fields of `ReadOptions`.
    """
    pairs, problems = read_and_check(source, prefer_conversations, **options)
    if problems and not (options.get("skip_bad") and pairs.items):
        raise ModalignError(_refusal(pairs, problems))
    if not pairs.items:
        raise ModalignError(f"{pairs.name} holds no captioned pictures or sounds.")
    if problems:
        pairs.notes.append(f"Skipped {counted(pairs.skipped, 'bad row')}. The first: {problems[0].text}")
    return pairs


def read_pairs(data: Any, options: dict[str, Any], prefer_conversations: bool = False) -> Pairs:
    """`load_pairs`, with its notes printed."""
    pairs = load_pairs(data, prefer_conversations=prefer_conversations, **options)
    for remark in pairs.notes:
        note(remark)
    return pairs


def read_and_check(
    source: Any, prefer_conversations: bool = False, **options: Any
) -> tuple[Pairs, list[Problem]]:
    """The pairs that the good rows make, and what is wrong with the other rows."""
    known = [option.name for option in fields(ReadOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise ModalignError(f"Unknown option {examples(unknown)}. The options are: {', '.join(known)}.")
    if isinstance(source, Pairs):
        return source, []

    settings = (ConversationOptions if prefer_conversations else ReadOptions)(**options)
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
    has_conversations = any(item.conversations for item in items)
    items = (remove_repeated_conversations if has_conversations else remove_leaks)(items, notes)
    split_by_question = has_conversations and is_split_by_question(items, notes)
    items = group_near_copies(items, signatures, notes)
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
        split_by_question=split_by_question,
    )
    return pairs, problems


def _name_of(path: Path) -> str:
    path = Path(os.path.normpath(path.absolute()))
    return printable(path.name if path.is_dir() else f"{path.parent.name}/{path.name}")


def _merge(rows: list[Row], notes: list[str]) -> tuple[list[Item], dict[ContentKey, str]]:
    """One item for each content and split, with the texts of all its rows; and its version 1 split."""
    merged: dict[tuple[str, ContentKey, int], list[Row]] = {}
    key_of = functools.cache(content_key)
    for number, row in enumerate(rows):
        alone = 0 if row.media else number  # Conversations with text alone have no prefix to share.
        merged.setdefault((row.split or "train", key_of(tuple(row.attachments)), alone), []).append(row)

    copies: dict[str, None] = {}
    for first, *others in merged.values():
        names = {media.name for _, media in first.attachments} if others else ()
        copies |= {
            media.name: None for row in others for _, media in row.attachments if media.name not in names
        }
    if copies:
        notes.append(
            f"Merged with an earlier item of the same content: {counted(len(copies), 'file')} "
            f"({examples(list(copies))})."
        )

    recordings = {
        media.recording.digest
        for row, *_ in merged.values()
        for _, media in row.attachments
        if isinstance(media, Segment)
    }
    items, version_1_splits = [], {}
    for key in sorted(merged, key=lambda key: SPLITS.index(key[0])):  # The last split keeps it.
        if not merged[key][0].conversation:
            version_1_splits[key[1]] = merged[key][0].version_1_split or "train"
    for (split, *_), same in merged.items():
        wholes = {
            (one.recording if isinstance(one, Segment) else one).digest for _, one in same[0].attachments
        }
        groups = {group for row in same for group in row.groups} | (wholes & recordings)
        conversations = tuple(row.conversation for row in same if row.conversation)
        item = Item(same[0].media, tuple(row.caption for row in same), split, tuple(sorted(groups)))
        items.append(item.with_conversations(conversations) if conversations else item)
    return items, version_1_splits


def _refusal(pairs: Pairs, problems: list[Problem]) -> str:
    lines = [f"{pairs.name} has {counted(pairs.skipped, 'bad row')}:"]
    lines += [f"  {problem.text}" for problem in problems[:MAX_PROBLEMS_IN_ERROR]]
    if len(problems) > MAX_PROBLEMS_IN_ERROR:
        rest = len(problems) - MAX_PROBLEMS_IN_ERROR
        lines.append(f"  and {rest:,} more; `modalign inspect --json` lists all.")
    if pairs.items:
        lines.append("Fix them, or pass --skip-bad to leave them out.")
    else:
        lines.append("No row is usable, even with --skip-bad. If the media lie elsewhere, pass --media-root.")
    return "\n".join(lines)
