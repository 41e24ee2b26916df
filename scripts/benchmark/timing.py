"""Timing contenders in turn, and printing a row."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
import torch.nn.functional as F

OURS = "modalign"


@dataclass
class Row:
    """`peers` run at their defaults and `tuned` at their best settings. `scale` extrapolates a sample."""

    work: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    quality: Callable[[dict[str, Any]], str]
    tuned: dict[str, Callable[[], Any]] = field(default_factory=dict)
    scale: dict[str, float] = field(default_factory=dict)
    flops: float | None = None
    once: bool = False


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


def report(row: Row, rounds: int, peak_flops: float) -> None:
    """Each contender's best round counts, so the first doubles as a warm-up."""
    contenders = {OURS: row.ours, **row.peers, **row.tuned}
    results, seconds, memory = {}, dict.fromkeys(contenders, float("inf")), dict.fromkeys(contenders, 0)
    for _ in range(1 if row.once else rounds):
        for name, run in contenders.items():
            results[name], took, rise = measure(run)
            seconds[name] = min(seconds[name], took * row.scale.get(name, 1))
            memory[name] = max(memory[name], rise)
    fastest = min(row.peers, key=seconds.__getitem__, default=None)
    print(f"\n{row.work}" + (f": {seconds[fastest] / seconds[OURS]:.2f}x {fastest}" if fastest else ""))
    for name in contenders:
        remark = " (extrapolated)" if name in row.scale else ""
        ratio = seconds[name] / seconds[OURS]
        print(f"  {name:<44}{seconds[name]:9.3f} s{ratio:8.2f}x{memory[name] / 1e6:7.0f} MB{remark}")
    share = f"; {row.flops / seconds[OURS] / peak_flops:.0%} of the matrix-product peak" if row.flops else ""
    print(f"  {row.quality(results)}{share}", flush=True)


def matrix_peak(dtype: torch.dtype, device: torch.device) -> float:
    """Operations a second of the best large matrix product that torch offers here."""
    from modalign.kernels import accelerate

    size = 1536 if device.type == "cpu" else 8192
    layer = torch.nn.Linear(size, size, bias=False, dtype=dtype, device=device).requires_grad_(False)
    inputs = torch.randn(size, size, dtype=dtype, device=device)
    accelerate(layer, lambda: [layer(inputs)])
    return 2 * size**3 / min(measure(lambda: layer(inputs)[0, 0].item())[1] for _ in range(15))


def worst_cosine(reference: str) -> Callable[[dict[str, Any]], str]:
    def check(results: dict[str, Any]) -> str:
        cosines = F.cosine_similarity(
            results[OURS].float().cpu(), torch.as_tensor(results[reference]).float().cpu()
        )
        return f"worst cosine with float32 {cosines.min():.4f}"

    return check
