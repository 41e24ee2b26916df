"""Objectives as lists of stages, the one loop that runs them, and what a run keeps on disk."""

from modalign.models.connector import Loss
from modalign.training.answering import Answering
from modalign.training.captioning import Captioning
from modalign.training.loop import ClosedForm, Stage
from modalign.training.objective import Objective, register_objective
from modalign.training.retrieval import Retrieval

__all__ = [
    "Answering",
    "Captioning",
    "ClosedForm",
    "Loss",
    "Objective",
    "Retrieval",
    "Stage",
    "register_objective",
]
