"""What a model's folder says about its training. A model loads and runs without it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modalign.datasets import Item
from modalign.storage import write_text

RECORD_FILE = "training.json"
MEDIA_FILE = "training-media.txt"
HASH_DIGITS = 16


def write_record(folder: Path, record: dict[str, Any], items: Sequence[Item]) -> None:
    write_text(folder / RECORD_FILE, json.dumps(record, indent=2) + "\n")
    write_text(folder / MEDIA_FILE, "\n".join(sorted(set().union(*map(_hashes, items)))) + "\n")


def read_record(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RECORD_FILE).read_bytes())


def unseen_in_training(folder: Path | None, items: Sequence[Item]) -> list[Item]:
    """The items none of whose media the model in `folder` was trained on."""
    known = folder and (folder / MEDIA_FILE).exists()
    seen = set((folder / MEDIA_FILE).read_text(errors="replace").split()) if folder and known else set()
    return [item for item in items if seen.isdisjoint(_hashes(item))]


def _hashes(item: Item) -> set[str]:
    return {media.digest[:HASH_DIGITS] for media in item.media.values()}
