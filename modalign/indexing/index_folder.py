"""The folder of an index: it belongs to one model, and to one writer at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from modalign.indexing.chunks import CHUNK_NAME
from modalign.indexing.manifest import (
    ID_PATTERN,
    MANIFEST_FILE,
    ArrayName,
    Manifest,
    ModelLink,
    array_path,
    read_manifest,
)
from modalign.indexing.model_link import check_same_model
from modalign.storage import CHOOSE_ANOTHER, PARTIAL_SUFFIX, claim_folder

OWN_ARRAY = re.compile(
    rf"({'|'.join((*get_args(ArrayName), CHUNK_NAME))})-{ID_PATTERN}\.npy({re.escape(PARTIAL_SUFFIX)})?"
)


@contextmanager
def claim(folder: Path, model: ModelLink) -> Iterator[Manifest | None]:
    """Take `folder` and yield what it holds so far, or refuse with nothing changed."""

    def check_model() -> None:
        check_same_model(read_manifest(folder).model, model.fingerprint, folder, CHOOSE_ANOTHER)

    with claim_folder(folder, MANIFEST_FILE, check_model):
        yield read_manifest(folder) if (folder / MANIFEST_FILE).exists() else None


def remove_unused(folder: Path, manifest: Manifest) -> None:
    used = {array_path(folder, name, array_id) for name, array_id in manifest.arrays.items()}
    for entry in list(folder.iterdir()):
        if OWN_ARRAY.fullmatch(entry.name) and entry not in used:
            entry.unlink()
