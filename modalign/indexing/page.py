"""Search results as a page of thumbnails and players."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modalign.datasets import modality_of
from modalign.datasets.messages import counted, printable
from modalign.errors import ModalignError
from modalign.indexing.queries import Query
from modalign.pages import media_uri, page_path, render
from modalign.storage import write_text


def write_page(
    target: str | Path, query: Query, hits: Sequence[tuple[str, float]], rule: str, searched: int
) -> None:
    results = [{"score": score, **_shown(Path(path), modality_of(path) or "", path)} for path, score in hits]
    asked = _shown(query.raw, query.modality, query.label)
    write_text(
        page_path(target),
        render("search.html", query=asked, hits=results, rule=rule, searched=counted(searched, "file")),
    )


def _shown(raw: Any, modality: str, name: str) -> dict[str, Any]:
    try:
        uri = media_uri(raw, modality)
    except ModalignError:  # Gone or broken since it was indexed.
        uri = None
    return {"uri": uri, "modality": modality, "name": printable(name)}
