"""The one exception for a mistake that the user can mend."""

import importlib
from types import ModuleType


class ModalignError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the remedy."""


class BadArgument(ModalignError):
    """Names the argument as Python spells it. The command line shows its flag instead."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}."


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
