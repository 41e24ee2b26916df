"""Find every bad row before long work starts, by decoding each file once."""

import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

from modalign.datasets.audio import mono_blocks
from modalign.datasets.images import load_image
from modalign.datasets.limits import MAX_CAPTION_CHARACTERS
from modalign.datasets.media import Media
from modalign.datasets.messages import examples, printable
from modalign.datasets.near_copies import PICTURE_SIDE, picture_signature, sound_signature
from modalign.datasets.readers.rows import Row
from modalign.errors import ModalignError
from modalign.progress import progress

MAX_THREADS = 8
FILES_PER_TASK = 16

# Quoted values, paths and numbers: what differs between two faults of one cause.
_PARTICULARS = re.compile(r"(?<!\w)'[^']*'|\S*\w[./\\]\w\S*(?<![.,:])|\b\d[\d,]*\b")

type Entry = tuple[str, Media]  # With its modality.


class Problem(NamedTuple):
    """`text` says where and what. Its `cause` is the same for all problems of one kind."""

    text: str
    cause: str
    rows: int


def check_rows(rows: list[Row], sign: bool) -> tuple[list[Row], list[Problem], dict[str, bytes]]:
    """The good rows, the problems with the others, and if `sign`, the training media's signatures."""
    entries = list(dict.fromkeys(entry for row in rows for entry in row.attachments))
    to_sign = {media for row in rows if sign and row.split in (None, "train") for _, media in row.attachments}
    faults, signatures = _decode_all(entries, to_sign)
    good = []
    bad: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        # A broken file is one problem, however many rows name it; a row's own problems stay apart.
        found = (
            [(faults[entry], "") for entry in dict.fromkeys(row.attachments) if entry in faults]
            if faults
            else []
        )
        if own := row.problem or _row_fault(row):
            found.append((own, row.place))
        for problem in found:
            bad.setdefault(problem, []).append(row)
        if not found:
            good.append(row)
    return good, [_problem(fault, its_rows) for (fault, _), its_rows in bad.items()], signatures


def _problem(fault: str, rows: list[Row]) -> Problem:
    cause = fault
    for _, media in rows[0].attachments:
        cause = cause.replace(media.name, "the file")
    cause = re.sub(r"^\.\.\.", "the file", _PARTICULARS.sub("...", cause))
    places = examples(list(dict.fromkeys(row.place for row in rows)), 5)
    return Problem(f"{places}: {printable(fault)}", printable(cause), len(rows))


def _row_fault(row: Row) -> str | None:
    if row.conversation:
        faults = (_text_fault(turn.text) for turn in row.conversation.turns)
        return next((f"a turn {fault}" for fault in faults if fault), None)
    if not row.media:
        return "it names no picture or sound."
    fault = _text_fault(row.caption) if row.caption else "is empty."
    return fault and f"the caption of {next(iter(row.media.values())).name} {fault}"


def _text_fault(text: str) -> str | None:
    if len(text) > MAX_CAPTION_CHARACTERS:
        return f"is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters."
    try:
        text.encode()
    except UnicodeEncodeError:  # Half of an emoji's JSON escape, which tokenizers refuse.
        return "holds half of a Unicode surrogate pair."
    return None


def media_faults(entries: list[Entry]) -> dict[Entry, str]:
    return _decode_all(entries, ())[0]


def _decode_all(
    entries: list[Entry], to_sign: Collection[Media]
) -> tuple[dict[Entry, str], dict[str, bytes]]:
    """What is wrong with each broken entry, and the signatures by digest."""
    faults, signatures = {}, {}

    def decode(task: tuple[Entry, ...]) -> int:
        for modality, media in task:
            try:
                signature = _decode(modality, media, media in to_sign)
                digest = media.digest  # Hash while the file is in the page cache.
            except ModalignError as error:
                faults[modality, media] = str(error)
                continue
            if signature:
                signatures[digest] = signature
        return len(task)

    pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
    try:
        with progress("Checking files", len(entries)) as advance:
            for count in pool.map(decode, batched(entries, FILES_PER_TASK, strict=False)):
                advance(count)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the queue.
    return faults, signatures


def _decode(modality: str, media: Media, sign: bool) -> bytes | None:
    """Decode to the end, since only that finds truncation."""
    if modality == "image":
        picture = load_image(media, min_side=PICTURE_SIDE if sign else 1)
        return picture_signature(picture) if sign else None
    if modality == "audio":
        if sign:
            return sound_signature(mono_blocks(media))
        for _ in mono_blocks(media):
            pass
    return None
