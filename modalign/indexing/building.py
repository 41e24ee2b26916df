"""Make an index, or bring one up to date."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from modalign.datasets.messages import counted, printable
from modalign.errors import ModalignError
from modalign.indexing.model import (
    DEFAULT_MODEL,
    ModelSource,
    columns_of,
    embed_files,
    link_model,
    locate_model,
    match_index,
    open_model,
)
from modalign.indexing.searching import Index
from modalign.indexing.sources import (
    Content,
    SourceFile,
    check_unchanged,
    identify,
    list_folder,
    select_media,
)
from modalign.indexing.store import (
    CHUNK_NAME,
    FILE_RECORD,
    MANIFEST_FILE,
    ArrayFile,
    ArrayName,
    Columns,
    Manifest,
    Table,
    array_path,
    block_slices,
    damaged,
    follow_link,
    link_to,
    open_table,
    pack_names,
    read_manifest,
    remove_unused,
    write_array,
    write_manifest,
)
from modalign.models.model import RetrievalModel
from modalign.progress import note, progress
from modalign.storage import CHOOSE_ANOTHER, claim_folder

CPU_CHUNK_FILES = 256
ACCELERATOR_CHUNK_FILES = 4096


def index(
    model: ModelSource | None = None,
    folder: str | Path | None = None,
    out: str | Path | None = None,
    *,
    skip_bad: bool = False,
    precision: str = "auto",
    device: str = "auto",
) -> Index:
    """Embed the pictures and sounds below `folder`. Run again, it encodes only what is new or changed.

    Args:
        model: A model, its folder or a Hugging Face id. If only the folder and `out` are given,
            it is the one that made `out` or, for a new index, SigLIP 2.
        folder: Searched at any depth, less hidden files and folders.
        out: The index folder to make or update.
        skip_bad: Leave broken files out, instead of stopping before any is encoded.
        precision: `auto`, `float32` or `bfloat16`, for a model that is not loaded yet.
        device: Where such a model runs.
    """
    if folder is None and isinstance(model, str | Path):
        model, folder = None, model
    if folder is None or out is None:
        raise ModalignError('Name the folder and the index: index("photos", out="photos.index").')
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    names = list_folder(folder, out)
    # The model is compared with the index's own below, since that needs it loaded.
    with claim_folder(out, MANIFEST_FILE, conflict=lambda: None):
        old = read_manifest(out) if (out / MANIFEST_FILE).exists() else None
        source = model if model is not None else locate_model(old.model, out) if old else DEFAULT_MODEL
        loaded = open_model(source, precision, device)
        if old:
            loaded = match_index(loaded, old.model, out, CHOOSE_ANOTHER)
        link = link_model(loaded, source, out)
        listed = select_media(folder, names, loaded.spec.media)

        store = EmbeddingStore(out, columns_of(loaded), is_finished=bool(old and old.arrays))
        files = identify(folder, listed, store.by_stamp, skip_bad)
        new = list({file.content: file for file in files if file.content not in store}.values())
        gone = set(store.by_stamp.values()).difference(file.content for file in files)
        if old is None:
            old = Manifest(link, link_to(folder, out), {})
            write_manifest(out, old)  # From here on, the folder is known to be ours.
        elif gone and not any(file.content in store for file in files):
            _refuse_other_folder(follow_link(old.folder, out), folder, out)
        _encode(loaded, folder, new, store)

        manifest = Manifest(link, link_to(folder, out), _write_arrays(out, files, store, old))
        if manifest != old:
            write_manifest(out, manifest)
        del store  # Windows deletes no file that is still mapped.
        remove_unused(out, manifest)
    note(f"Encoded {counted(len(new), 'file')}, reused {len(files) - len(new):,}, dropped {len(gone):,}.")
    return Index(out, model=loaded)


class EmbeddingStore:
    """All that is already encoded, by content: the last finished index, and the chunks written since."""

    def __init__(self, folder: Path, columns: Columns, is_finished: bool) -> None:
        self.folder = folder
        self.columns = columns
        self.by_stamp: dict[bytes, Content] = {}
        self._chunk_row = np.dtype([("files", FILE_RECORD), *columns.items()])
        self._sources: list[Table | Path] = []
        self._places: dict[Content, tuple[int, int]] = {}
        if is_finished:
            table = open_table(folder)
            table.check_columns(columns)
            self._register(table)
        for chunk in sorted(folder.glob(f"{CHUNK_NAME}-{'[0-9a-f]' * 16}.npy")):
            self._register(chunk)

    def __contains__(self, content: Content) -> bool:
        return content in self._places

    def append(self, files: Sequence[SourceFile], rows: dict[ArrayName, np.ndarray]) -> None:
        """Write a chunk, which keeps this work until the index takes it over."""
        chunk = np.zeros(len(files), self._chunk_row)
        for name, values in {"files": _file_records(files), **rows}.items():
            chunk[name] = values
        path = array_path(self.folder, CHUNK_NAME, _contents_id(chunk["files"]))
        write_array(path, len(chunk), [chunk])
        self._register(path)

    def gather(self, name: ArrayName, contents: Sequence[Content]) -> Iterator[np.ndarray]:
        """One array's rows for these contents, a block at a time."""
        row_type = self.columns[name]
        for part in block_slices(len(contents), row_type.itemsize):
            sources, rows = np.array([self._places[content] for content in contents[part]]).T
            block = np.empty(len(rows), row_type)
            for source in np.unique(sources):
                members = np.flatnonzero(sources == source)
                block[members] = self._column(self._sources[source], name)[rows[members]]
            yield block

    def _register(self, source: Table | Path) -> None:
        for row, (modality, digest, stamp) in enumerate(self._column(source, "files").tolist()):
            content = self.by_stamp[stamp] = Content(modality.decode("latin-1"), digest)
            self._places.setdefault(content, (len(self._sources), row))
        self._sources.append(source)

    def _column(self, source: Table | Path, name: ArrayName) -> np.ndarray:
        """Chunks are opened only for a moment: there may be more than a process can keep open."""
        if isinstance(source, Table):
            return source[name]
        chunk = ArrayFile(source).whole
        if chunk.dtype != self._chunk_row or chunk.ndim != 1:
            raise damaged(source)
        return chunk[name]


def _encode(model: RetrievalModel, folder: Path, files: Sequence[SourceFile], store: EmbeddingStore) -> None:
    """Whole chunks are done in order, so a resumed run cuts the rest alike, and rounds alike."""
    size = CPU_CHUNK_FILES if model.device.type == "cpu" else ACCELERATOR_CHUNK_FILES
    with progress("Indexing", len(files)) as advance:
        for modality in model.spec.media:
            alike = [file for file in files if file.content.modality == modality]
            for chunk in batched(alike, size, strict=False):
                rows = embed_files(model, modality, [folder / file.name for file in chunk])
                for file, embedding in zip(chunk, rows["embeddings"], strict=True):
                    check_unchanged(folder, file)
                    if not np.isfinite(embedding).all():
                        path = printable(str(folder / file.name))
                        raise ModalignError(f"The model gives NaN or infinity for {path}.")
                store.append(chunk, rows)
                advance(len(chunk))


def _refuse_other_folder(indexed: Path, given: Path, out: Path) -> None:
    """A folder that moved brings files that the index knows. One that brings none is a slip."""
    if indexed != given.resolve():
        raise ModalignError(
            f"{out} is an index of {indexed}, and shares no file with {given}. {CHOOSE_ANOTHER}"
        )


def _write_arrays(
    out: Path, files: list[SourceFile], store: EmbeddingStore, old: Manifest
) -> dict[ArrayName, str]:
    """An array is named after what it holds, so a new one never overwrites one that is in use."""
    ids: dict[ArrayName, str] = {}

    def write(name: ArrayName, array_id: str, rows: int, blocks: Iterable[np.ndarray]) -> None:
        ids[name] = array_id
        if old.arrays.get(name) != array_id:
            write_array(array_path(out, name, array_id), rows, blocks)

    records, names = _file_records(files), pack_names(file.name for file in files)
    write("files", _listing_id(records), len(records), [records])
    write("paths", ids["files"], len(names), [names])
    contents = [file.content for file in files]
    for name in store.columns:
        write(name, _contents_id(records), len(contents), store.gather(name, contents))
    return ids


def _file_records(files: Sequence[SourceFile]) -> np.ndarray:
    return np.array([(*file.content, file.stamp) for file in files], FILE_RECORD)


def _listing_id(records: np.ndarray) -> str:
    """Changes with any file's name, stamp or content."""
    return hashlib.sha256(records.tobytes()).hexdigest()[:16]


def _contents_id(records: np.ndarray) -> str:
    """Changes only with the contents, so that touching a file rewrites no embeddings."""
    return hashlib.sha256(records["modality"].tobytes() + records["digest"].tobytes()).hexdigest()[:16]
