"""The files of one encoder's cached features: an append-only table of rows, and its index.

Rows reach the disk before the index names them, so a kill or a full disk leaves at worst some
rows that nothing refers to. Writers take a lock; readers need none.
"""

import math
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from modalign.errors import ModalignError
from modalign.features.table import Features
from modalign.storage import read_versioned, write_versioned

RECORD = np.dtype([("key", "V16"), ("start", "<i8"), ("length", "<i8"), ("ends_chunk", "<i8")])


class FeatureStore:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder = folder
        self.identity = identity
        folder.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(folder / "lock")

    def records(self) -> np.ndarray:
        """The index, less any chunk that was only partly written."""
        index = self.folder / "index.bin"
        content = index.read_bytes() if index.exists() else b""
        records = np.frombuffer(content, RECORD, count=len(content) // RECORD.itemsize)
        return records[: np.flatnonzero(records["ends_chunk"]).max(initial=-1) + 1]

    def places(self) -> dict[bytes, tuple[int, int]]:
        """Start and length by key. Where two runs wrote one key, the first stands for both."""
        return {key: (start, length) for key, start, length, _ in reversed(self.records().tolist())}

    def append(self, keys: Sequence[bytes], entries: Sequence[Tensor]) -> None:
        rows = _stored_form(entries, torch.half)
        records = np.zeros(len(keys), RECORD)
        records["key"] = keys
        records["length"] = [len(entry) for entry in entries]
        records["ends_chunk"][-1] = 1
        with self.lock:
            if not (self.folder / "features.json").exists():
                layout = {"dtype": rows.dtype.name, "row_shape": rows.shape[1:], "identity": self.identity}
                write_versioned(self.folder / "features.json", "cache", layout, version=1)
            whole = self.records()
            end = int(whole["start"][-1] + whole["length"][-1]) if len(whole) else 0
            records["start"] = end + records["length"].cumsum() - records["length"]
            _write_at(self.folder / "rows.bin", end * rows[0].nbytes, rows)
            _write_at(self.folder / "index.bin", whole.nbytes, records)

    def read(self, keys: Sequence[bytes]) -> Features:
        places = self.places()
        layout = read_versioned(self.folder / "features.json", "cache")
        starts, lengths = torch.tensor([places[key] for key in keys]).T
        shape = (int((starts + lengths).max()), *layout["row_shape"])
        rows = self.folder / "rows.bin"
        if not rows.exists() or rows.stat().st_size < math.prod(shape) * np.dtype(layout["dtype"]).itemsize:
            raise ModalignError(f"The feature cache {self.folder} is damaged. Run: modalign cache --clear")
        return Features(_map(rows, layout["dtype"], shape), starts, lengths)


def temporary_features(
    chunks: Iterable[Sequence[Tensor]], folder: Path, dtype: torch.dtype = torch.half
) -> Features:
    """Features for one run, in a nameless file that vanishes with the process, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    counts: list[int] = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for entries in chunks:
            rows = _stored_form(entries, dtype)
            file.write(rows.data)
            counts += [len(entry) for entry in entries]
        file.flush()
        table = _map(file, rows.dtype.name, (sum(counts), *rows.shape[1:]))
    lengths = torch.tensor(counts)
    return Features(table, lengths.cumsum(0) - lengths, lengths)


def _stored_form(entries: Sequence[Tensor], dtype: torch.dtype) -> np.ndarray:
    rows = torch.cat(list(entries))
    if rows.is_floating_point():
        rows = rows.to(dtype)
        if not rows.isfinite().all():
            raise ModalignError(
                "An encoder gave a value that is NaN, or above the 65,504 that the feature cache holds. "
                "Scale its inputs down in `prepare`."
            )
    return rows.cpu().numpy()


def _write_at(path: Path, offset: int, content: np.ndarray) -> None:
    with path.open("ab") as file:
        if file.tell() < offset:
            raise ModalignError(f"The feature cache {path.parent} is damaged. Run: modalign cache --clear")
        file.truncate(offset)
        file.write(content.tobytes())
        file.flush()
        os.fsync(file.fileno())


def _map(file: Path | IO[bytes], dtype: str, shape: tuple[int, ...]) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors.
        return torch.from_numpy(np.memmap(file, dtype, mode="r", shape=shape))
