"""The words that people use for splits, and when a name that holds one means it.

A name has a *label*: train, val or test, or dev, development, eval or holdout, whose meaning depends on
the other labels of the data set.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from modalign.errors import ModalignError

SPLITS = ("train", "val", "test")
PLAIN_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LABEL_OF_WORD = {
    **PLAIN_NAMES,
    **{"trn": "train", "trainval": "train", "tst": "test", "devtest": "test", "dev": "dev", "devel": "dev"},
    **{"development": "development", "eval": "eval", "evaluation": "eval"},
    **{"validate": "val", "testdev": "test"},
    **{"holdout": "holdout", "heldout": "holdout"},
}
HELD_OUT = frozenset({"val", "dev", "test", "eval", "holdout"})
TRAINED_ON = frozenset({"train", "development"})

# Words that say nothing about a subject: "test_images" is a split, and "blood_test" is not.
_GENERIC_TEXT = """
    image images img imgs picture pictures pics photo photos audio audios sound sounds wav wavs clips media
    file files data dataset set sets split splits subset list lists part shard shards samples of is in
    caption captions annotation annotations metadata labels pairs manifest coco audioset
    clean other seen unseen public private balanced unbalanced
    csv tsv txt json jsonl ndjson parquet tar gz tgz
"""
_GENERIC_WORDS = frozenset(_GENERIC_TEXT.split())
_JOINED = re.compile(rf"({'|'.join(_LABEL_OF_WORD)})(sets?|data|images|split|list)\b")
_ANY_WORD = re.compile("train|val|test|dev|trn|tst|out", re.IGNORECASE)
_SPLIT_COLUMN = re.compile(
    r"(.+_)?(splits?|subset|partition|k?fold)(_.+|\d+)?|((data|image|audio)_)?set(_name|_type)?"
)
MAX_NAME_CHARACTERS = 40


def canonical_split(name: str) -> str:
    try:
        return PLAIN_NAMES[name.strip().lower()]
    except KeyError:
        raise ModalignError(unknown_split(name)) from None


def unknown_split(name: str) -> str:
    return f"the split {name!r} is none of train, val (dev, validation) and test."


@functools.lru_cache(maxsize=4096)
def parse_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The label among a name's words, and its words that are neither that nor generic."""
    text = re.sub(r"(?<=[a-z])[AB]$|\b[0-9a-f]{8,}\b", "", name)  # RefCOCO's "testA"; a shard's hash.
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", text).lower()
    words = _JOINED.sub(r" \1 \2", re.sub(r"\b(h[oe]ld) out\b", r"\1out", text)).split()
    labels = {_LABEL_OF_WORD[word] for word in words if word in _LABEL_OF_WORD}
    if len(labels) > 1:  # "train_val" is trained on, and "dev_test" is tested on.
        labels -= {"val", "dev", "development"}
    subject = tuple(word for word in words if word not in _LABEL_OF_WORD and word not in _GENERIC_WORDS)
    return labels.pop() if len(labels) == 1 else None, subject


def may_name_split(column: str, value: object) -> bool:
    """Whether a cell is worth keeping until the whole column can be judged."""
    if not isinstance(value, str | int | float) or value != value or not str(value).strip():
        return False
    if is_split_column(column) or flag_label(column):
        return True
    text = str(value)
    return len(text) <= MAX_NAME_CHARACTERS and bool(_ANY_WORD.search(text) and parse_name(text)[0])


@functools.lru_cache(maxsize=1024)
def is_split_column(column: str) -> bool:
    """Whether a normalised column name, such as "partition" or "train_test", promises splits."""
    return bool(_SPLIT_COLUMN.fullmatch(column)) or {"train", "test"} <= set(column.split("_"))


@functools.lru_cache(maxsize=1024)
def flag_label(column: str) -> str | None:
    """The split that a column of true and false marks, as "is_test" does."""
    label, subject = parse_name(column)
    return None if subject else label


def version_1_split_of_file(relative: Path) -> str | None:
    """Format version 1 took any plain split word in a path for its split."""
    for part in reversed(relative.parts):
        splits = {PLAIN_NAMES[word] for word in re.findall("[a-z]+", part.lower()) if word in PLAIN_NAMES}
        if len(splits) == 1:
            return splits.pop()
    return None


def labels_of_names(names: Iterable[str]) -> dict[str, str]:
    """The names that stand for a split.

    One with a subject does so only beside its counterpart: "cats_test" beside "cats_train" or "cats".
    """
    parsed = {name: parse_name(name) for name in names}
    by_subject = defaultdict(set)
    for label, subject in parsed.values():
        by_subject[subject].add(label)
    return {
        name: label
        for name, (label, subject) in parsed.items()
        if label and (not subject or (len(by_subject[subject]) > 1 and by_subject[subject] & HELD_OUT))
    }


def labels_of_files(paths: Collection[Path]) -> dict[Path, str]:
    """The split in relative paths such as `train/metadata.csv` and `captions_val2017.json`."""

    def innermost(labels: dict[str, str]) -> dict[Path, str]:
        return {path: labels[part] for path in paths for part in path.parts if part in labels}

    parts = {part for path in paths for part in path.parts}
    strict = innermost(labels_of_names(parts))
    # Files that name different splits mean them, whatever else they say: flickr_train.csv, coco_test.csv.
    loose = innermost({part: label for part in parts if (label := parse_name(part)[0])})
    return loose if len(set(strict.values())) < 2 <= len(set(loose.values())) else strict


def splits_of_labels(labels: Collection[str]) -> dict[str, str]:
    """What each label means beside the others."""
    meaning = {"train": "train", "val": "val", "test": "test"}
    # Sound challenges publish a development set to train on, and an evaluation set to test on.
    meaning["development"] = "val" if "train" in labels else "train"
    has_training = not TRAINED_ON.isdisjoint(labels)
    meaning["dev"] = "train" if "eval" in labels and not has_training else "val"
    has_val = any(meaning.get(label) == "val" for label in labels)
    meaning["eval"] = "val" if "test" in labels and not has_val else "test"
    if has_training:
        meaning["holdout"] = "val" if "test" in labels and not has_val else "test"
    return meaning
