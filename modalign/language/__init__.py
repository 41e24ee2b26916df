"""The language model that reads a fusion module's tokens as if they were words."""

from modalign.language.loading import load_language_model
from modalign.language.model import LanguageModel, PromptInputs

__all__ = ["LanguageModel", "PromptInputs", "load_language_model"]
