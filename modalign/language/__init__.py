"""The language model that reads a fusion module's tokens as if they were words."""

from modalign.language.generation import Candidate
from modalign.language.loading import load_language_model
from modalign.language.model import LanguageModel
from modalign.language.prompts import Turn
from modalign.language.runner import PromptInputs

__all__ = ["Candidate", "LanguageModel", "PromptInputs", "Turn", "load_language_model"]
