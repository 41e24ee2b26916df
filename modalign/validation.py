"""Checking plain data, from a config file or a model folder, against a dataclass."""

from typing import Any, TypeVar

from modalign.errors import ModalignError

Checked = TypeVar("Checked")


def validate(kind: type[Checked], data: dict[str, Any], source: str) -> Checked:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:3]]
        raise ModalignError(f"{source}: {'; '.join(faults)}.") from error
