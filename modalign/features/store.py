"""The feature cache on disk: for each encoder, an append-only table of rows and its index.

Rows reach the disk before the index names them, so a kill or a full disk leaves at worst some
rows that nothing refers to. Importing this does not import torch.
"""

import math
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from modalign.errors import ModalignError
from modalign.storage import PARTIAL_SUFFIX, cache_root, locked, read_versioned, write_versioned

RECORD = np.dtype([("key", "V16"), ("start", "<i8"), ("length", "<i8"), ("ends_chunk", "<i8")])
ROWS_FILE, INDEX_FILE, LAYOUT_FILE, LOCK_FILE = "rows.bin", "index.bin", "features.json", "lock"
# The rows come first: Windows cannot delete them while a run has them mapped, and then all must stay.
STORE_FILES = (ROWS_FILE, INDEX_FILE, LAYOUT_FILE, LAYOUT_FILE + PARTIAL_SUFFIX)
LAYOUT_VERSION = 1
CLEAR_WAIT_SECONDS = 30


class FeatureStore:
    """One encoder's rows, by the key of each input. Several processes may share it."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder = folder
        self.identity = identity

    def places(self) -> dict[bytes, tuple[int, int]]:
        """Start and length by key. Where two runs wrote one key, the first stands for both."""
        return {key: (start, length) for key, start, length, _ in reversed(self._records().tolist())}

    def append(self, keys: Sequence[bytes], lengths: Sequence[int], rows: np.ndarray) -> None:
        records = np.zeros(len(keys), RECORD)
        records["key"], records["length"] = keys, lengths
        records["ends_chunk"][-1] = 1
        with locked(self.folder / LOCK_FILE, wait_seconds=-1):
            if not (self.folder / LAYOUT_FILE).exists():
                layout = {"dtype": rows.dtype.name, "row_shape": rows.shape[1:], "identity": self.identity}
                write_versioned(self.folder / LAYOUT_FILE, "cache", layout, LAYOUT_VERSION)
            whole = self._records()
            end = int(whole["start"][-1] + whole["length"][-1]) if len(whole) else 0
            records["start"] = end + records["length"].cumsum() - records["length"]
            # Windows cannot shorten a file that another run has mapped. Rows past the end do no harm.
            self._write_at(ROWS_FILE, end * rows[0].nbytes, rows, truncate=False)
            self._write_at(INDEX_FILE, whole.nbytes, records, truncate=True)

    def read(self, keys: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The memory-mapped rows, and each key's start and length. None if a key is missing."""
        # The lock keeps the index and the rows from being cleared apart.
        may_change = os.access(self.folder, os.W_OK)
        with locked(self.folder / LOCK_FILE, wait_seconds=-1) if may_change else nullcontext():
            places = self.places()
            if not all(key in places for key in keys):
                return None
            layout = read_versioned(self.folder / LAYOUT_FILE, "cache")
            starts, lengths = np.array([places[key] for key in keys]).T
            shape = (int((starts + lengths).max()), *layout["row_shape"])
            if _size(self.folder / ROWS_FILE) < math.prod(shape) * np.dtype(layout["dtype"]).itemsize:
                raise self._damaged()
            return np.memmap(self.folder / ROWS_FILE, layout["dtype"], mode="r", shape=shape), starts, lengths

    def _records(self) -> np.ndarray:
        """The index, less any chunk that was only partly written."""
        try:
            content = (self.folder / INDEX_FILE).read_bytes()
        except FileNotFoundError:
            content = b""
        records = np.frombuffer(content, RECORD, count=len(content) // RECORD.itemsize)
        return records[: np.flatnonzero(records["ends_chunk"]).max(initial=-1) + 1]

    def _write_at(self, name: str, offset: int, content: np.ndarray, truncate: bool) -> None:
        path = self.folder / name
        if _size(path) < offset:
            raise self._damaged()
        path.touch()
        with path.open("r+b") as file:
            if truncate:
                file.truncate(offset)
            file.seek(offset)
            file.write(content.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def _damaged(self) -> ModalignError:
        return ModalignError(f"The feature cache {self.folder} is damaged. Run: modalign cache --clear")


def features_root() -> Path:
    return cache_root() / "features"


def size_in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def list_cache() -> list[dict[str, Any]]:
    """One entry for each encoder, revision, precision and preprocessing."""
    entries = []
    for folder in _store_folders():
        if size := sum(_size(folder / name) for name in STORE_FILES):
            try:
                identity = dict(read_versioned(folder / LAYOUT_FILE, "cache")["identity"])
            except ValueError, OSError, KeyError, TypeError:  # It takes room all the same.
                identity = {"encoder": "(unreadable)"}
            entries.append({**identity, "folder": str(folder), "bytes": size})
    return entries


def clear_cache() -> None:
    """Delete the files that the cache made, and nothing else. A run that is filling it starts again."""
    kept = []
    for folder in _store_folders():
        try:
            with locked(folder / LOCK_FILE, CLEAR_WAIT_SECONDS, remove=True):
                for name in STORE_FILES:
                    (folder / name).unlink(missing_ok=True)
        except (OSError, ModalignError) as error:
            kept.append(f"\n  {folder}: {error}")
        with suppress(OSError):  # It is a link, holds someone else's files, or is being filled again.
            folder.rmdir()
    if kept:
        raise ModalignError(f"The cache is cleared but for what is in use or protected:{''.join(kept)}")


def _store_folders() -> list[Path]:
    return sorted(path for path in features_root().glob("[0-9a-f]" * 24) if path.is_dir())


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
