"""Wording that notes, errors and the inspection share."""

import unicodedata
from collections.abc import Sequence

_TEXT_DIRECTION_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def examples(names: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return printable(", ".join(names[:shown])) + rest


def printable(text: str) -> str:
    """Spell out control characters, so that a caption or a file name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in text)


def _is_control(character: str) -> bool:
    return (
        unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in _TEXT_DIRECTION_CONTROLS
    )
