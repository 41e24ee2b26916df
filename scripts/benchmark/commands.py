"""Whole commands, from a cold interpreter."""

import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import modalign
from modalign.datasets import Pairs
from modalign.settings import Settings
from scripts.benchmark import inputs
from scripts.benchmark.inputs import Setup
from scripts.benchmark.timing import OURS, Row

QUERY = "a dog runs on the grass"
QUESTION = "What does this show?"
INDEXED_PICTURES = 400
CAPTIONED_PICTURES = (1, 24)
COMPARED_ITEMS = {"train": 1000, "val": 200, "test": 200}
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
PEER_WRITE = """
import sys, transformers
folder, dtype, question, beams, penalty, new_tokens, *files = sys.argv[1:]
options = {"dtype": dtype, "attn_implementation": "eager"}
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
processor = transformers.AutoProcessor.from_pretrained(folder)
parts = [[{"type": "image", "path": file}, {"type": "text", "text": question}] for file in files]
inputs = processor.apply_chat_template(
    [[{"role": "user", "content": content}] for content in parts],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
).to(model.dtype)
search = {"num_beams": int(beams), "length_penalty": float(penalty)} if beams != "1" else {}
ids = model.generate(**inputs, **search, max_new_tokens=int(new_tokens))[:, inputs["input_ids"].shape[1] :]
print(*processor.batch_decode(ids, skip_special_tokens=True), sep="\\n")
"""


def python(*arguments: object, **variables: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | variables
    ).stdout


def printed(results: dict[str, str]) -> str:
    return f"printed {len(results[OURS].splitlines())} lines"


def few_of(pairs: Pairs) -> Pairs:
    return replace(pairs, items=pairs.split("train")[:20] + pairs.split("val")[:5] + pairs.split("test")[:2])


def commands(setup: Setup) -> Iterator[Row]:
    pairs, photos, indexes = inputs.pictures_only(setup.pairs), setup.folder / "photos", []
    photos.mkdir()
    inputs.jpegs(pairs.items[-INDEXED_PICTURES:], photos, (224, 224))
    model = modalign.train(few_of(pairs), preset="fast", epochs=1, out=setup.folder / "model").folder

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


def writing(setup: Setup) -> Iterator[Row]:
    """The fusion llava, since transformers can then run the very same model."""
    pairs = inputs.pictures_only(setup.pairs)
    files = inputs.jpegs(pairs.items[-max(CAPTIONED_PICTURES) :], setup.folder, (224, 224))
    few = few_of(pairs)
    questions = [
        {
            "image": item.media["image"].open(),
            "question": QUESTION,
            "answer": item.captions[0],
            "split": item.split,
        }
        for item in few.items
    ]

    def words(results: dict[str, str]) -> str:
        counts = (
            sum(len(line.split("\t")[-1].split()) for line in each.splitlines()) for each in results.values()
        )
        return f"words written: {', '.join(map(str, counts))}"

    for command, objective, data in (("caption", "caption", few), ("ask", "answer", questions)):
        settings = {"preset": "fast", "objective": objective, "fusion": "llava"}
        model = modalign.train(data, **settings, epochs=4, out=setup.folder / command)
        exported = modalign.export(model, setup.folder / f"{command}-exported", "transformers")[0].parent
        search = model.language.beams, model.language.length_penalty, model.language.max_new_tokens
        peer = partial(
            python, "-c", PEER_WRITE, exported, str(setup.dtype).removeprefix("torch."), QUESTION, *search
        )
        for count in CAPTIONED_PICTURES if command == "caption" else (1,):
            arguments = [*files[:count], *(["--question", QUESTION] if command == "ask" else [])]
            yield Row(
                f"modalign {command}, {count} JPEGs",
                partial(python, "-m", "modalign", command, model.folder, *arguments),
                {"transformers": partial(peer, *files[:count])},
                words,
            )


def compare(setup: Setup) -> Iterator[Row]:
    def run(data: object, threads: int) -> str:
        out = tempfile.mkdtemp(dir=setup.folder)
        return python("-m", "modalign", "compare", "--data", data, "--out", out, OMP_NUM_THREADS=str(threads))

    table, cores = setup.folder / "pairs.csv", torch.get_num_threads()
    items = [item for split, count in COMPARED_ITEMS.items() for item in setup.pairs.split(split)[:count]]
    with table.open("w", encoding="utf-8", newline="") as file:
        rows = ((item.media["image"].open(), text, item.split) for item in items for text in item.captions)
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    # The scenes are generated, and the features cached, outside the timing.
    modalign.inspect(Settings.data)
    modalign.compare(table, methods=["cca"], out=setup.folder / "cached")
    for data, name in (
        (Settings.data, "the default synthetic scenes"),
        (table, f"{len(items):,} cached pictures"),
    ):
        yield Row(
            f"modalign compare, {name}, on {cores} cores",
            partial(run, data, cores),
            {"itself on one core": partial(run, data, 1)},
            printed,
        )
