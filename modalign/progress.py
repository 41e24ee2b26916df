"""Notes and progress, on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

LOG_INTERVAL_SECONDS = 15
_showing = ContextVar("showing", default=False)


def note(message: str) -> None:
    """Tell the user something. Under torchrun, the first process speaks for all."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. Work that is part of other shown work stays silent."""
    if _showing.get():
        yield lambda count: None
        return
    _showing.set(True)
    try:
        with _display(label, total, done) as advance:
            yield advance
    finally:
        _showing.set(False)


@contextmanager
def _display(label: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; a line now and then in a log or notebook, or where processes share a terminal."""
    import multiprocessing

    if sys.stderr.isatty() and "RANK" not in os.environ and not multiprocessing.parent_process():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return

    first = done
    started = logged = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        now = time.monotonic()
        if now - logged >= LOG_INTERVAL_SECONDS and done > first:
            logged = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - first)))
            note(f"{label}: {done:,} of {total:,}, {left} left")

    yield advance
