"""One page on what attention does: in a worked example, in a sentence, and in a trained model."""

from modalign.explanation.page import explain

__all__ = ["explain"]
