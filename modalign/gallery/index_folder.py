"""The folder of an index: it belongs to one model, and to one writer at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from filelock import FileLock, Timeout

from modalign.errors import ModalignError
from modalign.gallery.chunks import CHUNK_NAME
from modalign.gallery.manifest import (
    ID_PATTERN,
    MANIFEST_FILE,
    ArrayName,
    Manifest,
    ModelLink,
    array_path,
    read_manifest,
)
from modalign.gallery.model_link import check_same_model
from modalign.storage import PARTIAL_SUFFIX

LOCK_FILE = ".modalign.lock"
CHOOSE_ANOTHER = "Nothing was changed; choose another --out."
OWN_ARRAY = re.compile(
    rf"({'|'.join((*get_args(ArrayName), CHUNK_NAME))})-{ID_PATTERN}\.npy({re.escape(PARTIAL_SUFFIX)})?"
)


@contextmanager
def claim(folder: Path, model: ModelLink) -> Iterator[Manifest | None]:
    """Take `folder` and yield what it holds so far, or refuse with nothing changed."""
    _own_manifest(folder, model)
    if (folder / LOCK_FILE).is_symlink():  # Locking would empty the file that it points to.
        raise ModalignError(f"{folder / LOCK_FILE} is a link. Delete it.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise ModalignError(f"Another modalign command is writing to {folder}.") from None
    with lock:
        yield _own_manifest(folder, model)  # Another writer may have finished in between.


def remove_unused(folder: Path, manifest: Manifest) -> None:
    used = {array_path(folder, name, array_id) for name, array_id in manifest.arrays.items()}
    for entry in list(folder.iterdir()):
        if OWN_ARRAY.fullmatch(entry.name) and entry not in used:
            entry.unlink()


def _own_manifest(folder: Path, model: ModelLink) -> Manifest | None:
    if (folder / MANIFEST_FILE).exists():
        manifest = read_manifest(folder)
        check_same_model(manifest.model, model.fingerprint, folder, CHOOSE_ANOTHER)
        return manifest
    if folder.is_file():
        raise ModalignError(f"{folder} is a file. {CHOOSE_ANOTHER}")
    leftovers = {LOCK_FILE, MANIFEST_FILE + PARTIAL_SUFFIX}
    if folder.exists() and any(entry.name not in leftovers for entry in folder.iterdir()):
        raise ModalignError(f"{folder} already holds other files. {CHOOSE_ANOTHER}")
    return None
