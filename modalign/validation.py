"""Checking plain data, from a config file or a model folder, against a dataclass."""

from typing import Any

from modalign.errors import ModalignError


def validate[Checked](kind: type[Checked], data: dict[str, Any], source: str) -> Checked:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:3]]
        raise ModalignError(f"{source}: {'; '.join(faults)}.") from error
