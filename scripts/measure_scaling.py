"""Time and peak memory of each stage as the data grows, on synthetic items. Linux only.

A small frozen encoder stands in for a pretrained one, so that the figures show modalign's own work.
"""

import argparse
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import modalign
from modalign.datasets import load_pairs
from modalign.encoders import Encoder, Tokens, register_encoder
from modalign.features.dataset import FeatureDataset

TOKENS, WIDTH, CODE = 64, 128, 8


class Projection(Encoder):
    width = WIDTH
    chunk_size = 512

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Buffer(torch.randn(CODE, WIDTH, generator=torch.Generator().manual_seed(0)))

    def cache_identity(self) -> dict[str, Any]:
        return {"encoder": "projection", "modality": self.modality}

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        return Tokens(inputs @ self.weight, mask)


@register_encoder("signal")
class Signal(Projection):
    modality = "signal"

    def prepare(self, raw: Path) -> Tensor:
        return torch.from_numpy(np.fromfile(raw, np.uint8) / np.float32(99)).expand(TOKENS, -1)


@register_encoder("numbers")
class Numbers(Projection):
    modality = "text"

    def prepare(self, raw: str) -> Tensor:
        return torch.tensor([float(word) / 99 for word in raw.split()]).expand(8, -1)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Anonymous memory is what must fit: mapped cache pages are dropped when memory is short."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    yield
    done.set()
    print(f"{name:<12}{time.perf_counter() - started:7.1f} s{peak / 1e3:7.0f} MB", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("items", type=int)
count = parser.parse_args().items

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    os.environ["MODALIGN_CACHE"] = str(folder / "cache")
    lines = ["signal,caption,split"]
    for number, code in enumerate(np.random.default_rng(0).integers(100, size=(count, CODE), dtype=np.uint8)):
        code.tofile(folder / f"{number}.bin")
        split = ("val", "test", *["train"] * 8)[number % 10]
        lines.append(f"{number}.bin,{' '.join(map(str, code))},{split}")
    (folder / "pairs.csv").write_text("\n".join(lines))
    with stage("reading"):
        pairs = load_pairs(folder / "pairs.csv", media_columns={"signal": "signal"})
    with stage("caching"):
        FeatureDataset.encode(pairs.items, {"signal": Signal(), "text": Numbers()}, torch.device("cpu"))
    with stage("training"):
        encoders = {"signal": "signal", "text": "numbers"}
        model = modalign.train(pairs, encoders=encoders, fusion="converter", epochs=1, out=folder / "model")
    with stage("evaluation"):
        modalign.evaluate(model, pairs)
    print(f"The features take {sum(file.stat().st_size for file in folder.rglob('rows.bin')) / 1e6:.0f} MB.")
