"""`modalign.evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modalign.datasets import Item, Pairs
from modalign.datasets.items import canonical_split
from modalign.datasets.loading import read_pairs
from modalign.errors import ModalignError
from modalign.models import folder as model_folder
from modalign.models.model import Model
from modalign.progress import note
from modalign.training.corpus import Corpus
from modalign.training.record import unseen_by
from modalign.training.testing import score

MUST_BE_NEW_TO = {"train": (), "val": ("train",), "test": ("train", "val"), "all": ("train", "val")}


def evaluate(
    model: Model | str | Path,
    data: Any,
    *,
    split: str = "test",
    beams: int = 1,
    precision: str = "auto",
    device: str = "auto",
    **read_options: Any,
) -> dict[str, Any]:
    """Score a model on one split of the data, or on `all` of it.

    Items that would flatter the score, because the model has met them before, are left out.
    """
    if not isinstance(model, Model):
        model = model_folder.load(model, precision=precision, device=device)
    pairs = read_pairs(data, read_options)
    items = _items_to_score(model, pairs, split)
    present = {modality for item in items for modality in item.media} | {"text"}
    corpus = Corpus.encode(
        items, {name: model.encoder(name) for name in model.spec.encoders if name in present}
    )
    counts = {"split": split, "items": len(items), "captions": len(corpus.texts), "skipped": pairs.skipped}
    default_rule = {} if model.spec.language else {"default_rule": model.spec.scoring.rule}
    return {**score(model, corpus, beams).figures, **default_rule, **counts}


def _items_to_score(model: Model, pairs: Pairs, split: str) -> list[Item]:
    split = split if split == "all" else canonical_split(split)
    chosen = pairs.items if split == "all" else pairs.split(split)
    if split in pairs.carved:
        note(
            f"Scoring {len(chosen):,} of {len(pairs):,} items. For all that are new to the model: --split all"
        )
    known, wanted = set(model.spec.media), " or ".join(model.spec.media)
    readable = [
        replace(item, media={name: media for name, media in item.media.items() if name in known})
        for item in chosen
        if known & set(item.media)
    ]
    if len(readable) < len(chosen):
        note(f"Left out {len(chosen) - len(readable):,} items that have no {wanted}.")
    items = unseen_by(model.folder, readable, MUST_BE_NEW_TO[split])
    if len(items) < len(readable):
        note(f"Left out {len(readable) - len(items):,} items that the model was trained or validated on.")
    if not items:
        raise ModalignError(f"The {split} split of {pairs} has no {wanted} that is new to the model.")
    return items
