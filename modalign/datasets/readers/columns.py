"""Which columns of a table hold the media, the captions and the split."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from modalign.datasets.messages import examples
from modalign.datasets.options import ReadOptions
from modalign.datasets.readers.rows import NotACaptionFile

# Each list is in order of preference.
CAPTION_NAMES = (
    *("caption", "captions", "text", "txt", "sentence", "sentences", "description"),
    *("transcription", "transcript", "comment", "title"),
)
FILE_NAMES = ("filepath", "file_path", "file_name", "filename", "path", "file")
MEDIA_NAMES = {
    modality: (*words, *(f"{word}_{ending}" for word in words[:2] for ending in (*FILE_NAMES, "name")))
    for modality, words in {
        "image": ("image", "img", "picture", "photo", "jpg", "png"),
        "audio": ("audio", "sound", "wav", "flac", "mp3"),
    }.items()
}
SPLIT_NAMES = ("split",)
_NUMBERED_CAPTION = re.compile(r"caption_?\d+")
MAX_COLUMNS_SHOWN = 30


@dataclass(frozen=True)
class Columns:
    """Normalised column names. `file` holds media of either kind, told apart by suffix."""

    captions: tuple[str, ...]
    media: dict[str, str]
    file: str | None
    split: str | None
    notes: tuple[str, ...]

    @property
    def media_names(self) -> list[str]:
        return [*self.media.values(), *filter(None, [self.file])]

    @property
    def names(self) -> list[str]:
        return [*self.captions, *self.media_names, *filter(None, [self.split])]


@functools.lru_cache(maxsize=1024)
def normalise(name: object) -> str:
    """One spelling for "File Name", "fileName" and "file-name"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name).replace("\ufeff", "").strip())
    return re.sub(r"[\s_-]+", "_", words).casefold()


def chosen_media_columns(options: ReadOptions) -> dict[str, str]:
    """The column that the user gave for each modality."""
    chosen = {"image": options.image_column, "audio": options.audio_column, **options.media_columns}
    return {modality: column for modality, column in chosen.items() if column}


def find_columns(header: Iterable[object], source: str, options: ReadOptions) -> Columns:
    written = {normalise(name): str(name).strip() for name in header}

    def refuse(what: str, flag: str) -> NotACaptionFile:
        found = examples([repr(name[:60]) for name in written.values()], MAX_COLUMNS_SHOWN) or "none"
        return NotACaptionFile(f"{source} has no {what}. Its columns are: {found}. Pick one with {flag}.")

    def chosen(name: str, flag: str) -> str:
        if normalise(name) not in written:
            raise refuse(f"column {name!r}", flag)
        return normalise(name)

    media = {
        modality: chosen(name, f"--{modality}-column" if modality in MEDIA_NAMES else "--media-columns")
        for modality, name in chosen_media_columns(options).items()
    }
    caption = options.caption_column and chosen(options.caption_column, "--caption-column")
    split = options.split_column and chosen(options.split_column, "--split-column")
    free = written.keys() - {caption, split, *media.values()}
    notes = []

    def usual(names: Iterable[str], flag: str) -> str | None:
        present = [name for name in names if name in free]
        if len(present) > 1:
            first, *others = (repr(written[name]) for name in present)
            notes.append(f"The column {first} is used, not {' or '.join(others)}. {flag} picks another.")
        return present[0] if present else None

    numbered = [name for name in written if name in free and _NUMBERED_CAPTION.fullmatch(name)]
    if caption:
        captions = [caption]
    elif numbered:
        captions = ["caption", *numbered] if "caption" in free else numbered
    else:
        captions = list(filter(None, [usual(CAPTION_NAMES, "--caption-column")]))
    for modality, names in MEDIA_NAMES.items():
        if modality not in media and (name := usual(names, f"--{modality}-column")):
            media[modality] = name
    file = usual(FILE_NAMES, "--image-column or --audio-column")

    missing = {}
    if not captions:
        missing["caption column"] = "--caption-column"
    if not media and not file:
        missing["picture or sound column"] = "--image-column or --audio-column"
    if missing:
        raise refuse(" and no ".join(missing), ", and one with ".join(missing.values()))
    return Columns(tuple(captions), media, file, split or usual(SPLIT_NAMES, "--split-column"), tuple(notes))
