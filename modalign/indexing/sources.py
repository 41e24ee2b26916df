"""Which pictures and sounds a folder holds, and what is in each."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from modalign.datasets import modality_of
from modalign.datasets.checking import media_faults
from modalign.datasets.listing import list_files
from modalign.datasets.media import FileMedia, Media, changed_while_read, file_status
from modalign.datasets.messages import counted, examples, printable
from modalign.errors import ModalignError
from modalign.indexing.store import link_to
from modalign.progress import note
from modalign.storage import FILE_MANAGER_FILES

HASH_ONLY = ""  # No modality, so nothing is decoded.


class Content(NamedTuple):
    """All that decides an embedding. Copies and renamed files have the same."""

    modality: str
    digest: bytes


class SourceFile(NamedTuple):
    name: str
    stamp: bytes
    content: Content


def list_folder(folder: Path, index: Path) -> list[str]:
    """The paths below `folder`, less the index's own. An unmounted disk is an error, not an empty list."""
    if not folder.is_dir():
        raise ModalignError(f"{folder} is not a folder. Nothing was changed.")
    depth, own = len(folder.parts), link_to(index, folder) + "/"
    names = [
        "/".join(path.parts[depth:]) for path in list_files(folder) if path.name not in FILE_MANAGER_FILES
    ]
    names = [name for name in names if not name.startswith(own)]
    if not any(map(modality_of, names)):
        others = f", only {_unknown_kinds(names)}" if names else ""
        raise ModalignError(f"{folder} holds no image or audio files{others}. Nothing was changed.")
    return names


def select_media(folder: Path, names: Sequence[str], modalities: Sequence[str]) -> dict[str, str]:
    """The modality of each file that the model takes. A note counts the others."""
    found = {name: kind for name in names if (kind := modality_of(name))}
    usable = {name: kind for name, kind in found.items() if kind in modalities}
    wanted = " or ".join(modalities)
    if not usable:
        raise ModalignError(f"{folder} holds no {wanted} files. Nothing was changed.")
    if others := [name for name in found if name not in usable]:
        note(
            f"Left out {counted(len(others), 'file')}, as this model takes only {wanted}: {examples(others)}."
        )
    if unknown := [name for name in names if name not in found]:
        note(f"Left out {_unknown_kinds(unknown)}.")
    return usable


def _unknown_kinds(names: Sequence[str]) -> str:
    suffixes = Counter(PurePosixPath(name).suffix.lower() or "with no suffix" for name in names)
    kinds = [f"{count:,} {suffix}" for suffix, count in suffixes.most_common()]
    return f"{counted(len(names), 'file')} of kinds that are not read: {examples(kinds, 10)}"


def stamp_of(folder: Path, name: str) -> bytes:
    """A hash of the file's name and status."""
    if (status := file_status(f"{folder}/{name}")) is None:
        return b""  # Checking the file will say what is wrong.
    return hashlib.blake2b(ascii((name, *status)).encode(), digest_size=16).digest()


def check_unchanged(folder: Path, file: SourceFile) -> None:
    """After encoding: the embedding must be that of the content that was hashed."""
    path = folder / file.name
    if stamp_of(folder, file.name) != file.stamp or FileMedia(path).digest != file.content.digest.hex():
        raise changed_while_read(printable(str(path)))


def identify(
    folder: Path, modalities: Mapping[str, str], seen: Mapping[bytes, Content], skip_bad: bool
) -> list[SourceFile]:
    """Read no file whose stamp was `seen`, and decode none whose content was."""
    stamps = {name: stamp_of(folder, name) for name in modalities}
    unseen = {name: FileMedia(folder / name) for name, stamp in stamps.items() if stamp not in seen}

    def content(name: str) -> Content:
        if name in unseen:
            return Content(modalities[name], bytes.fromhex(unseen[name].digest))
        return seen[stamps[name]]

    def faults_of(names: Collection[str], decode: bool) -> dict[str, str]:
        entries: list[tuple[str, Media]] = [
            (modalities[name] if decode else HASH_ONLY, unseen[name]) for name in names
        ]
        found = media_faults(entries)
        return {name: found[entry] for name, entry in zip(names, entries, strict=True) if entry in found}

    suspects = list(unseen)
    if known := set(seen.values()):
        unreadable = faults_of(suspects, decode=False)
        suspects = [name for name in suspects if name in unreadable or content(name) not in known]
    faults = faults_of(suspects, decode=True)
    good = [SourceFile(name, stamp, content(name)) for name, stamp in stamps.items() if name not in faults]
    if faults:
        _report(folder, list(faults.values()), skip_bad, any_good=bool(good))
    return good


def _report(folder: Path, faults: list[str], skip_bad: bool, any_good: bool) -> None:
    listing = f"{counted(len(faults), 'bad file')}:" + "".join(f"\n  {printable(fault)}" for fault in faults)
    if not (skip_bad and any_good):
        remedy = "Fix them, or pass --skip-bad to leave them out." if any_good else "No file is usable."
        raise ModalignError(f"{printable(str(folder))} has {listing}\n{remedy}")
    note(f"Left out {listing}")
