"""An index's embeddings in the forms that FAISS and vector databases read."""

import json
from itertools import islice
from pathlib import Path

from modalign.errors import ModalignError, import_extra
from modalign.indexing.arrays import ArrayFile, write_array
from modalign.storage import atomic_path, write_text


def check_format(file: Path) -> None:
    if file.suffix.lower() not in (".npy", ".parquet"):
        raise ModalignError(f"Embeddings are saved as .npy or .parquet, not as {file.name}.")


def save_embeddings(file: Path, paths: list[str], embeddings: ArrayFile) -> None:
    check_format(file)
    if file.suffix.lower() == ".npy":
        write_array(file, len(paths), embeddings.blocks())
        write_text(file.with_suffix(".paths.json"), json.dumps(paths, indent=0) + "\n")
    else:
        _save_parquet(file, paths, embeddings)


def _save_parquet(file: Path, paths: list[str], embeddings: ArrayFile) -> None:
    arrow, parquet = (import_extra(module, "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    width = embeddings.whole.shape[1]
    schema = arrow.schema([("path", arrow.string()), ("embedding", arrow.list_(arrow.float32(), width))])
    texts = (path.encode(errors="backslashreplace").decode() for path in paths)  # Parquet holds only UTF-8.
    with atomic_path(file) as partial, parquet.ParquetWriter(partial, schema, use_dictionary=False) as writer:
        for block in embeddings.blocks():
            vectors = arrow.FixedSizeListArray.from_arrays(block.ravel(), width)
            writer.write_table(arrow.table([list(islice(texts, len(block))), vectors], schema=schema))
