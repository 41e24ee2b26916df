"""The files under a folder, or that a pattern names."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from modalign.errors import ModalignError

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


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


def expand_pattern(pattern: str) -> list[Path]:
    """Expand `train-*.tar` or `train-{000..127}.tar`. Each name that braces spell out must exist."""
    files: list[Path] = []
    for name in _expand_braces(pattern):
        matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if not (found := [path for path in map(Path, matches) if path.is_file()]):
            raise ModalignError(f"No file matches {name}." if "*" in name else f"{name} does not exist.")
        files += found
    return list(dict.fromkeys(files))


def _expand_braces(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = match.groups()
    choices = (
        listed.split(",") if listed else (f"{n:0{len(first)}}" for n in range(int(first), int(last) + 1))
    )
    for choice in choices:
        yield from _expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])
