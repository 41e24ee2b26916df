"""Files that are whole or absent, and the format version that they carry."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from modalign.errors import ModalignError

FORMAT_VERSION = 2
OLDEST_FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"
LOCK_FILE = ".modalign.lock"
RUN_FILE = "run.json"
CHOOSE_ANOTHER = "Nothing was changed; choose another --out."
STAGING_FOLDER = ".export" + PARTIAL_SUFFIX
FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # Left by a mere look at a folder.
REPLACE_RETRY_SECONDS = (0.02, 0.1, 0.5, 1)

type Conflict = Callable[[], str | None]
type Migration = Callable[[dict[str, Any]], dict[str, Any]]


def cache_root() -> Path:
    """Where features and generated scenes are kept: `MODALIGN_CACHE`, or the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MODALIGN_CACHE") or user_cache / "modalign").expanduser()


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
        _replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, which is seldom for long."""
    for seconds in REPLACE_RETRY_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def claim_file(file: Path, is_ours: Callable[[Path], bool]) -> Path:
    """Where to write an output that the user named: behind its links, and over no one else's file."""
    reason = _blocked_path(file.parent if file.exists() else file)
    if not reason and file.exists() and not (file.is_file() and (not file.stat().st_size or is_ours(file))):
        reason = "exists, and modalign did not write it for this purpose"
    if reason:
        raise ModalignError(f"{file} {reason}, so it is left alone. Name another file.")
    return file.resolve() if file.is_symlink() else file


def folder_conflict(folder: Path, marker: str, conflict: Conflict | None = None) -> str | None:
    """Why an output cannot go to `folder`, or None. See `claim_folder` for the arguments."""
    if reason := _blocked_path(folder):
        return reason
    if conflict and (folder / marker).exists():
        return conflict()
    leftovers = {LOCK_FILE, STAGING_FOLDER, marker + PARTIAL_SUFFIX, *FILE_MANAGER_FILES}
    if folder.exists() and any(entry.name not in leftovers for entry in folder.iterdir()):
        return "is not an empty folder: it already holds other files"
    return None


@contextmanager
def claim_folder(folder: Path, marker: str, conflict: Conflict | None = None) -> Iterator[None]:
    """Make `folder` and keep other commands from writing to it, or refuse with nothing changed.

    Args:
        folder: It may be new, be empty, or hold what a kill left before `marker` was whole.
        marker: The file that marks an output of this kind, such as `index.json`.
        conflict: Called if the folder holds `marker`. It returns None to go on with that output, or
            the reason not to ("holds another run"). Without it, a finished output is refused.
    """
    refuse_folder(folder, folder_conflict(folder, marker, conflict))
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder / LOCK_FILE, wait_seconds=0, remove=True))
            except TimeoutError:
                raise ModalignError(f"Another modalign command is writing to {folder}.") from None
            # Another command may have finished in between.
            refuse_folder(folder, folder_conflict(folder, marker, conflict))
            yield
    finally:
        with suppress(OSError):  # They go only if nothing was written.
            for path in created:
                path.rmdir()


def refuse_folder(folder: Path, reason: str | None) -> None:
    if reason:
        raise ModalignError(f"{folder} {reason}. {CHOOSE_ANOTHER}")


def _blocked_path(path: Path) -> str | None:
    for part in (path, *path.parents):
        if os.path.lexists(part) and not part.exists():
            what = "a link that leads nowhere, as to an unmounted disk"
        elif part.is_file():
            what = "a file"
        else:
            continue
        return f"is {what}" if part == path else f"lies in {part}, which is {what}"
    return None


@contextmanager
def locked(file: Path, wait_seconds: float, remove: bool = False) -> Iterator[None]:
    """Hold the lock `file`, or raise TimeoutError. A negative wait has no end."""
    from filelock import FileLock

    if file.is_symlink():  # Locking would empty the file that it points to.
        raise ModalignError(f"{file} is a link. Delete it.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file).acquire(timeout=wait_seconds):
        try:
            yield
        finally:
            # Deleted while held, so that no one else holds it. Windows refuses; filelock deletes it there.
            if remove:
                with suppress(OSError):
                    file.unlink()


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_versioned(target: Path, kind: str, content: dict[str, Any], version: int = FORMAT_VERSION) -> None:
    """Write the JSON file that marks its folder as a whole `kind` ("model", "index", "run")."""
    stamped = {"format": f"modalign-{kind}", "format_version": version, **content}
    write_text(target, json.dumps(stamped, indent=2) + "\n")


def read_versioned(source: Path, kind: str, migrate: Migration | None = None) -> dict[str, Any]:
    """Read what `write_versioned` wrote, less the stamp. `migrate` brings version 1 content up to date."""
    try:
        content = json.loads(source.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        raise ModalignError(f"{source.parent} is not a modalign {kind}: it has no {source.name}.") from None
    except (ValueError, RecursionError) as error:
        raise ModalignError(f"{source} is damaged: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != f"modalign-{kind}":
        raise ModalignError(f"{source} does not describe a modalign {kind}.")
    version = content.pop("format_version", None)
    check_version(source, version)
    if migrate is None or version == FORMAT_VERSION:
        return content
    try:
        return migrate(content)
    except (KeyError, TypeError, AttributeError) as error:  # Content is validated only after this.
        raise ModalignError(f"{source} is damaged: {error!r}") from error


def stored_version(source: Path) -> object:
    """The format version in a file's stamp, or None where it has none."""
    try:
        return json.loads(source.read_bytes()).get("format_version")
    except OSError, ValueError, AttributeError, RecursionError:
        return None


def check_version(source: Path, version: object) -> None:
    if version not in range(OLDEST_FORMAT_VERSION, FORMAT_VERSION + 1):
        raise ModalignError(
            f"{source} has format version {version}, and this release reads versions {OLDEST_FORMAT_VERSION} "
            f"to {FORMAT_VERSION}. If a newer release wrote it, upgrade modalign."
        )
