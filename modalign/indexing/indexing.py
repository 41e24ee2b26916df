"""Make an index, or bring one up to date."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from modalign.datasets.messages import counted
from modalign.errors import ModalignError
from modalign.indexing.arrays import write_array
from modalign.indexing.chunks import encode_chunks, finished_chunks
from modalign.indexing.index_folder import claim, remove_unused
from modalign.indexing.manifest import ArrayName, Manifest, array_path, follow_link, link_to, write_manifest
from modalign.indexing.model_link import ModelSource, as_model, link_model
from modalign.indexing.rows import contents_id, encoded_columns, file_records, listing_id
from modalign.indexing.searching import Index
from modalign.indexing.source_files import SourceFile, identify, list_media
from modalign.indexing.stock import Stock
from modalign.indexing.table import open_table, pack_names
from modalign.progress import note
from modalign.storage import CHOOSE_ANOTHER


def index(
    model: ModelSource,
    folder: str | Path,
    out: str | Path,
    *,
    skip_bad: bool = False,
    precision: str = "auto",
    device: str = "auto",
) -> Index:
    """Embed the pictures and sounds below `folder`. Run again, it encodes only what is new or changed.

    Args:
        model: A model, its folder or a Hugging Face id.
        folder: Searched at any depth, less hidden files and folders.
        out: The index folder to make or update.
        skip_bad: Leave broken files out, instead of stopping before any is encoded.
        precision: `auto`, `float32` or `bfloat16`, for a model that is not loaded yet.
        device: Where such a model runs.
    """
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    loaded = as_model(model, precision, device)
    _ = loaded.retrieval  # Refuses a caption model.
    link = link_model(loaded, model, out)
    listed = list_media(folder, loaded.spec.media)
    with claim(out, link) as old:
        stock = Stock(loaded, open_table(out) if old and old.arrays else None)
        stock.add(finished_chunks(out))
        files = identify(folder, listed, stock.by_stamp, skip_bad)
        new = list({file.content: file for file in files if file.content not in stock}.values())
        gone = set(stock.by_stamp.values()).difference(file.content for file in files)
        if old is None:
            old = Manifest(link, link_to(folder, out), {})
            write_manifest(out, old)  # From here on, the folder is known to be ours.
        elif gone and not any(file.content in stock for file in files):
            _refuse_other_folder(follow_link(old.folder, out), folder, out)
        stock.add(encode_chunks(loaded, folder, new, out))
        manifest = Manifest(link, link_to(folder, out), _write_arrays(out, files, stock, old))
        if manifest != old:
            write_manifest(out, manifest)
        del stock  # Windows deletes no file that is still mapped.
        remove_unused(out, manifest)
    note(f"Encoded {counted(len(new), 'file')}, reused {len(files) - len(new):,}, dropped {len(gone):,}.")
    return Index(out, model=loaded)


def _refuse_other_folder(indexed: Path, given: Path, out: Path) -> None:
    """A folder that moved brings files that the index knows. One that brings none is a slip."""
    if indexed != given.resolve():
        raise ModalignError(
            f"{out} is an index of {indexed}, and shares no file with {given}. {CHOOSE_ANOTHER}"
        )


def _write_arrays(out: Path, files: list[SourceFile], stock: Stock, old: Manifest) -> dict[ArrayName, str]:
    """An array is named after what it holds, so a new one never overwrites one that is in use."""
    ids: dict[ArrayName, str] = {}

    def write(name: ArrayName, array_id: str, rows: int, blocks: Iterable[np.ndarray]) -> None:
        ids[name] = array_id
        if old.arrays.get(name) != array_id:
            write_array(array_path(out, name, array_id), rows, blocks)

    records, names = file_records(files), pack_names(file.name for file in files)
    write("files", listing_id(records), len(records), [records])
    write("paths", ids["files"], len(names), [names])
    contents = [file.content for file in files]
    for name in encoded_columns(stock.model):
        write(name, contents_id(records), len(contents), stock.gather(name, contents))
    return ids
