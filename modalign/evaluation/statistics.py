"""Intervals that cover both the choice of test items and the luck of the seed.

docs/statistics.md gives the method and its calibration.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modalign.errors import ModalignError
from modalign.evaluation.arrays import Array, as_tensor

CONFIDENCE = 0.95
RESAMPLES = 1000
BLOCK_DRAWS = 2**17


@dataclass(frozen=True, eq=False)
class Statistic:
    """One run's metric, in a form that can be recomputed for any resample of the test items."""

    per_item: np.ndarray  # [items, k], quantities that add up over items
    reduce: Callable[[np.ndarray], np.ndarray]  # their totals [..., k] -> the metric [...]
    ceiling: float = math.inf  # The highest possible value, if there is one. The lowest is zero.

    @property
    def value(self) -> float:
        return float(self.reduce(self.per_item.sum(axis=0)))


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def measurable(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0


def mean_of_ratios(totals: np.ndarray) -> np.ndarray:
    """Reduce columns that alternate numerator, denominator."""
    return (totals[..., 0::2] / totals[..., 1::2]).mean(axis=-1)


def ratio_statistic(numerators: Array, denominators: Array) -> Statistic:
    """Sum over sum, each given per item: summed loss over token count, say."""
    above = as_tensor(numerators, "The numerators").cpu().double().numpy()
    below = as_tensor(denominators, "The denominators").cpu().double().numpy()
    if above.ndim != 1 or above.shape != below.shape:
        raise ModalignError("A ratio needs one numerator and one denominator for each test item.")
    per_item = np.stack([above, below], axis=1)
    if not np.isfinite(per_item).all() or below.sum() <= 0:
        raise ModalignError("A ratio needs finite numbers, free of NaN, and a positive denominator.")
    return Statistic(per_item, mean_of_ratios)


def estimate(runs: Sequence[Statistic]) -> Estimate:
    """A method's score, from one run per seed on the same test items."""
    value, margin = _contrast([(1, runs)])
    floor = 0.0 if value >= 0 else -math.inf
    return Estimate(value, max(value - margin, floor), min(value + margin, max(runs[0].ceiling, value)))


def difference(a_runs: Sequence[Statistic], b_runs: Sequence[Statistic]) -> Estimate:
    """Method a less method b, paired by test item. They may have different numbers of seeds."""
    value, margin = _contrast([(1, a_runs), (-1, b_runs)])
    ceiling = a_runs[0].ceiling
    return Estimate(value, max(value - margin, -ceiling), min(value + margin, ceiling))


def _contrast(methods: list[tuple[int, Sequence[Statistic]]]) -> tuple[float, float]:
    """The signed sum of the methods' means, and the half-width of its interval."""
    if not all(runs for _, runs in methods):
        raise ModalignError("An interval needs at least one run of each method.")
    every_run = [run for _, runs in methods for run in runs]
    if len({run.per_item.shape for run in every_run}) > 1:
        raise ModalignError("Runs can be compared only on the same metric and the same test items.")
    items, ceiling = len(every_run[0].per_item), every_run[0].ceiling
    if items < 2:
        raise ModalignError(f"An interval needs at least 2 test items, but there is {items}.")

    values = [np.array([run.value for run in runs]) for _, runs in methods]
    value = sum(sign * seeds.mean() for (sign, _), seeds in zip(methods, values, strict=True))
    weights = np.array([sign / len(runs) for sign, runs in methods for _ in runs])
    # A resample that drew none of a few shared captions has no recall in one direction.
    item_error = float(np.nanstd(weights @ _bootstrap(every_run))) * math.sqrt(items / (items - 1))
    # The rule of three: up to 3/n of all items may behave in a way that none of n showed. A
    # bootstrap cannot see them, and would give a perfect score an interval of no width.
    unseen = 3 * ceiling / items if math.isfinite(ceiling) else 0.0
    item_margin = max(_t_quantile(items - 1) * item_error, unseen)
    # Each part keeps its own t quantile. Pooled degrees of freedom trust three seeds too much
    # whenever they happen to agree.
    return float(value), math.hypot(item_margin, _seed_margin(values))


def _bootstrap(runs: Sequence[Statistic]) -> np.ndarray:
    """Each run's metric on the same resamples of the test items: [runs, RESAMPLES]."""
    items = len(runs[0].per_item)
    columns = np.concatenate([run.per_item for run in runs], axis=1)
    random = np.random.default_rng(0)
    step = max(1, BLOCK_DRAWS // items)
    totals = []
    for start in range(0, RESAMPLES, step):
        count = min(step, RESAMPLES - start)
        draws = random.integers(items, size=(count, items)) + items * np.arange(count)[:, None]
        totals.append(np.bincount(draws.ravel(), minlength=count * items).reshape(count, items) @ columns)
    by_run = np.split(np.concatenate(totals), len(runs), axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.stack([run.reduce(total) for run, total in zip(runs, by_run, strict=True)])


def _seed_margin(methods: list[np.ndarray]) -> float:
    """The half-width of Welch's t-interval. A method with one run adds nothing."""
    parts = [(seeds.var(ddof=1) / len(seeds), len(seeds) - 1) for seeds in methods if len(seeds) > 1]
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return _t_quantile(freedom) * math.sqrt(variance)


def _t_quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))
