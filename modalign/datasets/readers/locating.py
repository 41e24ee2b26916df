"""From the path that a caption file gives to the file on disk."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from modalign.datasets.media import FileMedia
from modalign.datasets.options import ReadOptions
from modalign.errors import ModalignError

# Public data sets often list bare file names, and keep the files in one of these.
USUAL_MEDIA_FOLDERS = ("images", "Images", "audio", "Flicker8k_Dataset", "flickr30k-images")


class Locator:
    """Finds media under `--media-root`, or else in `folder` or the other places that a layout uses."""

    def __init__(self, folder: Path, options: ReadOptions, also: Sequence[Path] = ()) -> None:
        bases = [folder, *also]
        if options.media_root is not None:
            bases = [Path(options.media_root).expanduser()]
            if not bases[0].is_dir():
                raise ModalignError(f"--media-root {options.media_root} is not a folder.")
        usual = [base / name for base in bases for name in USUAL_MEDIA_FOLDERS]
        self.roots = [bases[0], *(root for root in [*bases[1:], *usual] if root.is_dir())]
        self.found: dict[str, FileMedia] = {}

    def __call__(self, written: str) -> FileMedia:
        if written not in self.found:
            self.found[written] = FileMedia(self._find(written))
        return self.found[written]

    def _find(self, written: str) -> Path:
        if written.lstrip().lower().startswith(("http://", "https://", "s3://", "gs://")):
            raise ModalignError(f"{written} is a URL. Download the media first, and give their paths.")
        # The file may have been written on Windows, or on macOS, which decomposes accents in names.
        portable = os.path.expanduser(written.strip().replace("\\", "/"))  # noqa: PTH111 (never raises)
        accents = unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)
        for root in self.roots:
            for spelling in dict.fromkeys((written, portable, *accents)):
                if os.path.isfile(path := root / spelling):  # noqa: PTH113 (never raises)
                    return path
        return self.roots[0] / portable
