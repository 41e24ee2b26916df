"""Everything that is already encoded: the last finished index, and the chunks written since."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from modalign.indexing.arrays import block_slices
from modalign.indexing.chunks import read_chunk
from modalign.indexing.manifest import ArrayName
from modalign.indexing.rows import encoded_columns, stamped_contents
from modalign.indexing.source_files import Content
from modalign.indexing.table import Table
from modalign.models.model import Model


class Stock:
    def __init__(self, model: Model, table: Table | None) -> None:
        self.model = model
        self.by_stamp: dict[bytes, Content] = {}
        self._sources: list[Table | Path] = []
        self._places: dict[Content, tuple[int, int]] = {}
        if table:
            table.check_fit(model)
            self.add([table])

    def __contains__(self, content: Content) -> bool:
        return content in self._places

    def add(self, sources: Iterable[Table | Path]) -> None:
        for source in sources:
            for row, (stamp, content) in enumerate(stamped_contents(self._column(source, "files"))):
                self.by_stamp[stamp] = content
                self._places.setdefault(content, (len(self._sources), row))
            self._sources.append(source)

    def gather(self, name: ArrayName, contents: Sequence[Content]) -> Iterator[np.ndarray]:
        """One array's rows for these contents, a block at a time."""
        row_type = encoded_columns(self.model)[name]
        for part in block_slices(len(contents), row_type.itemsize):
            sources, rows = np.array([self._places[content] for content in contents[part]]).T
            block = np.empty(len(rows), row_type)
            for source in np.unique(sources):
                members = np.flatnonzero(sources == source)
                block[members] = self._column(self._sources[source], name)[rows[members]]
            yield block

    def _column(self, source: Table | Path, name: ArrayName) -> np.ndarray:
        """Chunks are opened only for a moment: there may be more than a process can keep open."""
        return source[name] if isinstance(source, Table) else read_chunk(source, self.model)[name]
