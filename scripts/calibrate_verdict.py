"""Check by simulation how often the verdict finds a difference, where the truth is known.

    python scripts/calibrate_verdict.py [--trials 400]

docs/statistics.md has the figures.
"""

import argparse
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from modalign.evaluation import RECALL_AT, Ranks, Statistic, difference, rank_scores

CAPTIONS_PER_ITEM = 5
# Shares of the variance in how hard a query is: the item for any method, the item for this
# method, and the item for this run. The rest is the query's own, and is split in the same way.
ITEM_SHARES = (0.35, 0.10, 0.05)
QUERY_SHARES = (0.35, 0.10, 0.05)
LOG_RANK_SPREAD = 2.0  # At a mean recall of 70, R@1 and R@10 are then near 47 and 86.


@dataclass(frozen=True)
class Scenario:
    name: str
    items: int = 1000
    recall: float = 70.0  # The second method's true mean recall.
    gap: float = 0.0  # The first method's true lead, in points.
    seed_spread: float = 0.4  # The deviation of a run's true mean recall.
    seeds: tuple[int, int] = (3, 3)
    second_is_deterministic: bool = False
    classes: int | None = None  # If set, items share this many captions and real scores are ranked.
    real_scores: bool = False


SCENARIOS = (
    Scenario("equal, 1,000 items"),
    Scenario("equal, seed spread 2", seed_spread=2.0),
    Scenario("equal, 3 seeds against a closed form", seeds=(3, 1), second_is_deterministic=True),
    Scenario("the same, seed spread 2", seed_spread=2.0, seeds=(3, 1), second_is_deterministic=True),
    Scenario("equal, 20 items", items=20),
    Scenario("equal, 80 items at recall 99", items=80, recall=99.0, seed_spread=0.2),
    Scenario("equal, 100 items, real scores", items=100, real_scores=True),
    Scenario("equal, 80 items of 10 classes, real scores", items=80, classes=10, real_scores=True),
    Scenario("equal, one seed, seed spread 1", seed_spread=1.0, seeds=(1, 1)),
    Scenario("3-point gap, seed spread 0.3", gap=3.0, seed_spread=0.3),
    Scenario("3-point gap, seed spread 0.5", gap=3.0, seed_spread=0.5),
    Scenario("3-point gap, 100 items", items=100, gap=3.0),
)


def positive_pairs(items: int, classes: int | None = None) -> torch.Tensor:
    if classes:
        return torch.stack([torch.arange(items), torch.arange(items) % classes], dim=1)
    texts = torch.arange(items * CAPTIONS_PER_ITEM)
    return torch.stack([texts // CAPTIONS_PER_ITEM, texts], dim=1)


def simulate_ranks(scenario: Scenario, random: np.random.Generator) -> list[list[Statistic]]:
    """Two methods' runs, from a model in which a query's log rank is normal, so true recall is known."""
    positives = positive_pairs(scenario.items)
    cutoffs = np.log(RECALL_AT) / LOG_RANK_SPREAD
    skills = np.linspace(ndtri(0.001), ndtri(0.99999), 500)
    recalls = 100 * ndtr(skills[:, None] + cutoffs).mean(axis=1)

    def hardness(level: int) -> np.ndarray:
        """[items, 1 + captions]: each item as a query, then its captions."""
        of_item = random.normal(0, ITEM_SHARES[level] ** 0.5, (scenario.items, 1))
        return of_item + random.normal(0, QUERY_SHARES[level] ** 0.5, (scenario.items, 1 + CAPTIONS_PER_ITEM))

    def run(method_hardness: np.ndarray, recall: float) -> Statistic:
        log_ranks = LOG_RANK_SPREAD * (method_hardness + hardness(2) - np.interp(recall, recalls, skills))
        ranks = torch.from_numpy(np.ceil(np.exp(log_ranks))).long()
        return Ranks(ranks[:, 0], ranks[:, 1:].flatten(), positives).statistic()

    shared = hardness(0)
    truths = (scenario.recall + scenario.gap, scenario.recall)
    spreads = (scenario.seed_spread, 0 if scenario.second_is_deterministic else scenario.seed_spread)
    methods = []
    for truth, spread, seeds in zip(truths, spreads, scenario.seeds, strict=True):
        own = shared + hardness(1)
        methods.append([run(own, recall) for recall in random.normal(truth, spread, seeds)])
    return methods


def simulate_scores(scenario: Scenario, random: np.random.Generator) -> list[list[Statistic]]:
    """Two equal methods' runs, from noisy embeddings, so that queries compete for one gallery."""
    positives = positive_pairs(scenario.items, scenario.classes)
    item, text = positives.numpy().T
    meanings = random.normal(size=(scenario.classes or scenario.items, 16))
    media, texts = (meanings[text], meanings) if scenario.classes else (meanings, meanings[item])

    def blur(pair: list[np.ndarray], noise: float) -> list[np.ndarray]:
        return [side + random.normal(0, noise, side.shape) for side in pair]

    shared = blur([media, texts], 0.7)
    methods = []
    for seeds in scenario.seeds:
        own = blur(shared, 0.4)
        runs = [blur(own, 0.25) for _ in range(seeds)]
        methods.append([rank_scores(run[0] @ run[1].T, positives).statistic() for run in runs])
    return methods


def calibrate(scenario: Scenario, trials: int) -> tuple[float, float]:
    """The percentage of trials with a measurable difference, and the interval's mean half-width."""
    random = np.random.default_rng(0)
    simulate = simulate_scores if scenario.real_scores else simulate_ranks
    gaps = [difference(*simulate(scenario, random)) for _ in range(trials)]
    return 100 * fmean(gap.measurable for gap in gaps), fmean(gap.high - gap.low for gap in gaps) / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trials = parser.parse_args().trials
    print("| truth | called different | mean half-width |\n|---|---|---|")
    for scenario in SCENARIOS:
        rate, margin = calibrate(scenario, trials)
        print(f"| {scenario.name} | {rate:.1f}% | {margin:.1f} |", flush=True)
