"""Independent jobs side by side, each on one core. That is faster than dividing each small operation.

Workers are forked, as a DataLoader's are on Linux. So they start at once, and share the loaded towers, the
features and any class that the user has registered.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from modalign import distributed
from modalign.errors import ModalignError

LEAST_WORKER_BYTES = 2 * 2**30

_inherited: list[Callable[[], Any]] = []  # A worker's jobs, which need not be picklable.


def run_jobs[Result](jobs: Sequence[Callable[[], Result]], device: torch.device) -> list[Result]:
    """Each job's result. The first error, or an interrupt, stops all of them."""
    workers = count_workers(len(jobs), device)
    if workers == 1:
        return [job() for job in jobs]
    # The first optimizer imports torch's compiler. Workers then share that.
    torch.optim.SGD([torch.zeros(1)])
    context = multiprocessing.get_context("fork")
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (jobs, lifeline, held_end))
    with pool, lifeline, held_end:
        try:
            futures = [pool.submit(_run, number) for number in range(len(jobs))]
            for future in as_completed(futures):
                future.result()
        except BrokenProcessPool as error:
            raise ModalignError(
                "A training process was killed, most likely for lack of memory. Finished work is kept. "
                "With OMP_NUM_THREADS=1, the same command goes on with one model at a time."
            ) from error
        pool.shutdown()
    return [future.result() for future in futures]


def count_workers(jobs: int, device: torch.device) -> int:
    """One, unless forking is safe, and jobs and memory suffice to keep most of torch's threads busy."""
    # Autograd's threads for an accelerator do not survive a fork, and macOS's libraries may crash after one.
    forks = sys.platform == "linux" and device.type == "cpu" and not torch.accelerator.is_available()
    if not forks or distributed.world_size() > 1 or multiprocessing.current_process().daemon:
        return 1
    # Training takes about as much again as the towers, which are most of this process.
    each = max(psutil.Process().memory_info().rss, LEAST_WORKER_BYTES)
    threads = torch.get_num_threads()
    workers = min(jobs, threads, psutil.virtual_memory().available // each)
    return workers if 2 * workers > threads else 1


def _start_worker(jobs: Sequence[Callable[[], Any]], lifeline: Connection, held_end: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork either.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _inherited[:] = jobs
    held_end.close()
    threading.Thread(target=_exit_with, args=(lifeline,), daemon=True).start()


def _exit_with(lifeline: Connection) -> None:
    """It closes when the parent gives up or is killed. Checkpoints are atomic, so any moment will do."""
    lifeline.poll(None)
    os._exit(1)


def _run(number: int) -> Any:
    return _inherited[number]()
