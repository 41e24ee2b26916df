"""Whole commands, from a cold interpreter."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from sentence_transformers import SentenceTransformer

import modalign
from modalign.datasets import Pairs
from modalign.settings import Settings
from scripts.benchmark import inputs
from scripts.benchmark.timing import OURS, Row
from scripts.benchmark.training import pictures_only

QUERY = "a dog runs on the grass"


def python(*arguments: object) -> Callable[[], str]:
    return lambda: (
        subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True
        ).stdout
    )


def startup(pairs: Pairs, folder: Path) -> Iterator[Row]:
    photos = folder / "photos"
    photos.mkdir()
    files = inputs.jpegs(pairs.items[:20], photos, (224, 224))
    (photos / "pairs.csv").write_text(
        "image,caption\n" + "".join(f"{file.name},photo {file.stem}\n" for file in files)
    )
    few = pictures_only(replace(pairs, items=pairs.split("train")[:20] + pairs.split("val")[:5]))
    modalign.index(
        modalign.train(few, preset="fast", epochs=1, out=folder / "searched"), photos, folder / "index"
    )

    def printed(results: dict[str, str]) -> str:
        return f"printed {len(results[OURS].splitlines())} lines"

    torch_import = {"import torch": python("-c", "import torch")}
    yield Row("modalign --help", python("-m", "modalign", "--help"), torch_import, printed)
    yield Row(
        "modalign inspect, 20 rows",
        python("-m", "modalign", "inspect", photos / "pairs.csv"),
        torch_import,
        printed,
    )
    SentenceTransformer(Settings.text_encoder)  # Its download is not timed.
    loading = f"SentenceTransformer({Settings.text_encoder!r}, local_files_only=True)"
    peer = f"from sentence_transformers import SentenceTransformer; {loading}.encode({QUERY!r})"
    search = python("-m", "modalign", "search", folder / "index", QUERY)
    yield Row("modalign search, by text", search, {"sentence-transformers": python("-c", peer)}, printed)
