"""The files under a folder."""

import os
from pathlib import Path

from modalign.errors import ModalignError


def list_files(folder: Path) -> list[Path]:
    """Every file that is not hidden, in an order that does not depend on the file system."""
    files: list[Path] = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        base = Path(parent)
        if (real := base.resolve()) in visited:  # A link that leads back up.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        files += [base / name for name in sorted(names) if not name.startswith((".", "~$"))]
    return files


def _refuse_unreadable(error: OSError) -> None:
    """Passing over it would quietly lose its files. Only a volume's own `lost+found` holds none."""
    if Path(error.filename).name not in ("lost+found", "System Volume Information"):
        raise ModalignError(f"Cannot list the folder {error.filename}: {error.strerror}.") from error
