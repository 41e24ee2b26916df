"""The one exception for a mistake that the user can fix."""

import importlib
import re
from contextvars import ContextVar
from types import ModuleType

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
# A whole command, which stays as it is, or a flag that Python knows as an argument.
_COMMAND_OR_FLAG = re.compile(
    r"`[^`]*`|\bmodalign [a-z]+ .*|(?<![^ (])--([a-z]+-columns?|encoding|learning-rate|media-root|model|"
    r"objective|other-text|out|skip-bad|text)\b(?!-)"
)


class ModalignError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the remedy.

    A message is written with flags, such as --skip-bad. In Python it shows the argument, `skip_bad`.
    """

    def __str__(self) -> str:
        message = super().__str__()
        if ON_COMMAND_LINE.get():
            return message
        return _COMMAND_OR_FLAG.sub(
            lambda found: f"`{found[1].replace('-', '_')}`" if found[1] else found[0], message
        )


class BadArgument(ModalignError):
    """A problem with the argument `name`."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)

    def __str__(self) -> str:
        name, problem = self.args
        return f"{flag(name) if ON_COMMAND_LINE.get() else name} {problem}."


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModalignError(
            f'This needs {module}. In a clone of modalign, run: pip install ".[{extra}]"'
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation as a RuntimeError, known only by its text."""
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(phrase in str(error).lower() for phrase in phrases)
    )
