"""Public names that are imported on first use, so that a command loads only what it needs."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any


def lazy_attributes(
    package: str, public: list[str], homes: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Each home is `module:attribute`, inside the package."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(f"{package}.{homes[name]}")

    return find, public.copy
