"""How long and how hard to train: defaults that follow the kind of stage and the size of the data."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modalign.settings import Settings


@dataclass(frozen=True)
class Recipe:
    """By default, `epochs` stretches or shrinks so that the steps stay within `step_range`.

    The last three are for a model with a teacher: the weight of the distillation loss, the noise on the
    features that both see, in standard deviations, and the first scale of the contrastive logits.
    """

    epochs: float
    batch_size: int
    learning_rate: float
    dropout: float
    step_range: tuple[int, int]
    weight_decay: float = 0.1
    validations: int = 10
    patience: int | None = None
    muon: bool = False
    teacher_weight: float = 0.0
    noise: float = 0.0
    logit_scale: float | None = None

    def sized_for(self, items: int) -> Recipe:
        batches = math.ceil(items / self.batch_size)
        fewest, most = self.step_range
        return replace(self, epochs=min(max(self.epochs, fewest / batches), max(most / batches, 1)))

    def with_teacher(self, distinct_pairs: int) -> Recipe:
        """With less data, a model stays closer to its teacher, over more noise, and its softmax is softer."""
        place, sizes = math.log(distinct_pairs), np.log(TEACHER_PAIRS)
        values: dict[str, Any] = {
            name: float(np.exp(np.interp(place, sizes, np.log(column))))
            for name, column in TEACHER_SCHEDULE.items()
        }
        return replace(self, **values)


# The first three columns were chosen on Flickr8k's validation split. The last continues their trend.
TEACHER_PAIRS = (200, 1_000, 6_000, 36_000)
TEACHER_SCHEDULE = {
    "teacher_weight": (30, 3.3, 1, 0.3),
    "noise": (1.5, 0.72, 0.4, 0.2),
    "logit_scale": (5, 8.5, 18, 25),
    "dropout": (0.05, 0.15, 0.15, 0.15),
}
RECIPES = {
    "teacher": Recipe(10, 250, 2e-3, 0.15, (120, 2_000), validations=6, muon=True),
    "cca": Recipe(10, 250, 1e-3, 0.3, (100, 2_000)),
    "random": Recipe(20, 250, 2e-3, 0.3, (200, 4_000)),
    "aligned": Recipe(6, 250, 5e-5, 0.3, (60, 2_000)),
    "scratch": Recipe(30, 64, 2e-3, 0.0, (200, 20_000)),
    "tiny": Recipe(6, 64, 1.5e-3, 0.0, (96, 20_000), validations=6),
    "rerank": Recipe(8, 250, 2e-3, 0.2, (60, 2_000), validations=2),
    "words": Recipe(6, 64, 2e-3, 0.1, (100, 2_000), validations=4),
    "ctc": Recipe(30, 16, 2e-3, 0.1, (300, 4_000), validations=4),
    "answer": Recipe(4, 24, 5e-4, 0.25, (150, 20_000), validations=4),
    "transcript": Recipe(4, 8, 3e-4, 0.2, (150, 20_000), validations=4),
    "caption": Recipe(3, 8, 1e-3, 0.1, (150, 750), validations=4),
    "adapters": Recipe(3, 8, 4e-4, 0.1, (150, 750), validations=4),
    "scratch-caption": Recipe(10, 32, 3e-3, 0.0, (200, 20_000), validations=5),
}
# A stopped run of that version goes on under its own recipe.
VERSION_1_RECIPES: dict[str, dict[str, Any]] = {
    "tiny": {"learning_rate": 3e-3},
    "caption": {"epochs": 2, "step_range": (150, 20_000)},
}


def plan(
    kind: str,
    items: int,
    settings: Settings,
    learning_rate: float | None = None,
    conversations_each: float = 1,
    distinct_captions: int = 1,
    version_1: bool = False,
) -> Recipe:
    """The recipe for a `kind` of stage, with whatever the user set. Warm-ups keep their own.

    An item brings all of its conversations, so the more it has, the fewer items a default batch takes.
    """
    default = replace(RECIPES[kind], **VERSION_1_RECIPES.get(kind, {})) if version_1 else RECIPES[kind]
    if kind == "teacher":
        default = default.with_teacher(min(items, distinct_captions))
    if kind in ("words", "ctc"):
        return default.sized_for(items)
    batch_size = settings.batch_size or max(round(default.batch_size / conversations_each), 1)
    recipe = replace(default, batch_size=batch_size).sized_for(items)
    return replace(
        recipe,
        epochs=settings.epochs or recipe.epochs,
        learning_rate=learning_rate or recipe.learning_rate,
        dropout=recipe.dropout if settings.dropout is None or kind == "rerank" else settings.dropout,
        patience=settings.patience,
    )
