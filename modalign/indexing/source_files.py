"""Which pictures and sounds a folder holds, and what is in each."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from modalign.datasets import modality_of
from modalign.datasets.checking import media_faults
from modalign.datasets.listing import list_files
from modalign.datasets.media import FileMedia, Media
from modalign.datasets.messages import counted, examples, printable
from modalign.errors import ModalignError
from modalign.progress import note

HASH_ONLY = ""  # No modality, so nothing is decoded.


class Content(NamedTuple):
    """All that decides an embedding. Copies and renamed files have the same."""

    modality: str
    digest: bytes


class SourceFile(NamedTuple):
    name: str
    stamp: bytes
    content: Content


def list_media(folder: Path, modalities: Sequence[str]) -> dict[str, str]:
    """Each file's modality, by its path below `folder`. An unmounted disk is an error, not an empty list."""
    if not folder.is_dir():
        raise ModalignError(f"{folder} is not a folder. Nothing was changed.")
    depth = len(folder.parts)
    found = {"/".join(path.parts[depth:]): kind for path in list_files(folder) if (kind := modality_of(path))}
    usable = {name: kind for name, kind in found.items() if kind in modalities}
    wanted = " or ".join(modalities)
    if not usable:
        raise ModalignError(f"{folder} holds no {wanted} files. Nothing was changed.")
    if others := [name for name in found if name not in usable]:
        note(
            f"Left out {counted(len(others), 'file')}, as this model takes only {wanted}: {examples(others)}."
        )
    return usable


def stamp_of(folder: Path, name: str) -> bytes:
    """It changes whenever the file may have: a program can set the mtime back, but not the ctime."""
    try:
        status = os.stat(f"{folder}/{name}")  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError:
        return b""  # Checking the file will say what is wrong.
    facts = (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()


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
        remedy = "Mend them, or pass --skip-bad to leave them out." if any_good else "No file is usable."
        raise ModalignError(f"{printable(str(folder))} has {listing}\n{remedy}")
    note(f"Left out {listing}")
