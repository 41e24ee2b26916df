"""A model's towers as ONNX graphs, with what it takes to feed them without modalign."""

from modalign.exporting.folder import export

__all__ = ["export"]
