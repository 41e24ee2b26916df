"""Patterns of shards: `train-*.tar`, `train-{000..127}.tar` and `{train,test}.csv`."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from modalign.errors import ModalignError

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


def expand_pattern(pattern: str) -> list[Path]:
    """The files that a pattern names. Each name that braces spell out must exist."""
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
