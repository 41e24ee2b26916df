"""An index on disk: `index.json`, and the memory-mapped arrays that it names, with one row a file.

`index.json` is replaced last, in one step, so a reader sees the old index or the new one.
"""

import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import StringConstraints

from modalign.encoders.loading import VERSION_1_OPTIONS
from modalign.errors import ModalignError
from modalign.storage import PARTIAL_SUFFIX, atomic_path, read_versioned, write_versioned
from modalign.validation import validate

MANIFEST_FILE = "index.json"
CHUNK_NAME = "chunk"  # Finished work of a run that has not ended.
ID_PATTERN = "[0-9a-f]{16}"
BLOCK_BYTES = 2**25
FILE_RECORD = np.dtype([("modality", "S8"), ("digest", "V32"), ("stamp", "V16")])

ArrayName = Literal["files", "paths", "embeddings", "corrections", "tokens"]
ArrayId = Annotated[str, StringConstraints(pattern=f"^{ID_PATTERN}$")]  # It can name no other folder.
type Columns = dict[ArrayName, np.dtype]  # One row of each array.
OWN_ARRAY = re.compile(
    rf"({'|'.join((*get_args(ArrayName), CHUNK_NAME))})-{ID_PATTERN}\.npy({re.escape(PARTIAL_SUFFIX)})?"
)


@dataclass(frozen=True)
class ModelLink:
    """`name` is a Hugging Face id, or a folder relative to the index.

    A zero-shot model has no config of ours, so the index keeps its `encoder_options`, by modality.
    """

    name: str
    on_hub: bool
    fingerprint: str
    encoder_options: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """`folder` is relative to the index. `arrays` is empty until the first run finishes."""

    model: ModelLink
    folder: str
    arrays: dict[ArrayName, ArrayId]


def read_manifest(index: Path) -> Manifest:
    file = index / MANIFEST_FILE
    return validate(Manifest, read_versioned(file, "index", _from_version_1), str(file))


def write_manifest(index: Path, manifest: Manifest) -> None:
    write_versioned(index / MANIFEST_FILE, "index", asdict(manifest))


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Record the options that a zero-shot model's encoders had then. A trained model has its own."""
    options = {modality: VERSION_1_OPTIONS[modality] for modality in ("image", "text")}
    return {**content, "model": {**content["model"], "encoder_options": options}}


def array_path(index: Path, name: str, array_id: str) -> Path:
    return index / f"{name}-{array_id}.npy"


def link_to(target: Path, index: Path) -> str:
    """A path that holds as long as the two move together. None leads to another Windows drive."""
    target, index = target.resolve(), index.resolve()
    return (Path(os.path.relpath(target, index)) if target.drive == index.drive else target).as_posix()


def follow_link(link: str, index: Path) -> Path:
    return (index / link).resolve()


def remove_unused(folder: Path, manifest: Manifest) -> None:
    used = {array_path(folder, name, array_id) for name, array_id in manifest.arrays.items()}
    for entry in list(folder.iterdir()):
        if OWN_ARRAY.fullmatch(entry.name) and entry not in used:
            with suppress(PermissionError):  # Windows, while a search has it open. A later update deletes it.
                entry.unlink()


class ArrayFile:
    """A `.npy` file that may not fit in memory. It stays open, so a reader outlives an update."""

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


class Table:
    """A finished index's arrays. Opening them reads only their headers."""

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

    def check_columns(self, columns: Columns) -> None:
        for name, row in columns.items():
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


def damaged(path: Path) -> ModalignError:
    return ModalignError(f"{path} is missing or damaged. Delete the index, and run `modalign index` again.")
