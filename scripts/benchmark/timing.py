"""Timing contenders in turn, and printing a row."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil

OURS = "modalign"


@dataclass
class Row:
    """`peers` has each peer at each setting worth a try. Those `not_counted` are only shown."""

    work: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    quality: Callable[[dict[str, Any]], str]
    not_counted: tuple[str, ...] = ()


def measure(run: Callable[[], Any]) -> tuple[Any, float, int]:
    """The result, the seconds, and how far resident memory rose (child processes included)."""
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            try:
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            except psutil.NoSuchProcess:
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        started = time.perf_counter()
        return run(), time.perf_counter() - started, peak - before
    finally:
        done.set()
        watcher.join()


def report(row: Row, least_seconds: float) -> None:
    """All try once. Then we and the fastest peer take turns, until each has had `least_seconds`."""
    contenders = {OURS: row.ours, **row.peers}
    results: dict[str, Any] = {}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    memory = dict.fromkeys(contenders, 0)

    def run(name: str) -> None:
        results[name], took, rise = measure(contenders[name])
        times[name].append(took)
        memory[name] = max(memory[name], rise)

    for name in contenders:
        run(name)
        if times[name][0] < least_seconds / 2:  # So short a run was a warm-up.
            times[name].clear()
            run(name)
    admitted = [name for name in row.peers if not name.startswith(row.not_counted)]
    fastest = min(admitted, key=times.__getitem__, default=None)
    while short := [name for name in (OURS, fastest) if name and sum(times[name]) < least_seconds]:
        run(min(short, key=lambda name: sum(times[name])))

    seconds = {name: median(runs) for name, runs in times.items()}
    fastest = min(admitted, key=seconds.__getitem__, default=None)  # The turns may have changed it.
    print(f"\n{row.work}" + (f": {seconds[fastest] / seconds[OURS]:.2f}x {fastest}" if fastest else ""))
    for name in contenders:
        ratio, remark = seconds[name] / seconds[OURS], "" if name in (OURS, *admitted) else " (not counted)"
        print(f"  {name:<48}{seconds[name]:9.3f} s{ratio:8.2f}x{memory[name] / 1e6:7.0f} MB{remark}")
    print(f"  {row.quality(results)}", flush=True)
