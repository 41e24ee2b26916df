"""Whole commands, from a cold interpreter."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import modalign
from modalign.settings import Settings
from scripts.benchmark import inputs
from scripts.benchmark.inputs import Setup
from scripts.benchmark.timing import OURS, Row

QUERY = "a dog runs on the grass"
INDEXED_PICTURES = 400
PEER_SEARCH = f"""
from sentence_transformers import SentenceTransformer
SentenceTransformer({Settings.text_encoder!r}, local_files_only=True).encode({QUERY!r})
"""
PEER_INDEX = f"""
import pathlib, sys, torch, transformers
from PIL import Image
name, dtype = {Settings.image_encoder!r}, sys.argv[2]
processor = transformers.AutoImageProcessor.from_pretrained(name, local_files_only=True)
model = transformers.AutoModel.from_pretrained(name, dtype=dtype, local_files_only=True)
files = sorted(pathlib.Path(sys.argv[1]).glob("*.jpg"))
with torch.inference_mode():
    for start in range(0, len(files), 4):
        pictures = list(map(Image.open, files[start : start + 4]))
        model(**processor(pictures, return_tensors="pt").to(model.dtype))
"""


def python(*arguments: object, **variables: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | variables
    ).stdout


def printed(results: dict[str, str]) -> str:
    return f"printed {len(results[OURS].splitlines())} lines"


def commands(setup: Setup) -> Iterator[Row]:
    pairs, photos, indexes = inputs.pictures_only(setup.pairs), setup.folder / "photos", []
    photos.mkdir()
    inputs.jpegs(pairs.items[-INDEXED_PICTURES:], photos, (224, 224))
    few = replace(pairs, items=pairs.split("train")[:20] + pairs.split("val")[:5] + pairs.split("test")[:2])
    model = modalign.train(few, preset="fast", epochs=1, out=setup.folder / "model").folder

    def index() -> str:
        indexes.append(tempfile.mkdtemp(dir=setup.folder))
        return python("-m", "modalign", "index", model, photos, "--out", indexes[-1])

    peer = partial(python, "-c", PEER_INDEX, photos, str(setup.dtype).removeprefix("torch."))
    yield Row(f"modalign index, {INDEXED_PICTURES} JPEGs", index, {"transformers": peer}, printed)
    yield Row(
        "modalign search, by text",
        partial(python, "-m", "modalign", "search", indexes[-1], QUERY),
        {"sentence-transformers": partial(python, "-c", PEER_SEARCH)},
        printed,
    )


def compare(setup: Setup) -> Iterator[Row]:
    def run(threads: int) -> str:
        out = tempfile.mkdtemp(dir=setup.folder)
        return python("-m", "modalign", "compare", "--out", out, OMP_NUM_THREADS=str(threads))

    modalign.inspect(Settings.data)  # The scenes are generated outside the timing.
    yield Row(
        f"modalign compare, the default synthetic scenes, on {torch.get_num_threads()} cores",
        partial(run, torch.get_num_threads()),
        {"itself on one core": partial(run, 1)},
        lambda results: results[OURS],
    )
