"""The one exception for a mistake that the user can mend."""

import importlib
from types import ModuleType


class ModalignError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the remedy."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModalignError(
            f'This needs {module}. In a clone of modalign, run: pip install ".[{extra}]"'
        ) from error
