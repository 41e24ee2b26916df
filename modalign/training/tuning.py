"""Choosing a learning rate on the validation split."""

import math
from pathlib import Path

from modalign.models.spec import CLOSED_FORM, ModelSpec
from modalign.progress import note
from modalign.training.loop import Diverged
from modalign.training.trial import run_trial
from modalign.training.workbench import Workbench


def choose_rate(bench: Workbench, spec: ModelSpec, folder: Path) -> float | None:
    """Try each given rate on the first seed, under `folder`. None stands for the recipe's own."""
    settings = bench.settings
    if len(settings.learning_rate) < 2 or spec.fusion in CLOSED_FORM:
        return next(iter(settings.learning_rate), None)

    def merit(rate: float) -> float:
        place = folder / f"{spec.fusion}-tokens{spec.num_tokens}-rate{rate:g}"
        try:
            return run_trial(bench, spec, settings.seed, place, rate).merit
        except Diverged:
            note(f"{spec.fusion} diverged at the learning rate {rate:g}.")
            return -math.inf

    return max(settings.learning_rate, key=merit)
