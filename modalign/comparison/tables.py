"""From each seed's scores to a method's row, and to paired differences between methods."""

from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from modalign.comparison.verdict import BASELINES
from modalign.evaluation import Statistic, difference, estimate
from modalign.training.testing import Scores
from modalign.training.trial import Trial


class Run(NamedTuple):
    trial: Trial
    scores: Scores
    costs: dict[str, Any]


def method_row(runs: list[Run]) -> dict[str, Any]:
    records = [run.trial.record for run in runs]
    intervals = {
        name: estimate([run.scores.statistics[name] for run in runs]) for name in runs[0].scores.statistics
    }
    figures = _mean([run.scores.figures for run in runs])
    if "reranked" in figures:
        figures["reranked"] |= _mean([record["reranker"] for record in records])
        figures["reranked"]["ms_per_query"] = min(run.scores.rerank_ms for run in runs)
    return {
        **figures,
        "intervals": {name: [interval.low, interval.high] for name, interval in intervals.items()},
        **runs[0].costs,
        "inference_ms": min(run.costs["inference_ms"] for run in runs),
        "train_seconds": fmean(record["seconds"] for record in records),
        "best_epoch": records[0].get("best_epoch"),
        "seeds": [{"seed": run.trial.record["seed"], **run.scores.figures} for run in runs],
        "curves": [record["curve"] for record in records if record["curve"]],
    }


def _mean(figures: list[Any]) -> Any:
    if isinstance(figures[0], dict):
        return {name: _mean([each[name] for each in figures]) for name in figures[0]}
    return figures[0] if isinstance(figures[0], str) else fmean(figures)


def differences(runs: dict[str, list[Run]], metric: str) -> dict[str, Any]:
    """Every pair of methods and, for captions, each method against itself given the wrong media."""
    ordered = sorted(
        runs, key=lambda method: (method != "converter", method != "perceiver", method in BASELINES)
    )
    statistics = {method: [run.scores.statistics for run in runs[method]] for method in ordered}
    pairs = [(first, second, statistics[second]) for first, second in combinations(ordered, 2)]
    if metric == "cider":
        pairs += [(method, "wrong_media", [run.scores.control for run in runs[method]]) for method in ordered]
    table = {}
    for first, second, rival in pairs:
        row = {"first": first, "second": second, "metric": metric, **_gap(statistics[first], rival, metric)}
        if metric == "cider":
            row["others"] = {name: _gap(statistics[first], rival, name) for name in ("bleu4", "loss")}
        table[f"{first}-{second}"] = row
    return table


def _gap(
    first: list[dict[str, Statistic]], second: list[dict[str, Statistic]], metric: str
) -> dict[str, Any]:
    gap = difference([run[metric] for run in first], [run[metric] for run in second])
    return {"difference": gap.value, "interval": [gap.low, gap.high], "measurable": gap.measurable}
