"""`index.json`: the model, the source folder, and the array files that make up the index.

It is replaced last, in one step, so a reader sees the old index or the new one.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import StringConstraints

from modalign.storage import read_versioned, write_versioned
from modalign.validation import validate

MANIFEST_FILE = "index.json"
ID_PATTERN = "[0-9a-f]{16}"

ArrayName = Literal["files", "paths", "embeddings", "corrections", "tokens"]
ArrayId = Annotated[str, StringConstraints(pattern=f"^{ID_PATTERN}$")]  # It can name no other folder.


@dataclass(frozen=True)
class ModelLink:
    """`name` is a Hugging Face id, or a folder relative to the index."""

    name: str
    on_hub: bool
    fingerprint: str


@dataclass(frozen=True)
class Manifest:
    """`folder` is relative to the index. `arrays` is empty until the first run finishes."""

    model: ModelLink
    folder: str
    arrays: dict[ArrayName, ArrayId]


def read_manifest(index: Path) -> Manifest:
    return validate(Manifest, read_versioned(index / MANIFEST_FILE, "index"), str(index / MANIFEST_FILE))


def write_manifest(index: Path, manifest: Manifest) -> None:
    write_versioned(index / MANIFEST_FILE, "index", asdict(manifest))


def array_path(index: Path, name: str, array_id: str) -> Path:
    return index / f"{name}-{array_id}.npy"


def link_to(target: Path, index: Path) -> str:
    """A path that holds as long as the two move together. None leads to another Windows drive."""
    target, index = target.resolve(), index.resolve()
    return (Path(os.path.relpath(target, index)) if target.drive == index.drive else target).as_posix()


def follow_link(link: str, index: Path) -> Path:
    return (index / link).resolve()
