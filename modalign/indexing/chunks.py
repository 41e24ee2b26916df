"""Encode new files into chunk files, which keep finished work until the index takes it over."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from modalign.datasets.messages import printable
from modalign.errors import ModalignError
from modalign.indexing.arrays import ArrayFile, damaged, write_array
from modalign.indexing.manifest import array_path
from modalign.indexing.rows import FILE_RECORD, contents_id, encoded_columns, file_records
from modalign.indexing.source_files import SourceFile, stamp_of
from modalign.models.model import Model
from modalign.models.scoring import correction
from modalign.progress import progress

CHUNK_NAME = "chunk"
CPU_CHUNK_FILES = 256
ACCELERATOR_CHUNK_FILES = 4096


def finished_chunks(index: Path) -> list[Path]:
    return sorted(index.glob(f"{CHUNK_NAME}-{'[0-9a-f]' * 16}.npy"))


def read_chunk(path: Path, model: Model) -> np.ndarray:
    chunk = ArrayFile(path).whole
    if chunk.dtype != _chunk_row(model) or chunk.ndim != 1:
        raise damaged(path)
    return chunk


def encode_chunks(model: Model, folder: Path, files: Sequence[SourceFile], index: Path) -> list[Path]:
    """Whole chunks are done in order, so a resumed run cuts the rest alike, and rounds alike."""
    size = CPU_CHUNK_FILES if model.device.type == "cpu" else ACCELERATOR_CHUNK_FILES
    written = []
    with progress("Indexing", len(files)) as advance:
        for modality in model.spec.media:
            alike = [file for file in files if file.content.modality == modality]
            for start in range(0, len(alike), size):
                chunk = _encode(model, folder, modality, alike[start : start + size])
                written.append(array_path(index, CHUNK_NAME, contents_id(chunk["files"])))
                write_array(written[-1], len(chunk), [chunk])
                advance(len(chunk))
    return written


def _encode(model: Model, folder: Path, modality: str, files: Sequence[SourceFile]) -> np.ndarray:
    columns = encoded_columns(model)
    vectors, tokens = model.embed({modality: [folder / file.name for file in files]}, "tokens" in columns)
    for file, finite in zip(files, vectors.isfinite().all(1), strict=True):
        path = printable(str(folder / file.name))
        if stamp_of(folder, file.name) != file.stamp:  # The embedding may not be that of the hashed content.
            raise ModalignError(f"{path} changed while it was indexed. Run the same command again.")
        if not finite:
            raise ModalignError(f"The model gives NaN or infinity for {path}.")
    chunk = np.zeros(len(files), _chunk_row(model))
    chunk["files"] = file_records(files)
    chunk["embeddings"] = vectors.numpy()
    if "corrections" in columns:
        chunk["corrections"] = correction(model, vectors, "text").numpy()
    if "tokens" in columns:
        chunk["tokens"] = torch.stack(tokens).half().numpy()
    return chunk


def _chunk_row(model: Model) -> np.dtype:
    return np.dtype([("files", FILE_RECORD), *encoded_columns(model).items()])
