"""Listing and clearing the feature cache."""

import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from modalign.storage import cache_root, read_versioned


def features_root() -> Path:
    return cache_root() / "features"


def size_in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def list_cache() -> list[dict[str, Any]]:
    """One entry for each encoder, revision, precision and preprocessing."""
    return [
        {
            **read_versioned(layout, "cache")["identity"],
            "folder": str(layout.parent),
            "bytes": sum(file.stat().st_size for file in layout.parent.iterdir()),
        }
        for layout in sorted(features_root().glob("*/features.json"))
    ]


def clear_cache() -> None:
    """Delete the folders that the cache made, and nothing else that may lie beside them."""
    for folder in features_root().glob("[0-9a-f]" * 24 + "/"):
        with FileLock(folder / "lock"):
            shutil.rmtree(folder)
