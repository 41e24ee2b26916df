"""Record a step's kernels once, and launch them as one: a small model keeps a GPU waiting on Python."""

import threading
from collections.abc import Callable
from functools import cache

import torch


class Recorder:
    """A device's graphs share one pool of memory, so they all run in turn, on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.lock = device, torch.cuda.Stream(device), threading.Lock()
        self.latest: torch.cuda.CUDAGraph | None = None  # A pool lasts only while some graph holds it.

    def record(self, run: Callable[[], object]) -> Callable[[], None]:
        """What replays `run`, which must read and write tensors that exist already, and never wait."""
        # Not `torch.cuda.graph`, which first empties the allocator's cache.
        with self.lock, torch.cuda.stream(self.stream):
            with torch.inference_mode(False):  # The generator's state is made here, and outlives the caller.
                graph, pool = torch.cuda.CUDAGraph(), self.latest.pool() if self.latest else None
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
            self.latest = graph

        def replay() -> None:
            caller = torch.cuda.current_stream(self.device)
            with self.lock, torch.cuda.stream(self.stream):
                self.stream.wait_stream(caller)
                graph.replay()
                caller.wait_stream(self.stream)

        return replay


recorder = cache(Recorder)
