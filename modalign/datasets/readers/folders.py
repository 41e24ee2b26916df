"""Folders with no table: `x.jpg` or `x.wav` with `x.txt`, or a folder for each class."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from modalign.datasets.limits import MAX_TEXT_MEMBER_BYTES
from modalign.datasets.media import FileMedia, Media
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.rows import Reading, Row
from modalign.datasets.readers.text import numbered_lines, read_text
from modalign.datasets.split_names import HELD_OUT, labels_of_names

CAPTION_SUFFIXES = (".caption", ".txt")  # Where both exist, the .txt usually holds tags.
CLASS_LAYOUT = "a folder for each class"
_MEDIA_FOLDERS = {"images", "imgs", "audio", "wav", "wavs", "clips", "data", "files"}
_TEXT_FOLDERS = {"caption", "captions", "text", "texts", "txt", "transcript", "transcripts"}


class Sample(NamedTuple):
    """An item's media, and its caption file if it has one."""

    paths: dict[str, Path]
    text: Path | None

    @property
    def first(self) -> Path:
        return next(iter(self.paths.values()))

    @property
    def media(self) -> dict[str, Media]:
        return {modality: FileMedia(path) for modality, path in self.paths.items()}


def pair_files(files: list[Path], options: ReadOptions) -> list[Sample]:
    """Media with the same stem make one item. A "column" is a suffix here."""
    own = {_suffix(suffix): modality for modality, suffix in options.media_columns.items()}
    suffixes = [_suffix(options.caption_column)] if options.caption_column else CAPTION_SUFFIXES
    texts = {
        str(path)[: -len(suffix)]: path
        for suffix in reversed(suffixes)
        for path in files
        if path.name.lower().endswith(suffix)
    }
    samples: list[Sample] = []
    by_stem: dict[str, dict[str, Path]] = {}
    for path in files:
        if modality := own.get(path.suffix.lower()) or modality_of(path):
            stem = str(path) if str(path) in texts else str(path.with_suffix(""))  # x.jpg.txt, or x.txt
            if stem not in by_stem or modality in by_stem[stem]:
                by_stem[stem] = {}
                samples.append(Sample(by_stem[stem], texts.get(stem)))
            by_stem[stem][modality] = path
    if any(sample.text for sample in samples):
        return samples

    # captions/x.txt for images/x.jpg, where the stem leaves no doubt.
    apart = {Path(stem): path for stem, path in texts.items() if _TEXT_FOLDERS & set(path.parts[-3:-1])}
    counts = Counter(stem.name for stem in apart), Counter(sample.first.stem for sample in samples)
    by_name = {
        stem.name: path for stem, path in apart.items() if all(count[stem.name] == 1 for count in counts)
    }
    return [sample._replace(text=by_name.get(sample.first.stem)) for sample in samples]


def _suffix(column: str) -> str:
    return f".{column.lstrip('.').lower()}"


def read_side_by_side(samples: list[Sample], options: ReadOptions) -> Reading:
    suffixes = sorted({sample.text.suffix.lower() for sample in samples if sample.text})
    reading = Reading("captions beside their media")
    for sample in samples:
        reading.rows += _read_sample(sample, suffixes[0], options.encoding)
    if len(suffixes) == 1:
        reading.columns["caption"] = options.caption_column or suffixes[0].lstrip(".")
    if len(reading.rows) > len(samples):
        reading.notes.append("Each line of a caption file is taken as one caption.")
    return reading


def _read_sample(sample: Sample, suffix: str, encoding: str) -> list[Row]:
    text, media = sample.text, sample.media
    if text is None:
        return [
            Row(str(sample.first), problem=f"it has no caption file {sample.first.stem}{suffix} beside it.")
        ]
    if not text.is_file() or text.stat().st_size > MAX_TEXT_MEMBER_BYTES:
        return [
            Row(str(text), problem=f"it is not a file within the limit of {MAX_TEXT_MEMBER_BYTES:,} bytes.")
        ]
    captions = [line for _, line in numbered_lines(read_text(text, encoding))]
    return [Row(str(text), media, caption) for caption in captions or [""]]


def read_class_folders(samples: list[Sample], folder: Path) -> Reading | None:
    """Each file's caption is the name of its class's folder. None unless there are two classes or more."""
    folders = {path: path.relative_to(folder).parts for path in {sample.first.parent for sample in samples}}
    labels = labels_of_names({part for parts in folders.values() for part in parts})
    classes = {}
    for path, parts in folders.items():
        names = [part for part in parts if part.lower() not in _MEDIA_FOLDERS]
        # One part may be the split's. A second "train", or one in data with no splits, is the vehicle.
        if not HELD_OUT.isdisjoint(labels.values()):
            splits = sorted(filter(labels.get, names), key=lambda name: labels[name] not in HELD_OUT)
            for split in splits[:1]:
                names.remove(split)
        if names:
            classes[path] = re.sub(r"^\d+\.(?=\D)", "", names[-1]).replace("_", " ")
    if len(set(classes.values())) < 2:
        return None
    reading = Reading(
        CLASS_LAYOUT, notes=["There is no caption file, so each file's caption is its folder's name."]
    )
    for sample in samples:
        caption = classes.get(sample.first.parent, "")
        problem = None if caption else "it lies in no class's folder."
        reading.rows.append(Row(str(sample.first), sample.media, caption, problem=problem))
    return reading
