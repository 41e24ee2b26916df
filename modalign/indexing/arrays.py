"""`.npy` files too large for memory, read and written a block at a time."""

import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from modalign.errors import ModalignError
from modalign.storage import atomic_path

BLOCK_BYTES = 2**25


class ArrayFile:
    """The file stays open, so a reader outlives the update that deletes it."""

    def __init__(self, path: Path) -> None:
        try:
            self.whole = np.lib.format.open_memmap(path, mode="r")  # Unlike `load`, it knows no pickle.
        except ValueError as error:
            raise damaged(path) from error
        if not (self.whole.ndim and self.whole.size and self.whole.flags.c_contiguous):
            raise damaged(path)
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def blocks(self) -> Iterator[np.ndarray]:
        """Each block has a map of its own: pages read through one big map would all stay resident."""
        row = self.whole[:1]
        for rows in block_slices(len(self.whole), row.nbytes):
            shape = (rows.stop - rows.start, *row.shape[1:])
            yield np.memmap(self._file, row.dtype, "r", self.whole.offset + rows.start * row.nbytes, shape)


def block_slices(rows: int, row_bytes: int) -> list[slice]:
    step = max(1, BLOCK_BYTES // row_bytes)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def write_array(target: Path, rows: int, blocks: Iterable[np.ndarray]) -> None:
    """Plain writes, since a write through a memory map kills the process on a full disk."""
    with atomic_path(target) as partial, partial.open("wb") as file:
        for block in blocks:
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(block)
                np.lib.format.write_array_header_1_0(file, {**header, "shape": (rows, *block.shape[1:])})
            file.write(block.tobytes())


def damaged(path: Path) -> ModalignError:
    return ModalignError(f"{path} is missing or damaged. Delete the index, and run `modalign index` again.")
