"""A model for use without modalign: its towers as ONNX graphs, or the whole as transformers' LLaVA."""

from modalign.exporting.folder import export

__all__ = ["export"]
