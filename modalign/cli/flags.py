"""Flags made from a settings dataclass and its docstring."""

import argparse
from collections.abc import Collection
from dataclasses import MISSING, fields
from typing import Any

import docstring_parser

from modalign.settings import flag


def add_flags(
    parser: argparse.ArgumentParser, kind: type, only: Collection[str] = (), omit: Collection[str] = ()
) -> None:
    """Values stay strings, and absent flags stay absent: the settings check and complete them."""
    helps = {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for base in kind.__mro__[:-1]
        for parameter in docstring_parser.google.parse(base.__doc__).params
    }
    for setting in fields(kind):
        if setting.name in omit or (only and setting.name not in only):
            continue
        text, default = helps[setting.name].replace("`", "").replace("%", "%%"), setting.default
        options: dict[str, Any] = {"metavar": setting.name.split("_")[-1].upper()}
        if isinstance(default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        elif default is MISSING:
            options = {"metavar": "YAML", "type": yaml_mapping}
        elif default not in (None, ()) and "default" not in text:
            text += f" Default: {default[0] if isinstance(default, tuple) else default}."
        parser.add_argument(flag(setting.name), default=argparse.SUPPRESS, help=text, **options)


def yaml_mapping(text: str) -> dict[str, Any]:
    import yaml

    try:
        mapping = yaml.safe_load(text)
    except yaml.YAMLError:
        mapping = None
    if not isinstance(mapping, dict):
        raise argparse.ArgumentTypeError(f"expected a mapping such as '{{name: value}}', not {text!r}")
    return mapping
