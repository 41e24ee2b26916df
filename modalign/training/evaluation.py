"""`modalign.evaluate`: which items of the data a stored model may fairly be scored on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modalign.datasets import Item, Pairs, load_pairs
from modalign.datasets.items import canonical_split
from modalign.datasets.splits import carved_as_in_version_1
from modalign.encoders import check_readable
from modalign.errors import ModalignError
from modalign.features.conversations import ConversationDataset
from modalign.features.dataset import FeatureDataset
from modalign.models.folder import load
from modalign.models.model import Model
from modalign.progress import note
from modalign.training.run import unseen_by
from modalign.training.scores import score

MUST_BE_NEW_TO = {"train": (), "val": ("train",), "test": ("train", "val"), "all": ("train", "val")}


def evaluate(
    model: Model | str | Path,
    data: Any,
    *,
    split: str | None = None,
    beams: int | None = None,
    precision: str = "auto",
    device: str = "auto",
    **read_options: Any,
) -> dict[str, Any]:
    """Score a model on one split of the data, or on `all` of it.

    By default that is the test split or, where the data names none, all of it. Items that would
    flatter the score, because the model has met them before, are left out.
    """
    loaded: Model = model if isinstance(model, Model) else load(model, precision=precision, device=device)
    asks = bool(loaded.spec.language and loaded.spec.language.task == "answer")
    pairs = load_pairs(data, prefer_conversations=asks, **read_options)
    if pairs.has_conversations and not loaded.spec.language:
        raise ModalignError(
            f"{pairs.name} holds questions or conversations, which a retrieval model cannot answer."
        )
    split = split or ("test" if pairs.names_splits and "test" not in pairs.carved else "all")
    split = split if split == "all" else canonical_split(split)
    for remark in pairs.notes:
        if split != "all" or "carved out" not in remark:
            note(remark)
    items = _items_to_score(loaded, pairs, split)
    present = {part.modality for item in items for part in item.attachments} | {"text"}
    encoders = {name: loaded.encoder(name) for name in loaded.spec.encoders if name in present}
    if "text" in encoders:
        check_readable(encoders["text"], [text for item in items for text in item.captions], "the captions")
    dataset = (ConversationDataset if pairs.has_conversations else FeatureDataset).encode(
        items, encoders, loaded.device
    )
    counts = {"split": split, "items": len(items), "captions": len(dataset.texts), "skipped": pairs.skipped}
    return {**score(loaded, dataset, beams).figures, **counts}


def _items_to_score(model: Model, pairs: Pairs, split: str) -> list[Item]:
    if any(spec.square_layout for spec in model.spec.encoders.values()):
        # Version 1 split some data otherwise. On its own training data, a model keeps the splits it had.
        stored = carved_as_in_version_1(pairs)
        if stored.split("val") and not unseen_by(model.folder, stored.split("val"), ["val"]):
            pairs = stored
    chosen = pairs.items if split == "all" else pairs.split(split)
    if split in pairs.carved:
        note(
            f"Scoring {len(chosen):,} of {len(pairs):,} items. For all that are new to the model: --split all"
        )
    known, wanted = set(model.spec.media), " or ".join(model.spec.media)
    readable = [
        replace(item, media={name: media for name, media in item.media.items() if name in known})
        for item in chosen
        if (set(item.media) <= known if item.conversations else known & set(item.media))
    ]
    if len(readable) < len(chosen):
        note(f"Left out {len(chosen) - len(readable):,} items that have no {wanted}.")
    items = unseen_by(model.folder, readable, MUST_BE_NEW_TO[split], pairs.split_by_question)
    if len(items) < len(readable):
        note(f"Left out {len(readable) - len(items):,} items that the model was trained or validated on.")
    if pairs.split_by_question and (
        met := len(items) - len(unseen_by(model.folder, items, MUST_BE_NEW_TO[split]))
    ):
        note(
            f"The questions are new, but the model has met the pictures or sounds "
            f"of {met:,} of the {len(items):,} items."
        )
    if not items:
        raise ModalignError(f"The {split} split of {pairs} has no {wanted} that is new to the model.")
    return items
