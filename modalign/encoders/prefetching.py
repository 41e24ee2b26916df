"""Preparing inputs in threads, a chunk ahead of the encoder, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

MAX_MEAN_ELEMENTS = 2**20  # A picture of 590 pixels a side, or two minutes of log-mel frames.
QUEUED_PER_THREAD = 2


def prefetch_chunks(
    prepare: Callable[[Any], Tensor], raws: Iterable[Any], size: int
) -> Iterator[list[Tensor]]:
    """Chunks of `size` prepared inputs, in order, or of fewer where they are large."""
    threads = torch.get_num_threads()
    pool, gatherer = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)

    def in_order() -> Iterator[Tensor]:
        queue: deque[Future[Tensor]] = deque()
        for raw in raws:
            queue.append(pool.submit(prepare, raw))
            if len(queue) >= QUEUED_PER_THREAD * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()

    prepared = in_order()
    try:
        ahead = gatherer.submit(_next_chunk, prepared, size)
        while chunk := ahead.result():
            ahead = gatherer.submit(_next_chunk, prepared, size)
            yield chunk
    finally:
        pool.shutdown(cancel_futures=True)  # First, so that Ctrl-C does not wait for a whole chunk.
        gatherer.shutdown()


def _next_chunk(prepared: Iterator[Tensor], size: int) -> list[Tensor]:
    """Where it ends depends on its own inputs alone, so a resumed run forms the same chunks."""
    chunk, elements = [], 0
    for tensor in prepared:
        chunk.append(tensor)
        elements += tensor.numel()
        if len(chunk) == size or elements >= size * MAX_MEAN_ELEMENTS:
            break
    return chunk
