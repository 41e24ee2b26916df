"""A conversation: turns, with pictures and sounds placed in them."""

from typing import NamedTuple

from modalign.datasets.media import Media


class Attachment(NamedTuple):
    modality: str
    media: Media


class Turn(NamedTuple):
    """`role` is "system", "user" or "assistant". Only the assistant's turns are learned, and hold no media."""

    role: str
    parts: tuple[str | Attachment, ...]

    @property
    def text(self) -> str:
        return " ".join(part for part in self.parts if isinstance(part, str))


class Conversation(NamedTuple):
    """`answers` lists every right form of the last turn, where the data gives several."""

    turns: tuple[Turn, ...]
    answers: tuple[str, ...] = ()

    @property
    def attachments(self) -> list[Attachment]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Attachment)]
