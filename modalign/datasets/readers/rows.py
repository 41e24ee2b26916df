"""What every reader produces: rows that are not yet checked. A table's reader makes them from records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modalign.datasets.conversations import Conversation, plain_text
from modalign.datasets.media import Media

# A place for messages, and the cells by column name or else why they could not be read.
type Record = tuple[str, Mapping[Any, Any] | str]
Cells = Mapping[str, Any]


@dataclass(slots=True)
class Row:
    """One caption or conversation of one item, not yet checked. `place` tells the user where to look.

    Until `assign_splits` has run, `split` is the label of the row's file, and `split_cells` holds the cells
    that may name its split, by column. A conversation's `caption` is its last answer.
    """

    place: str
    media: dict[str, Media] = field(default_factory=dict)
    caption: str = ""
    groups: tuple[str, ...] = ()
    split_cells: dict[str, str] = field(default_factory=dict)
    split: str | None = None
    version_1_split: str | None = None
    problem: str | None = None
    conversation: Conversation | None = None

    def __post_init__(self) -> None:
        self.caption = plain_text(self.caption)

    @property
    def attachments(self) -> Iterable[tuple[str, Media]]:
        return self.conversation.attachments if self.conversation else self.media.items()


@dataclass
class Reading:
    """The rows of a source.

    Attributes:
        columns: The column that was read for each role.
        spellings: How each normalised column name is written.
        inferred: Whether the media column was told by its values, as it had no usual name.
        split_lists: Text files nearby that may list the media of a split.
    """

    layout: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    inferred: bool = False
    split_lists: list[Path] = field(default_factory=list)

    @property
    def has_conversations(self) -> bool:
        return "answer" in self.columns or "conversation" in self.columns

    def name_split(self, label: str | None, version_1_split: str | None) -> Reading:
        for row in self.rows:
            row.split, row.version_1_split = row.split or label, row.version_1_split or version_1_split
        return self


def join_readings(parts: Sequence[Reading]) -> Reading:
    whole = Reading(parts[0].layout)
    for part in parts:
        whole.rows += part.rows
        whole.notes += part.notes
        whole.columns = part.columns | whole.columns
        whole.spellings |= part.spellings
        whole.inferred |= part.inferred
    return whole


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for "none".


def cell_text(value: Any) -> str:
    return str(value).strip()
