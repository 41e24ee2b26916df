"""Whether a query is a text, a picture or a sound."""

import os
from typing import Any, NamedTuple

from modalign.datasets import as_media, modality_of
from modalign.datasets.messages import printable
from modalign.datasets.modality import detect_modality
from modalign.errors import ModalignError


class Query(NamedTuple):
    modality: str
    raw: Any
    label: str


def read_query(query: Any) -> Query:
    if isinstance(query, str) and not _names_file(query):
        if not query.strip():
            raise ModalignError("The query is empty.")
        return Query("text", query, query)
    if query is None or (isinstance(query, list | tuple) and all(isinstance(part, str) for part in query)):
        raise ModalignError("Give one query: a text, a picture or a sound.")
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
