"""Running several batches at once on a CPU, each on cores of its own.

Dividing every small operation among all cores makes them wait for each other, and for the threads
that decode. Whole batches need no such meeting.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

MAX_WORKERS = 4  # Past this, they would wait for the interpreter lock.

Batch = TypeVar("Batch")
Result = TypeVar("Result")


@contextmanager
def batch_runner(
    run: Callable[[Batch], Result], concurrent: bool
) -> Iterator[Callable[[Sequence[Batch]], list[Result]]]:
    """Yield a function that gives `run`'s result for each batch, in order."""
    threads = torch.get_num_threads()
    workers = next(count for count in range(MAX_WORKERS, 0, -1) if threads % count == 0) if concurrent else 1
    pool = ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(threads // workers,))

    def run_all(batches: Sequence[Batch]) -> list[Result]:
        if not 1 < workers <= len(batches):
            return [run(batch) for batch in batches]
        try:
            return list(pool.map(run, batches))
        finally:
            torch.set_num_threads(threads)  # A worker's count has also become that of any new thread.

    try:
        yield run_all
    finally:
        pool.shutdown(cancel_futures=True)


def _take_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call resets its count, so that must come first.
    torch.set_num_threads(count)
