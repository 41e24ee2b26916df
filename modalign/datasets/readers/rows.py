"""What every reader produces."""

import unicodedata
from dataclasses import dataclass, field

from modalign.datasets.media import Media
from modalign.errors import ModalignError


@dataclass(slots=True)
class Row:
    """One caption of one item, not yet checked. `place` tells the user where to look."""

    place: str
    media: dict[str, Media] = field(default_factory=dict)
    caption: str = ""
    split: str | None = None
    problem: str | None = None

    def __post_init__(self) -> None:
        # Captions that look the same must be equal, since equal captions are right answers for each other.
        plain = self.caption.replace("\xa0", " ").replace("\0", "").strip()
        self.caption = unicodedata.normalize("NFC", plain)


@dataclass
class Reading:
    layout: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class NotACaptionFile(ModalignError):
    """A file holds something else. In a folder, that is a reason to look at the next one."""


def join_readings(parts: list[tuple[Reading, str | None]]) -> Reading:
    """Lay readings end to end. Rows that name no split take the one that is given with their part."""
    whole = Reading(parts[0][0].layout)
    for part, split in parts:
        for row in part.rows:
            row.split = row.split or split
        whole.rows += part.rows
        whole.notes += part.notes
    return whole
