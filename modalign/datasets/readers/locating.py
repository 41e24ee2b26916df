"""From the paths or ids that a caption file gives to the files on disk."""

import functools
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from modalign.datasets.media import FileMedia, is_url, refuse_url
from modalign.datasets.messages import examples
from modalign.datasets.modality import modality_of
from modalign.datasets.options import ReadOptions
from modalign.datasets.split_names import parse_name
from modalign.errors import ModalignError

# Public data sets often list bare file names, and keep the files in one of these.
USUAL_MEDIA_FOLDERS = ("images", "Images", "audio", "Flicker8k_Dataset", "flickr30k-images")
MAX_SEARCHED_FOLDERS = 20_000
MAX_LEVELS_UP = 2
MIN_SHARE_IN_NEIGHBOURS = 0.5  # Outside the table's own folder, a few matching names may be chance.
MAX_NEIGHBOURS = 12  # A folder with more subfolders holds many data sets, not the parts of one.
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
# Downloaders save a YouTube clip as "Y<id>", "<id>_30_40" or "[<id>]-[30-40]".
_CLIP_NAME = re.compile(r"\[?(.+?)\]?(?:[_-]\[?[\d.]+\]?){0,2}")
_YOUTUBE_ID_LENGTH = 11


class Lookup(NamedTuple):
    """How the names in one column lead to files.

    Attributes:
        find: From a name, and its row's split if there is one, to a file or one for each modality.
        share: Of the names that were tried, those that it found.
        example: A file that it found.
        searched: The folder that was searched, if the names are not paths.
    """

    find: Callable[[str, str | None], list[FileMedia]]
    share: float = 0
    example: Path | None = None
    searched: Path | None = None


class Locator:
    """Finds the media of one table. With no table's path, nothing is searched but `--media-root`."""

    def __init__(self, table: Path | None, options: ReadOptions, also: Sequence[Path] = ()) -> None:
        bases = [table.parent if table else Path(), *also]
        self.may_search, self.may_go_up = bool(table or options.media_root), not options.media_root
        if options.media_root is not None:
            bases = [Path(options.media_root).expanduser()]
            if not bases[0].is_dir():
                raise ModalignError(f"--media-root {options.media_root} is not a folder.")
        usual = [base / name for base in bases for name in USUAL_MEDIA_FOLDERS]
        self.roots = [bases[0], *(root for root in [*bases[1:], *usual] if root.is_dir())]
        self.label = table and (_label(table.name) or _label(table.parent.name))
        self.media = functools.cache(FileMedia)  # One object a file, so that it is checked once.
        self.as_written = functools.cache(self._as_written)
        self.index = functools.cache(lambda modality, youtube: _Index(self.nearby[1], modality, youtube))

    def lookup(self, names: Sequence[str], modality: str | None, youtube: bool = False) -> Lookup:
        """Take the names as paths. Only if none of them exists, search for files of those names.

        The choice holds for the whole column, so a missing file is never replaced by another of its name.
        """
        paths = [self.as_written(name).path for name in names if not is_url(name)]
        if found := list(filter(os.path.isfile, paths)):
            return Lookup(self._find_as_written, len(found) / len(names), found[0])
        if names and self.may_search and modality in ("image", "audio", None):
            folder, index = self.nearby[0], self.index(modality, youtube)
            for depth in range(max(len(path_parts(name)) for name in names), 0, -1):
                matches = [paths for name in names if (paths := index.matches(name, depth))]
                share = len(matches) / len(names)
                if share and (folder == self.roots[0] or share >= MIN_SHARE_IN_NEIGHBOURS):
                    search = _Search(self, index, depth, matches[0][0], max(map(len, matches)) > 1)
                    return Lookup(search.find, share, search.example, folder)
        return Lookup(self._find_as_written)

    def _find_as_written(self, name: str, split: str | None) -> list[FileMedia]:
        return [self.as_written(name)]

    def _as_written(self, written: str) -> FileMedia:
        refuse_url(written)
        # The file may have been written on Windows, or on macOS, which decomposes accents in names.
        portable = os.path.expanduser(written.strip().replace("\\", "/"))  # noqa: PTH111 (never raises)
        accents = unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)
        # A cell loses its leading space, which some of Clotho's file names have.
        for root in self.roots:
            for spelling in dict.fromkeys((written, portable, *accents, f" {portable}")):
                if os.path.isfile(path := root / spelling):  # noqa: PTH113 (never raises)
                    return self.media(path)
        return self.media(self.roots[0] / portable)

    @functools.cached_property
    def nearby(self) -> tuple[Path, list[Path]]:
        """The nearest folder that holds any media: the table's own, or one above it."""
        folder = self.roots[0]
        files = list(_media_under(folder))
        for _ in range(MAX_LEVELS_UP * self.may_go_up):
            if files:
                break
            came_from, folder = folder.resolve(), folder.resolve().parent
            neighbours = [path for path in map(Path, _scan(folder)[0]) if path != came_from]
            if len(neighbours) > MAX_NEIGHBOURS:
                break
            # A neighbour with a table of its own is another data set.
            others = [
                path for path in neighbours if any(name.endswith(_TABLE_SUFFIXES) for name in _scan(path)[1])
            ]
            files = list(_media_under(folder, skip=others))
        return folder, files


class _Index:
    """Files by stem."""

    def __init__(self, files: list[Path], modality: str | None, youtube: bool) -> None:
        self.by_stem: dict[str, list[Path]] = {}
        self.by_alias: dict[str, list[Path]] = {}
        for path in (path for path in files if modality in (None, modality_of(path))):
            stem = path_parts(path.name)[-1]
            self.by_stem.setdefault(stem, []).append(path)
            aliases = {stem.lstrip("0") or "0"} if stem.isdigit() else set()  # COCO pads its ids.
            for name in (stem, stem.removeprefix("Y")) if youtube else ():
                if clip := _CLIP_NAME.fullmatch(name):
                    aliases |= {clip[1], name.removeprefix("[")[:_YOUTUBE_ID_LENGTH]}
            for alias in aliases:
                self.by_alias.setdefault(alias, []).append(path)

    def matches(self, name: str, depth: int) -> list[Path]:
        """The files whose paths end in the last `depth` parts of `name`, with any suffix."""
        *folders, stem = path_parts(name)[-depth:]
        paths = self.by_stem.get(stem) or self.by_alias.get(stem, [])
        return [
            path for path in paths if not folders or path_parts(str(path))[-len(folders) - 1 : -1] == folders
        ]


class _Search(NamedTuple):
    locator: Locator
    files: _Index
    depth: int
    example: Path
    has_repeated_names: bool

    def find(self, name: str, split: str | None) -> list[FileMedia]:
        name = name.strip()
        paths = self.files.matches(name, self.depth)
        if not paths:  # Where it should have been. The checking of files names it.
            suffix = "" if modality_of(name) else self.example.suffix
            return [self.locator.media(self.example.parent / (name + suffix))]
        if self.has_repeated_names and (label := (split and _label(split)) or self.locator.label):
            shared = len(self.locator.nearby[0].parts)
            labels = {path: {*map(_label, path.parts[shared:-1])} - {None} for path in paths}
            # "dev" and "val" are one split, unless the folders have both.
            alike = {"dev", "val"} if label in ("dev", "val") and {label} not in labels.values() else {label}
            paths = [path for path in paths if labels[path] <= alike]
            if not paths:
                raise ModalignError(f"{name!r} exists only in the folder of another split.")
        paths = [path for path in paths if name.endswith(path.suffix)] or paths
        if len({*map(modality_of, paths)}) < len(paths):
            raise ModalignError(
                f"{name!r} fits several files ({examples(list(map(str, paths)), 2)}). "
                "Name their folder with --media-root."
            )
        return [self.locator.media(path) for path in paths]


def path_parts(name: str) -> list[str]:
    """The folders and the stem of a path, in one spelling."""
    stem = name.strip().rpartition(".")[0] if modality_of(name.strip()) else name
    return [part.strip() for part in re.split(r"[/\\]", unicodedata.normalize("NFC", stem))]


def _label(name: str) -> str | None:
    return parse_name(name)[0]


def _media_under(folder: Path, skip: Sequence[Path] = ()) -> Iterator[Path]:
    """Breadth first and bounded, since a table may lie in a home folder."""
    waiting, visited = deque([folder]), set(skip)
    while waiting and len(visited) < MAX_SEARCHED_FOLDERS:
        current = waiting.popleft()
        if (real := current.resolve()) not in visited:
            visited.add(real)
            subfolders, files = _scan(current)
            waiting += map(Path, subfolders)
            yield from (Path(file) for file in files if modality_of(file))


def _scan(folder: Path) -> tuple[list[str], list[str]]:
    """The paths of the subfolders and of the files that are not hidden. An unreadable folder has none."""
    _, subfolders, files = next(os.walk(folder), ("", [], []))
    subfolders, files = (
        [f"{folder}/{name}" for name in sorted(names) if not name.startswith((".", "__MACOSX"))]
        for names in (subfolders, files)
    )
    return subfolders, files
