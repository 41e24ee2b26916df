"""A conversation: turns, with pictures and sounds placed in them. And how messages are read as one."""

import base64
import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from modalign.datasets.media import Media, as_media, refuse_url
from modalign.datasets.messages import counted
from modalign.errors import ModalignError

ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
}
_MODALITY_OF_PART = {"image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio"}
_DATA_URL = re.compile(r"data:[\w/.+-]*;base64,")


class Attachment(NamedTuple):
    modality: str
    media: Media


class Turn(NamedTuple):
    """`role` is "system", "user" or "assistant". The assistant's turns are learned, and hold no media."""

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

    @property
    def digest(self) -> str:
        """Equal for conversations that say the same about the same content."""
        turns = [
            [role, [part if isinstance(part, str) else [part.modality, part.media.digest] for part in parts]]
            for role, parts in self.turns
        ]
        return hashlib.sha256(json.dumps([turns, self.answers]).encode()).hexdigest()


class _Placeholder(NamedTuple):
    """Stands for one of the row's media: the next, unless it gives a position."""

    modality: str
    position: int | None = None


_Part = str | Attachment | _Placeholder


def plain_text(text: str) -> str:
    """Texts that look the same must be equal, since equal texts are right answers for each other."""
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").replace("\0", "").strip())


def first_of_each(attachments: Iterable[Attachment]) -> dict[str, Media]:
    first: dict[str, Media] = {}
    for modality, media in attachments:
        first.setdefault(modality, media)
    return first


def question_and_answer(question: str, answers: Iterable[str], media: Sequence[Attachment]) -> Conversation:
    """The media come before the question. Of several right answers, the commonest is the one to learn."""
    right = tuple(filter(None, map(plain_text, answers)))
    if not (question := plain_text(question)):
        raise ModalignError("the question is empty.")
    if not right:
        raise ModalignError("the answer is empty.")
    turns = Turn("user", (*media, question)), Turn("assistant", (Counter(right).most_common(1)[0][0],))
    return Conversation(turns, right if len(right) > 1 else ())


def read_messages(messages: Any) -> tuple[Turn, ...]:
    """The turns of a list of messages as transformers writes them. It may end with the user's turn."""
    try:
        return read_turns(messages)
    except ModalignError as error:
        raise ModalignError(f"The messages cannot be read: {error}") from None


def read_turns(
    messages: Any,
    media: Sequence[Attachment] = (),
    tags: Collection[str] = (),
    find: Callable[[Any], Media] = as_media,
) -> tuple[Turn, ...]:
    """Read transformers' messages (`role`, `content`) or LLaVA's (`from`, `value`).

    Args:
        media: They fill the placeholders. A modality that has none comes first in the user's first turn.
        tags: The modalities whose tag, such as `<image>`, is a placeholder in a user's plain string.
        find: From a path or an object in a message to its media.
    """
    if not (listed := _as_list(messages)) or not all(isinstance(message, Mapping) for message in listed):
        raise ModalignError('the conversation is no list of messages such as {"role": ..., "content": ...}.')
    if any(_as_list(message.get("content")) for message in listed):
        tags = ()  # Its media are parts of their own, so a tag is text.
    turns = [_read_message(message, tags, find) for message in listed]
    if not (asked := [parts for role, parts in turns if role == "user"]):
        raise ModalignError("the conversation has no user turn.")

    roles = [role for role, _ in turns if role != "system"]
    if roles[0] == "assistant" or ("assistant", "assistant") in pairwise(roles):
        raise ModalignError("each of the assistant's turns must follow one of the user's.")

    everything = [part for _, parts in turns for part in parts]
    placed = {part.modality for part in everything if not isinstance(part, str)}
    asked[0][:0] = [one for one in media if one.modality not in placed]
    fillers = {modality: _fillers(modality, everything, media) for modality in sorted(placed)}
    return tuple(
        Turn(role, tuple(next(fillers[p.modality]) if isinstance(p, _Placeholder) else p for p in parts))
        for role, parts in turns
        if parts  # An empty system turn says nothing.
    )


def _as_list(value: Any) -> list[Any]:
    """A data frame holds lists as arrays. Anything else gives an empty list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else []


def _read_message(
    message: Mapping[str, Any], tags: Collection[str], find: Callable[[Any], Media]
) -> tuple[str, list[_Part]]:
    is_llava = "from" in message and not message.get("role")
    written, content = map(message.get, ("from", "value") if is_llava else ("role", "content"))
    if (role := ROLES.get(str(written).strip().lower())) is None:
        raise ModalignError(f"the role {written!r} is none of system, user (human) and assistant (gpt).")
    parts: list[_Part] = []
    if isinstance(content, str) and role == "user" and (tags or is_llava):
        names = "|".join(map(re.escape, {*tags, "image"} if is_llava else tags))
        pieces = enumerate(re.split(f"<({names})>", content))
        parts = [_Placeholder(piece) if number % 2 else piece for number, piece in pieces]
    elif (listed := _as_list(content)) or isinstance(content, list):
        parts = [_read_part(part, find) for part in listed]
    elif content is not None:
        parts = [_read_part(content, find)]
    parts = [part for raw in parts if (part := plain_text(raw) if isinstance(raw, str) else raw)]
    if role != "system" and not parts:
        raise ModalignError("the answer is empty." if role == "assistant" else "a user turn is empty.")
    if role == "assistant" and not all(isinstance(part, str) for part in parts):
        raise ModalignError("an assistant turn holds a picture or sound. It can hold only text.")
    return role, parts


def _read_part(part: Any, find: Callable[[Any], Media]) -> _Part:
    if isinstance(part, str | int | float):
        return str(part).lower() if isinstance(part, bool) else str(part)
    if not isinstance(part, Mapping):
        raise ModalignError(f"a message's content is of type {type(part).__name__}, not text or parts.")
    # Arrow gives every part the keys of all parts, with None for those that it lacks.
    fields = {key: value for key, value in part.items() if value is not None}
    kind = str(fields.get("type") or next(iter(fields), None))
    if kind == "text":
        if "text" not in fields:
            raise ModalignError("a part of the type 'text' has no text.")
        return _read_part(fields["text"], find)
    if (modality := _MODALITY_OF_PART.get(kind)) is None:
        raise ModalignError(f"a part has the type {kind!r}, which is none of text, image and audio.")
    if (
        key := next((key for key in (kind, modality, "path", "url", "base64") if key in fields), None)
    ) is None:
        return _Placeholder(modality, fields.get("index"))
    value = fields[key]
    if isinstance(value, Mapping) and "url" in value:
        value = value["url"]
    if isinstance(value, str) and (key == "base64" or _DATA_URL.match(value)):
        try:
            value = base64.b64decode(value.rpartition(",")[2])
        except ValueError:
            raise ModalignError(f"the base64 of an {modality} part cannot be decoded.") from None
    elif isinstance(value, str):
        refuse_url(value)
        value = value.removeprefix("file://")
    return Attachment(modality, find(value))


def _fillers(modality: str, parts: Sequence[_Part], media: Sequence[Attachment]) -> Iterator[Attachment]:
    """What stands in each of one modality's placeholders, in their order."""
    given = [one for one in media if one.modality == modality]
    marks = [part for part in parts if isinstance(part, _Placeholder) and part.modality == modality]
    positions = [number if mark.position is None else mark.position for number, mark in enumerate(marks)]
    if not marks:  # The messages hold their own media, which a column may repeat.
        return iter(())
    if not all(isinstance(at, int) for at in positions) or set(positions) != set(range(len(given))):
        noun = {"image": "picture", "audio": "sound"}.get(modality, "file")
        raise ModalignError(
            f"it has {counted(len(marks), f'<{modality}> placeholder')} for {counted(len(given), noun)}."
        )
    return (given[at] for at in positions)
