"""A finished index's arrays, one row a file. Opening them reads only their headers."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from modalign.errors import ModalignError
from modalign.indexing.arrays import ArrayFile, damaged
from modalign.indexing.manifest import MANIFEST_FILE, ArrayName, Manifest, array_path, read_manifest
from modalign.indexing.rows import FILE_RECORD, encoded_columns
from modalign.models.model import Model


class Table:
    def __init__(self, index: Path, manifest: Manifest) -> None:
        self.index = index
        self.manifest = manifest
        self.arrays = {
            name: ArrayFile(array_path(index, name, array_id)) for name, array_id in manifest.arrays.items()
        }
        if "embeddings" not in self.arrays or "paths" not in self.arrays:
            raise damaged(index / MANIFEST_FILE)
        self._check("files", FILE_RECORD)
        self._check("embeddings", np.dtype(("<f4", self["embeddings"].shape[-1:])))

    def __len__(self) -> int:
        return len(self["embeddings"])

    def __getitem__(self, name: ArrayName) -> np.ndarray:
        return self.arrays[name].whole

    def check_fit(self, model: Model) -> None:
        for name, row in encoded_columns(model).items():
            self._check(name, row)

    def names(self, rows: Iterable[int]) -> list[str]:
        """The paths of these rows, below the source folder."""
        packed, ends = self["paths"].data, self._name_ends
        return [
            str(packed[ends[row - 1] + 1 if row else 0 : ends[row]], "utf-8", "surrogateescape")
            for row in rows
        ]

    @cached_property
    def _name_ends(self) -> np.ndarray:
        packed = self["paths"]
        if packed.dtype != np.uint8 or len(ends := np.flatnonzero(packed == 0)) != len(self):
            raise damaged(array_path(self.index, "paths", self.manifest.arrays["paths"]))
        return ends

    def _check(self, name: ArrayName, row: np.dtype) -> None:
        if name not in self.arrays:
            raise damaged(self.index / MANIFEST_FILE)
        if (self[name].dtype, self[name].shape) != (row.base, (len(self), *row.shape)):
            raise damaged(array_path(self.index, name, self.manifest.arrays[name]))


def pack_names(names: Iterable[str]) -> np.ndarray:
    """Each name ends in a zero byte, the only one that no file name holds."""
    return np.frombuffer("".join(f"{name}\0" for name in names).encode("utf-8", "surrogateescape"), np.uint8)


def open_table(index: Path) -> Table:
    manifest = read_manifest(index)
    if not manifest.arrays:
        raise ModalignError(f"{index} is not finished. Run its `modalign index` command again.")
    try:
        return Table(index, manifest)
    except FileNotFoundError as error:
        if read_manifest(index) != manifest:  # An update finished just now.
            return open_table(index)
        raise damaged(Path(error.filename)) from error
