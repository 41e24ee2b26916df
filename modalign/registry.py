"""Names for classes, so that settings and model folders never hold an import path."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from modalign.errors import ModalignError


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Someone else's annotations may name what only a type checker imports, so they are not evaluated."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters


class Registry[Base]:
    """Classes registered in this process, then those that installed packages offer as entry points."""

    def __init__(self, kind: str, entry_point_group: str) -> None:
        self.kind = kind
        self.entry_point_group = entry_point_group
        self.classes: dict[str, type[Base]] = {}

    def register(self, name: str) -> Callable[[type[Base]], type[Base]]:
        """A class decorator that makes the class available under `name`."""

        def add(registered: type[Base]) -> type[Base]:
            self.classes[name] = registered
            return registered

        return add

    def names(self) -> list[str]:
        return sorted({*self.classes, *entry_points(group=self.entry_point_group).names})

    def __contains__(self, name: str) -> bool:
        return name in self.classes or name in self.names()

    def __getitem__(self, name: str) -> type[Base]:
        if name not in self:
            raise ModalignError(
                f"No {self.kind} is named {name!r}. Register it, or install the package that offers it. "
                f"Known: {', '.join(self.names())}."
            )
        if name not in self.classes:
            self.classes[name] = entry_points(group=self.entry_point_group)[name].load()
        return self.classes[name]
