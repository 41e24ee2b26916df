"""What a model's folder says about its training. A model loads and runs without it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modalign.datasets import Item, Pairs
from modalign.storage import write_text

RECORD_FILE = "training.json"
HASH_DIGITS = 16


def write_record(folder: Path, record: dict[str, Any], pairs: Pairs, donor: Path | None) -> None:
    """Also keep hashes of the media that shaped the model, those of the model it started from included."""
    write_text(folder / RECORD_FILE, json.dumps(record, indent=2) + "\n")
    for split in ("train", "val"):
        hashes = _seen(donor, split).union(*map(_hashes, pairs.split(split)))
        write_text(_seen_file(folder, split), "\n".join(sorted(hashes)) + "\n")


def read_record(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RECORD_FILE).read_bytes())


def unseen_by(folder: Path | None, items: Sequence[Item], splits: Sequence[str]) -> list[Item]:
    """The items none of whose media the model in `folder` met in these splits of its own data."""
    seen = set[str]().union(*(_seen(folder, split) for split in splits))
    return [item for item in items if seen.isdisjoint(_hashes(item))]


def _seen_file(folder: Path, split: str) -> Path:
    return folder / f"seen-{split}.txt"


def _seen(folder: Path | None, split: str) -> set[str]:
    if folder is None or not _seen_file(folder, split).exists():
        return set()
    return set(_seen_file(folder, split).read_text(errors="replace").split())


def _hashes(item: Item) -> set[str]:
    return {media.digest[:HASH_DIGITS] for media in item.media.values()}
