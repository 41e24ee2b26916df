"""An index that is open for searching."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from modalign.errors import ModalignError
from modalign.indexing.embedding_files import save_embeddings
from modalign.indexing.manifest import follow_link
from modalign.indexing.model_link import ModelSource, as_model, check_same_model, locate_model
from modalign.indexing.queries import read_query
from modalign.indexing.ranking import best_rows, candidate_rows, rule_for
from modalign.indexing.table import open_table
from modalign.models.folder import fingerprint
from modalign.models.model import Model
from modalign.progress import note


@dataclass(frozen=True)
class Hit:
    path: str
    score: float


class Index:
    """The index as it was when opened. Its model loads at the first search, and stays loaded.

    `model` is needed only if the index's model has moved, or is already loaded.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        model: ModelSource | None = None,
        precision: str = "auto",
        device: str = "auto",
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self._table = open_table(self.path)
        self.folder = follow_link(self._table.manifest.folder, self.path)
        self._model_source = model
        self._hardware = precision, device
        self._paths_by_directory: dict[Path, list[str]] = {}

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, {len(self):,} files)"

    @property
    def paths(self) -> list[str]:
        """Each row's file: relative if it lies below the current directory, and otherwise absolute."""
        if (directory := Path.cwd()) not in self._paths_by_directory:
            self._paths_by_directory = {directory: self._paths_of(range(len(self)))}
        return self._paths_by_directory[directory]

    @property
    def embeddings(self) -> np.ndarray:
        """float32 [n, E], unit length, memory-mapped and read-only."""
        return self._table["embeddings"]

    @cached_property
    def model(self) -> Model:
        link = self._table.manifest.model
        model = as_model(self._model_source or locate_model(link, self.path), *self._hardware)
        check_same_model(link, fingerprint(model), self.path, "Name that one with --model, or index anew.")
        self._table.check_fit(model)
        return model

    def search(
        self,
        query: Any,
        top: int = 10,
        *,
        rule: str | None = None,
        modality: str | None = None,
        html: str | Path | None = None,
    ) -> list[Hit]:
        """The files nearest to `query`, best first.

        Args:
            query: A text, or a picture or sound: a path, bytes, a PIL image or `(samples, rate)`.
            top: How many files.
            rule: `cosine`, `corrected` or `reranked`. By default, a text gets the model's best on validation.
            modality: Find only `image` or only `audio` files.
            html: Also write a page of thumbnails and players to this file.
        """
        if not isinstance(top, Integral) or top < 1:
            raise ModalignError(f"--top must be a whole number of at least 1, not {top!r}.")
        asked = read_query(query)
        candidates = candidate_rows(self._table, modality)
        chosen = rule_for(self.model, asked, rule)
        rows, scores = best_rows(self.model, self._table, candidates, asked, chosen, top)
        found = list(zip(self._paths_of(rows), scores.tolist(), strict=True))
        if not self.folder.is_dir():
            note(f"The indexed folder is no longer at {self.folder}. If it moved, index it again from there.")
        if html is not None:
            from modalign.indexing.page import write_page

            write_page(html, asked, found, chosen, len(candidates))
        return [Hit(path, score) for path, score in found]

    def save_embeddings(self, file: str | Path) -> None:
        """Write `x.npy` with the paths in `x.paths.json`, or `x.parquet` with both as columns."""
        save_embeddings(Path(file).expanduser(), self.paths, self._table.arrays["embeddings"])

    def _paths_of(self, rows: Iterable[int]) -> list[str]:
        directory = Path.cwd()
        folder = self.folder.relative_to(directory) if self.folder.is_relative_to(directory) else self.folder
        prefix = str(folder).removesuffix(os.sep) + os.sep
        return [prefix + name.replace("/", os.sep) for name in self._table.names(rows)]


def search(
    index: Index | str | Path,
    query: Any,
    top: int = 10,
    *,
    rule: str | None = None,
    modality: str | None = None,
    model: ModelSource | None = None,
    html: str | Path | None = None,
    precision: str = "auto",
    device: str = "auto",
) -> list[Hit]:
    """Open an index and search it once. See `Index` and `Index.search` for the arguments."""
    if not isinstance(index, Index) or model is not None:
        path = index.path if isinstance(index, Index) else index
        index = Index(path, model=model, precision=precision, device=device)
    return index.search(query, top, rule=rule, modality=modality, html=html)
