"""Files that are whole or absent, and the format version that they carry."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modalign.errors import ModalignError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".modalign.lock"
RUN_FILE = "run.json"
CHOOSE_ANOTHER = "Nothing was changed; choose another --out."


def cache_root() -> Path:
    """Where features and generated scenes are kept: `MODALIGN_CACHE`, or the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MODALIGN_CACHE") or user_cache / "modalign")


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path to write to; it replaces `target` only once it is complete and on disk.

    The name is fixed, so that the next try overwrites what a killed one left. Writers that may
    race on one target hold a lock.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + PARTIAL_SUFFIX)
    partial.unlink(missing_ok=True)  # A link planted here would send the write elsewhere.
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def obstacle(folder: Path, first_file: str) -> str | None:
    """Why a new output cannot go to `folder`. What a kill leaves before `first_file` is whole is none."""
    if folder.is_file():
        return "is a file"
    leftovers = {LOCK_FILE, first_file + PARTIAL_SUFFIX}
    if folder.exists() and any(entry.name not in leftovers for entry in folder.iterdir()):
        return "already holds other files"
    return None


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other commands from writing to it."""
    from filelock import FileLock, Timeout

    if (folder / LOCK_FILE).is_symlink():  # Locking would empty the file that it points to.
        raise ModalignError(f"{folder / LOCK_FILE} is a link. Delete it.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise ModalignError(f"Another modalign command is writing to {folder}.") from None
    with lock:
        yield


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_versioned(target: Path, kind: str, content: dict[str, Any]) -> None:
    """Write the JSON file that marks its folder as a whole `kind` ("model", "index", "run")."""
    stamped = {"format": f"modalign-{kind}", "format_version": FORMAT_VERSION, **content}
    write_text(target, json.dumps(stamped, indent=2) + "\n")


def read_versioned(source: Path, kind: str) -> dict[str, Any]:
    """Read what `write_versioned` wrote, less the stamp."""
    try:
        content = json.loads(source.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ModalignError(f"{source.parent} is not a modalign {kind}: it has no {source.name}.") from None
    except (ValueError, RecursionError) as error:
        raise ModalignError(f"{source} is damaged: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != f"modalign-{kind}":
        raise ModalignError(f"{source} does not describe a modalign {kind}.")
    check_version(source, content.pop("format_version", None))
    return content


def check_version(source: Path, version: object) -> None:
    if version != FORMAT_VERSION:
        raise ModalignError(
            f"{source} has format version {version}, and this release reads version {FORMAT_VERSION}. "
            "If a newer release wrote it, upgrade modalign."
        )
