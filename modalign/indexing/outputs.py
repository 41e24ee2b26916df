"""What an index writes for others: embeddings for FAISS and vector databases, and a page of results."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from modalign.datasets import modality_of
from modalign.datasets.messages import counted, printable
from modalign.errors import ModalignError, import_extra
from modalign.indexing.store import ArrayFile, write_array
from modalign.pages import media_uri, render
from modalign.storage import atomic_path, claim_file, write_text

PATHS_SUFFIX = ".paths.json"


def claim_embeddings(name: str | Path) -> list[Path]:
    """The files that embeddings saved as `name` go to. Only earlier saved embeddings may be in the way."""
    file = Path(name).expanduser()
    if file.suffix.lower() == ".parquet":
        import_extra("pyarrow", "parquet")
        return [claim_file(file, _is_our_parquet)]
    if file.suffix.lower() != ".npy":
        raise ModalignError(f"Embeddings are saved as .npy or .parquet, not as {file.name}.")
    listing = file.with_suffix(PATHS_SUFFIX)
    return [
        claim_file(file, lambda _: _is_our_array(file, listing)),
        claim_file(listing, lambda _: _count_paths(listing) > 0),
    ]


def save_embeddings(name: str | Path, paths: list[str], embeddings: ArrayFile) -> None:
    file, *listing = claim_embeddings(name)
    if not listing:
        _save_parquet(file, paths, embeddings)
        return
    # Both are whole before either is replaced, so that a full disk leaves the old pair.
    with atomic_path(file) as array, atomic_path(listing[0]) as text:
        text.write_text(_paths_json(paths), encoding="utf-8")
        write_array(array, len(paths), embeddings.blocks())


def _paths_json(paths: list[str]) -> str:
    return json.dumps(paths, indent=0) + "\n"


def _count_paths(listing: Path) -> int:
    """How many files it names, if it is a list just as `save_embeddings` writes it; otherwise 0."""
    try:
        text = listing.read_text(encoding="utf-8")
        paths = json.loads(text)
        return len(paths) if text == _paths_json(list(paths)) and all(map(modality_of, paths)) else 0
    except OSError, ValueError, TypeError, RecursionError:
        return 0


def _is_our_array(file: Path, listing: Path) -> bool:
    try:
        rows = np.lib.format.open_memmap(file, mode="r")
    except ValueError:
        return False
    is_shaped = rows.dtype == np.float32 and rows.ndim == 2 and 0 < len(rows) == _count_paths(listing)
    return is_shaped and abs(float(np.linalg.norm(rows[0])) - 1) < 0.01


def _is_our_parquet(file: Path) -> bool:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file) as stored:
            schema = stored.schema_arrow
    except OSError, ValueError:
        return False
    width = getattr(schema.types[-1], "list_size", 0) if schema.types else 0
    return schema.equals(_parquet_schema(width)) and not schema.metadata


def _parquet_schema(width: int) -> Any:
    import pyarrow as arrow

    return arrow.schema([("path", arrow.string()), ("embedding", arrow.list_(arrow.float32(), width))])


def _save_parquet(file: Path, paths: list[str], embeddings: ArrayFile) -> None:
    import pyarrow as arrow
    from pyarrow import parquet

    width = embeddings.whole.shape[1]
    schema = _parquet_schema(width)
    texts = (path.encode(errors="backslashreplace").decode() for path in paths)  # Parquet holds only UTF-8.
    with atomic_path(file) as partial, parquet.ParquetWriter(partial, schema, use_dictionary=False) as writer:
        for block in embeddings.blocks():
            vectors = arrow.FixedSizeListArray.from_arrays(block.ravel(), width)
            writer.write_table(arrow.table([list(islice(texts, len(block))), vectors], schema=schema))


def write_page(
    file: Path, query: tuple[str, Any, str], hits: Sequence[tuple[str, float]], rule: str, searched: int
) -> None:
    """Thumbnails and players. `query` is its modality, its content and its name."""
    results = [{"score": score, **_shown(modality_of(path) or "", Path(path), path)} for path, score in hits]
    context = {"query": _shown(*query), "hits": results, "rule": rule, "searched": counted(searched, "file")}
    write_text(file, render("search.html", **context))


def _shown(modality: str, raw: Any, name: str) -> dict[str, Any]:
    try:
        uri = media_uri(raw, modality)
    except ModalignError:  # Gone or broken since it was indexed.
        uri = None
    return {"uri": uri, "modality": modality, "name": printable(name)}
