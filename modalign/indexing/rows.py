"""What an index keeps about each file."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from modalign.indexing.manifest import ArrayName
from modalign.indexing.source_files import Content, SourceFile
from modalign.models.model import Model
from modalign.models.rerankers import MEDIA_TOKENS, WIDTH
from modalign.models.scoring import available_rules

FILE_RECORD = np.dtype([("modality", "S8"), ("digest", "V32"), ("stamp", "V16")])


def encoded_columns(model: Model) -> dict[ArrayName, np.dtype]:
    """One row of each array that the model's rules need."""
    columns: dict[ArrayName, np.dtype] = {"embeddings": np.dtype(("<f4", (model.spec.embedding_dim,)))}
    if "corrected" in available_rules(model):
        columns["corrections"] = np.dtype("<f4")
    if "reranked" in available_rules(model):
        columns["tokens"] = np.dtype(("<f2", (MEDIA_TOKENS, WIDTH)))
    return columns


def file_records(files: Sequence[SourceFile]) -> np.ndarray:
    return np.array([(*file.content, file.stamp) for file in files], FILE_RECORD)


def stamped_contents(records: np.ndarray) -> Iterator[tuple[bytes, Content]]:
    for modality, digest, stamp in records.tolist():
        yield stamp, Content(modality.decode("latin-1"), digest)


def listing_id(records: np.ndarray) -> str:
    """Changes with any file's name, stamp or content."""
    return hashlib.sha256(records.tobytes()).hexdigest()[:16]


def contents_id(records: np.ndarray) -> str:
    """Changes only with the contents, so that touching a file rewrites no embeddings."""
    return hashlib.sha256(records["modality"].tobytes() + records["digest"].tobytes()).hexdigest()[:16]
