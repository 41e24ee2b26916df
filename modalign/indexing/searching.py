"""An index that is open for searching."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modalign.datasets import as_media, modality_of
from modalign.datasets.media import is_number, split_clip
from modalign.datasets.messages import printable
from modalign.datasets.modality import as_list, detect_modality
from modalign.errors import BadArgument, ModalignError
from modalign.indexing.model import (
    ModelSource,
    columns_of,
    embed_queries,
    locate_model,
    match_index,
    open_model,
    rerank,
    rule_for,
)
from modalign.indexing.outputs import save_embeddings, write_page
from modalign.indexing.store import damaged, follow_link, open_table
from modalign.models.model import RetrievalModel
from modalign.models.scoring import RERANK_DEPTH
from modalign.models.spec import Rule
from modalign.pages import page_path
from modalign.progress import note

SCORES_PER_PASS = 2**25  # Queries share a pass over the embeddings, until their scores take 128 MiB.


class Query(NamedTuple):
    modality: str
    raw: Any
    label: str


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
    def model(self) -> RetrievalModel:
        link = self._table.manifest.model
        model = open_model(self._model_source or locate_model(link, self.path), *self._hardware)
        model = match_index(model, link, self.path, "Name that one with --model, or index anew.")
        self._table.check_columns(columns_of(model))
        return model

    def search(
        self,
        query: Any,
        top: int = 10,
        *,
        rule: str | None = None,
        modality: str | None = None,
        html: str | Path | None = None,
    ) -> Any:
        """The `Hit`s nearest to `query`, best first. For a list of queries, a list of such lists.

        Args:
            query: A text, or a picture or sound: a path, bytes, a PIL image or `(samples, rate)`.
            top: How many files.
            rule: `cosine`, `corrected` or `reranked`. By default, a text gets the model's best on validation.
            modality: Find only `image` or only `audio` files.
            html: Also write a page of thumbnails and players to this file, for one query.
        """
        if not isinstance(top, Integral) or top < 1:
            raise BadArgument("top", f"must be a whole number of at least 1, not {top!r}")
        is_many = _is_many(query)
        queries = [_read_query(each) for each in (query if is_many else [query])]
        if html is not None and len(queries) != 1:
            raise ModalignError(f"A page shows one query's results, not those of {len(queries):,}.")
        page = None if html is None else page_path(html)
        candidates = self._candidates(modality)
        rules = {each.modality: rule_for(self.model, each.modality, rule) for each in queries}
        found: dict[int, list[tuple[str, float]]] = {}
        for kind, chosen in rules.items():
            alike = {place: each.raw for place, each in enumerate(queries) if each.modality == kind}
            ranked = self._rank(kind, list(alike.values()), candidates, chosen, top)
            for place, (rows, scores) in zip(alike, ranked, strict=True):
                found[place] = list(zip(self._paths_of(rows), scores.tolist(), strict=True))
        if not self.folder.is_dir():
            note(f"The indexed folder is no longer at {self.folder}. If it moved, index it again from there.")
        if page:
            write_page(page, queries[0], found[0], rules[queries[0].modality], len(candidates))
        hits = [[Hit(*hit) for hit in found[place]] for place in range(len(queries))]
        return hits if is_many else hits[0]

    def save_embeddings(self, file: str | Path) -> None:
        """Write `x.npy` with the paths in `x.paths.json`, or `x.parquet` with both as columns."""
        save_embeddings(file, self.paths, self._table.arrays["embeddings"])

    def _candidates(self, modality: str | None) -> np.ndarray:
        if modality is None:
            return np.arange(len(self))
        kinds = self._table["files"]["modality"]
        if not len(rows := np.flatnonzero(kinds == modality.encode())):
            held = " and ".join(kind.decode("latin-1") for kind in np.unique(kinds))
            raise ModalignError(
                f"{self.path} holds only {held} files, and none of the modality {modality!r}."
            )
        return rows

    def _rank(
        self, modality: str, queries: Sequence[Any], candidates: np.ndarray, rule: Rule, top: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each query's `top` best candidates and their scores, best first."""
        vectors, tokens = embed_queries(self.model, modality, queries, rule)
        for place, scores in enumerate(self._cosines(vectors)):
            if rule != "cosine":
                scores -= self._table["corrections"]
            if not np.isfinite(scores).all():
                raise damaged(self.path)
            rows = candidates[_best_first(scores[candidates], max(top, RERANK_DEPTH))]
            scores = scores[rows]
            if rule == "reranked":
                scores = rerank(self.model, scores, self._table["tokens"][rows[:RERANK_DEPTH]], tokens[place])
            order = _best_first(scores, top)
            yield rows[order], scores[order]

    def _cosines(self, vectors: np.ndarray) -> Iterator[np.ndarray]:
        """Each query's cosine with every row."""
        step = max(1, SCORES_PER_PASS // len(self))
        for start in range(0, len(vectors), step):
            group, blocks = vectors[start : start + step], self._table.arrays["embeddings"].blocks()
            # Unlike a matrix product, `vecdot` rounds alike in every row, so copies of a file tie.
            # With the queries innermost, each row is read from memory once for all of them.
            yield from np.concatenate([np.vecdot(block[:, None], group).T for block in blocks], axis=1)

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
) -> Any:
    """Open an index and search it once. See `Index` and `Index.search` for the arguments."""
    if not isinstance(index, Index) or model is not None:
        path = index.path if isinstance(index, Index) else index
        index = Index(path, model=model, precision=precision, device=device)
    return index.search(query, top, rule=rule, modality=modality, html=html)


def _is_many(query: Any) -> bool:
    if isinstance(query, list | tuple):  # It may also be `(samples, rate)`, or bare samples.
        return not split_clip(query) and not (query and is_number(query[0]))
    return getattr(query, "ndim", 0) > 0 and next(iter(as_list(query, "image")), None) is not query


def _read_query(query: Any) -> Query:
    if isinstance(query, str) and not _names_file(query):
        if not query.strip():
            raise ModalignError("The query is empty.")
        return Query("text", query, query)
    if query is None or _is_many(query):
        raise ModalignError(
            "A query is a text, a picture or a sound. Give one query, or a flat list of them."
        )
    media = as_media(query)
    return Query(detect_modality(media), media.open(), media.name)


def _names_file(query: str) -> bool:
    """A bare word stays a text even if a file happens to have that name."""
    exists = os.path.isfile(os.path.expanduser(query))  # noqa: PTH111, PTH113 (Path's raise on some texts)
    if modality_of(query) and not exists:
        raise ModalignError(
            f"The query {printable(query)} looks like a file, but there is none. "
            "To search for it as a text, end it with a space."
        )
    return exists and (modality_of(query) is not None or "/" in query or os.sep in query)


def _best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest scores. Ties keep their order."""
    count = min(count, len(scores))
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
