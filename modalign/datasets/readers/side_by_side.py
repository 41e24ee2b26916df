"""`x.jpg` or `x.wav` beside `x.txt`, which holds one caption a line."""

from pathlib import Path

from modalign.datasets.limits import MAX_TEXT_MEMBER_BYTES
from modalign.datasets.media import FileMedia, Media
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.rows import Row
from modalign.datasets.readers.text import numbered_lines, read_text

CAPTION_SUFFIXES = (".txt", ".caption")

# An item's media, and its caption file if it has one.
Sample = tuple[dict[str, Path], Path | None]


def pair_files(files: list[Path], options: ReadOptions) -> list[Sample]:
    """Media with the same stem make one item. For the user's own modality, its "column" is a suffix."""
    own = {f".{suffix.lstrip('.').lower()}": modality for modality, suffix in options.media_columns.items()}
    texts = {str(path.with_suffix("")): path for path in files if path.suffix.lower() in CAPTION_SUFFIXES}
    samples: list[Sample] = []
    by_stem: dict[str, dict[str, Path]] = {}
    for path in files:
        if modality := own.get(path.suffix.lower()) or modality_of(path):
            stem = str(path) if str(path) in texts else str(path.with_suffix(""))  # x.jpg.txt, or x.txt
            if stem not in by_stem or modality in by_stem[stem]:
                by_stem[stem] = {}
                samples.append((by_stem[stem], texts.get(stem)))
            by_stem[stem][modality] = path
    return samples


def read_sample(sample: Sample, encoding: str) -> list[Row]:
    paths, text = sample
    if text is None:
        first = next(iter(paths.values()))
        return [Row(str(first), problem=f"it has no caption file {first.stem}.txt beside it.")]
    if not text.is_file() or text.stat().st_size > MAX_TEXT_MEMBER_BYTES:
        return [
            Row(str(text), problem=f"it is not a file within the limit of {MAX_TEXT_MEMBER_BYTES:,} bytes.")
        ]
    media: dict[str, Media] = {modality: FileMedia(path) for modality, path in paths.items()}
    captions = [line for _, line in numbered_lines(read_text(text, encoding))]
    return [Row(str(text), media, caption) for caption in captions or [""]]
