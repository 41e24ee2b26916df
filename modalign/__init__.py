"""Align pictures and sounds with text through a converter or a perceiver.

Names are imported on first use, so that commands which need no model start without torch.
"""

from typing import TYPE_CHECKING

from modalign.errors import ModalignError
from modalign.lazy import lazy_attributes

if TYPE_CHECKING:
    from modalign.comparison.protocol import compare
    from modalign.datasets import inspect_data as inspect
    from modalign.explanation import explain
    from modalign.exporting import export
    from modalign.indexing import Index, index, search
    from modalign.models.folder import load
    from modalign.models.model import Model
    from modalign.training.evaluation import evaluate
    from modalign.training.trial import train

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
    "Index": "indexing:Index",
    "Model": "models.model:Model",
    "compare": "comparison.protocol:compare",
    "evaluate": "training.evaluation:evaluate",
    "explain": "explanation:explain",
    "export": "exporting:export",
    "index": "indexing:index",
    "inspect": "datasets:inspect_data",
    "load": "models.folder:load",
    "search": "indexing:search",
    "train": "training.trial:train",
}
__getattr__, __dir__ = lazy_attributes(__name__, __all__, _HOMES)
