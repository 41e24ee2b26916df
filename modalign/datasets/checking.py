"""Find every bad row before long work starts."""

import os
from concurrent.futures import ThreadPoolExecutor

from modalign.datasets.audio import mono_blocks
from modalign.datasets.images import load_image
from modalign.datasets.limits import MAX_CAPTION_CHARACTERS
from modalign.datasets.media import Media
from modalign.datasets.messages import examples, printable
from modalign.datasets.readers.rows import Row
from modalign.errors import ModalignError
from modalign.progress import progress

MAX_THREADS = 8
FILES_PER_TASK = 16


def separate_bad_rows(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Return the good rows, and a line for each problem with the others."""
    faults = media_faults(list(dict.fromkeys(entry for row in rows for entry in row.media.items())))
    good = []
    places: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        # A broken file is one problem, however many rows name it; a row's own problems stay apart.
        found = [(faults[entry], "") for entry in row.media.items() if entry in faults]
        if own := row.problem or _row_fault(row):
            found.append((own, row.place))
        for problem in found:
            places.setdefault(problem, {})[row.place] = None
        if not found:
            good.append(row)
    return good, [f"{examples(list(at), 5)}: {printable(fault)}" for (fault, _), at in places.items()]


def _row_fault(row: Row) -> str | None:
    if not row.media:
        return "it names no picture or sound."
    name = next(iter(row.media.values())).name
    if not row.caption:
        return f"the caption of {name} is empty."
    if len(row.caption) > MAX_CAPTION_CHARACTERS:
        return f"the caption of {name} is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters."
    try:
        row.caption.encode()
    except UnicodeEncodeError:  # Half of an emoji's JSON escape, which tokenizers refuse.
        return f"the caption of {name} holds half of a Unicode surrogate pair."
    return None


def media_faults(entries: list[tuple[str, Media]]) -> dict[tuple[str, Media], str]:
    tasks = [entries[start : start + FILES_PER_TASK] for start in range(0, len(entries), FILES_PER_TASK)]
    faults = {}
    pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
    try:
        with progress("Checking files", len(entries)) as advance:
            results = pool.map(lambda task: [_media_fault(*entry) for entry in task], tasks)
            for task, found in zip(tasks, results, strict=True):
                faults.update({entry: fault for entry, fault in zip(task, found, strict=True) if fault})
                advance(len(task))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the queue.
    return faults


def _media_fault(modality: str, media: Media) -> str | None:
    """Decode to the end, since only that finds truncation, and hash while the file is in the page cache."""
    try:
        if modality == "image":
            load_image(media, min_side=1)
        elif modality == "audio":
            for _ in mono_blocks(media):
                pass
        _ = media.digest
    except ModalignError as error:
        return str(error)
    return None
