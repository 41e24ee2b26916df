"""Align pictures and sounds with text through a converter or a perceiver.

Names are imported on first use, so that commands which need no model start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modalign.errors import ModalignError

if TYPE_CHECKING:
    from modalign.comparison.protocol import compare
    from modalign.datasets import inspect_data as inspect
    from modalign.explanation import explain
    from modalign.gallery import Index, index, search
    from modalign.model import Model
    from modalign.model_folder import load
    from modalign.onnx_export import export
    from modalign.training.commands import train
    from modalign.training.evaluate import evaluate

__all__ = [
    "Index",
    "ModalignError",
    "Model",
    "compare",
    "evaluate",
    "explain",
    "export",
    "index",
    "inspect",
    "load",
    "search",
    "train",
]

_HOMES = {
    "Index": ("gallery", "Index"),
    "Model": ("model", "Model"),
    "compare": ("comparison.protocol", "compare"),
    "evaluate": ("training.evaluate", "evaluate"),
    "explain": ("explanation", "explain"),
    "export": ("onnx_export", "export"),
    "index": ("gallery", "index"),
    "inspect": ("datasets", "inspect_data"),
    "load": ("model_folder", "load"),
    "search": ("gallery", "search"),
    "train": ("training.commands", "train"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'modalign' has no attribute {name!r}")
    module, attribute = _HOMES[name]
    return getattr(import_module(f"modalign.{module}"), attribute)


def __dir__() -> list[str]:
    return __all__
