"""How inputs reach an encoder: in batches of like length, in windows, and in threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat, takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign.datasets.modality import as_list as as_list
from modalign.encoders.tokens import Tokens

MAX_PADDING_SHARE = 0.2
MAX_MEAN_ELEMENTS = 2**20  # A picture of 590 pixels a side, or two minutes of log-mel frames.
QUEUED_PER_THREAD = 2
MAX_WORKERS = 4  # Past this, they would wait for the interpreter lock.


def length_buckets(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Indices into `sizes`, shortest first, in batches that stay within `budget` when padded.

    An item above the budget is a batch of its own.
    """
    batches: list[list[int]] = []
    real = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__):
        size = sizes[index]
        padded = size * (len(batches[-1]) + 1) if batches else 0
        # A little padding is cheaper than one more small batch.
        if not batches or padded > budget or padded - real - size > MAX_PADDING_SHARE * budget:
            batches.append([])
            real = 0
        batches[-1].append(index)
        real += size
    return batches


def restore_order[Result](batches: Iterable[tuple[Sequence[int], Iterable[Result]]]) -> list[Result]:
    """Each batch's places and results in; all results out, in the order of their places."""
    results = {place: result for batch in batches for place, result in zip(*batch, strict=True)}
    return [results[place] for place in range(len(results))]


def chunks_within[Item](
    items: Iterable[Item], budget: int, size_of: Callable[[Item], int], max_count: int | None = None
) -> Iterator[list[Item]]:
    """Cut a stream into chunks to hold in memory, each ending with the item that fills `budget`.

    It never reads ahead, so a bad input loses no chunk before it, and a resumed run forms the same chunks.
    """
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= budget or len(chunk) == max_count:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def in_windows(run: Callable[[Tensor, Tensor], Tokens], inputs: Tensor, mask: Tensor, window: int) -> Tokens:
    """Run on fixed windows over the whole length, and lay the results end to end."""
    if torch.compiler.is_exporting():
        return _windows_as_batch(run, inputs, mask, window)
    windows = zip(inputs.split(window, 1), mask.split(window, 1), strict=True)
    return Tokens.join([run(part, part_mask) for part, part_mask in windows])


def _windows_as_batch(
    run: Callable[[Tensor, Tensor], Tokens], inputs: Tensor, mask: Tensor, window: int
) -> Tokens:
    """The same real tokens with no loop, whose count an exported graph would fix."""
    items, length = mask.shape
    count, size = (length + window - 1) // window, torch.sym_min(length, window)
    places = torch.arange(count)[:, None] * window + torch.arange(size)
    # Places past the end all read one appended, masked element.
    places = places.clamp(max=length)
    inputs = F.pad(inputs, (0, 0) * (inputs.dim() - 2) + (0, 1))
    tokens = run(inputs[:, places].flatten(0, 1), F.pad(mask, (0, 1))[:, places].flatten(0, 1))
    return Tokens(*(part.unflatten(0, (items, count)).flatten(1, 2) for part in tokens))


def prefetch_chunks(
    prepare: Callable[[Any], Tensor], raws: Iterable[Any], size: int
) -> Iterator[list[Tensor]]:
    """Chunks of `size` prepared inputs, in order, or of fewer where they are large.

    Threads prepare them one chunk ahead, in bounded memory. A DataLoader's workers are processes,
    which would have to pickle the encoder and copy every tensor back.
    """
    threads = torch.get_num_threads()
    pool, gatherer = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)
    prepared = pool.map(prepare, raws, buffersize=QUEUED_PER_THREAD * threads - 1)
    chunks = chunks_within(prepared, size * MAX_MEAN_ELEMENTS, Tensor.numel, max_count=size)
    try:
        yield from takewhile(len, gatherer.map(lambda source: next(source, []), repeat(chunks), buffersize=1))
    finally:
        pool.shutdown(cancel_futures=True)  # First, so that Ctrl-C does not wait for a whole chunk.
        gatherer.shutdown(cancel_futures=True)


@contextmanager
def batch_runner[Item, Result](
    run: Callable[[Item], Result], concurrent: bool
) -> Iterator[Callable[[Sequence[Item]], list[Result]]]:
    """Yield a function that gives `run`'s result for each batch, in order.

    If `concurrent`, several batches run at once, each on cores of its own. Dividing every small
    operation among all cores would make them wait for each other, and for the threads that decode.
    """
    threads = torch.get_num_threads()
    workers = next(count for count in range(MAX_WORKERS, 0, -1) if threads % count == 0) if concurrent else 1
    pool = ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(threads // workers,))

    def run_all(batches: Sequence[Item]) -> list[Result]:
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
