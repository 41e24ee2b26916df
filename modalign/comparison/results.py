"""From each run's scores and costs to the content of `results.json`."""

import json
import shlex
import time
from collections.abc import Collection
from dataclasses import asdict, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from modalign.comparison.verdict import BASELINES, Results, caveats, recommend, verdict
from modalign.datasets.items import SPLITS
from modalign.errors import flag
from modalign.evaluation import Ranks, Statistic, chance_recall, difference, estimate
from modalign.features.dataset import FeatureDataset
from modalign.hardware import describe_hardware
from modalign.models.model import Model
from modalign.settings import Settings, resolve_settings
from modalign.training.experiment import Experiment
from modalign.training.run import TRANSCRIPT_DEFAULTS
from modalign.training.scores import Scores, recall_scores
from modalign.training.trial import Trial

METRIC_OF_TASK = {"caption": "cider", "transcript": "wer", "answer": "accuracy"}
TIMED_ITEMS = 32
TIMED_REPEATS = 5


class Run(NamedTuple):
    """One model's `scores` on `test`. Under cross-validation, the folds' `pooled` scores stand for it."""

    trial: Trial
    test: FeatureDataset
    scores: Scores
    costs: dict[str, Any]
    pooled: Scores | None = None

    @property
    def judged(self) -> Scores:
        return self.pooled or self.scores


@torch.no_grad()
def measure_costs(model: Model, dataset: FeatureDataset) -> dict[str, Any]:
    """What a method costs to keep and to run. The towers are the same for all, and are left out."""
    network = model.network
    items = dataset.sample(model.spec.modality_sets[0], TIMED_ITEMS)
    batches = [network.encode(chunk) for chunk in dataset.chunks(items)]
    output = getattr(network, "embed", lambda batch: network.output_tokens(batch).values)

    def run() -> float:
        started = time.perf_counter()
        for batch in batches:
            output(batch).cpu()  # Reading a result waits for a GPU.
        return time.perf_counter() - started

    with FlopCounterMode(display=False) as counter:
        run()
    tokens_in = sum(int(tokens.mask.sum()) for batch in batches for tokens, _ in batch.values())
    tokens_out = (
        sum(int(network.fuse(batch).mask.sum()) for batch in batches) if network.fusion else len(items)
    )
    counted = network.fusion or network.get_part("shortcuts")
    return {
        "parameters": sum(parameter.numel() for parameter in counted.parameters()),
        "tokens_in": round(tokens_in / len(items)),
        "tokens": round(tokens_out / len(items)),
        "inference_ms": 1000 * min(run() for _ in range(TIMED_REPEATS)) / len(items),
        "inference_mflops": counter.get_total_flops() / 1e6 / len(items),
    }


def pool_folds(run: Run, folds: list[Run]) -> Run:
    """Queries are ranked within their own fold, and the ranks of all folds are then scored as one set."""
    shared = [key for key in run.scores.ranks if all(key in fold.scores.ranks for fold in folds)]
    pooled = recall_scores({key: Ranks.join([fold.scores.ranks[key] for fold in folds]) for key in shared})
    return run._replace(pooled=replace(pooled, rerank_ms=run.scores.rerank_ms))


def assemble_results(
    experiment: Experiment,
    runs: dict[int, dict[str, list[Run]]],
    main_budget: int,
    folds: list[Experiment],
    folder: Path,
) -> Results:
    settings, pairs, language = experiment.settings, experiment.pairs, experiment.language
    metric = METRIC_OF_TASK[language.task] if language else "mean_recall"

    def table(by_method: dict[str, list[Run]]) -> Results:
        rows = {method: _method_row(seeds) for method, seeds in by_method.items()}
        return {"methods": rows, "differences": _differences(by_method, metric)}

    main = table(runs[main_budget])
    swept = [
        method
        for method in runs[main_budget]
        if len(runs) > 1 and all(method in each for each in runs.values())
    ]
    modality_sets = list(next(iter(main["methods"].values()))["by_view"])
    towers = {modality: spec.name for modality, spec in experiment.encoder_specs.items()}
    galleries = [each.dataset("test") for each in folds or [experiment]]
    tested = [len(each.pairs.split("test")) for each in folds or [experiment]]
    recipe = experiment.main_recipe()
    results: Results = {
        "objective": settings.objective,
        "metric": metric,
        "view": modality_sets[0],
        "views": modality_sets,
        "start": None if language else experiment.start,
        "chance": None if language else fmean([chance_recall(each.positives) for each in galleries], tested),
        "gallery": round(fmean(tested)),
        "folds": len(folds),
        "tested": sum(tested),
        "seeds": list(range(settings.seed, settings.seed + (1 if folds else settings.seeds))),
        "command": repeat_command(
            settings, [*experiment.objective.defaults, *(TRANSCRIPT_DEFAULTS if metric == "wer" else [])]
        ),
        "folder": str(folder),
        "settings": asdict(settings)
        | {name: getattr(recipe, name) for name in ("epochs", "batch_size", "dropout")}
        | {"learning_rate": settings.learning_rate or (recipe.learning_rate,)},
        "hardware": describe_hardware(experiment.device),
        "encoders": towers | ({"language model": settings.language_model} if language else {}),
        "data": {
            "name": pairs.name,
            "synthetic": pairs.synthetic,
            "items": {split: len(pairs.split(split)) for split in SPLITS},
            "captions": {split: sum(len(item.captions) for item in pairs.split(split)) for split in SPLITS},
            "skipped": pairs.skipped,
            "notes": pairs.notes,
        },
        **main,
        "sweep": [
            {"tokens": budget, **table({method: by_method[method] for method in swept})}
            for budget, by_method in runs.items()
            if swept
        ],
    }
    results = json.loads(json.dumps(results))
    method, advice = recommend(results)
    return {
        "recommendation": method,
        "advice": advice,
        "verdict": verdict(results),
        "caveats": caveats(results),
        **results,
    }


def _method_row(runs: list[Run]) -> Results:
    records = [run.trial.record for run in runs]
    intervals = {
        name: estimate([run.judged.statistics[name] for run in runs]) for name in runs[0].judged.statistics
    }
    figures = _mean([run.judged.figures for run in runs])
    if "reranked" in figures and "reranker" in records[0]:
        figures["reranked"] |= _mean([record["reranker"] for record in records])
    if "reranked" in figures:
        figures["reranked"]["rule"] = runs[0].trial.model.spec.reranker
        figures["reranked"]["ms_per_query"] = min(run.judged.rerank_ms for run in runs)
    by_score = records[0].get("higher_is_better", "cider" not in figures) or (
        bool(records[0]["curve"]) and runs[0].trial.model.spec.transcribes_in_order
    )
    return {
        **figures,
        "intervals": {name: [interval.low, interval.high] for name, interval in intervals.items()},
        **runs[0].costs,
        "inference_ms": min(run.costs["inference_ms"] for run in runs),
        "train_seconds": fmean(record["seconds"] for record in records),
        "validated_on": "score" if by_score else "loss",
        "best_epoch": records[0].get("best_epoch"),
        "seeds": [{"seed": run.trial.record["seed"], **run.scores.figures} for run in runs],
        # The lookup control's curve is of recall, and has no place among curves of a loss.
        "curves": [record["curve"] for record in records if record["curve"] and "neighbours" not in figures],
    }


def _mean(figures: list[Any]) -> Any:
    if isinstance(figures[0], dict):
        return {name: _mean([each[name] for each in figures]) for name in figures[0]}
    return figures[0] if isinstance(figures[0], str) else fmean(figures)


def _differences(runs: dict[str, list[Run]], metric: str) -> Results:
    """Every pair of methods and, for captions, each method against itself given the wrong media."""
    ordered = sorted(
        runs, key=lambda method: (method != "converter", method != "perceiver", method in BASELINES)
    )
    statistics = {method: [run.judged.statistics for run in runs[method]] for method in ordered}
    pairs = [(first, second, statistics[second]) for first, second in combinations(ordered, 2)]
    controls = {
        method: [run.judged.control for run in runs[method]] for method in ordered if method not in BASELINES
    }
    pairs += [(method, "wrong_media", control) for method, control in controls.items() if control[0]]
    table = {}
    for first, second, rival in pairs:
        row = {"first": first, "second": second, "metric": metric, **_gap(statistics[first], rival, metric)}
        if others := [name for name in ("cider", "bleu4", "loss") if name in rival[0] and name != metric]:
            row["others"] = {name: _gap(statistics[first], rival, name) for name in others}
        table[f"{first}-{second}"] = row
    return table


def _gap(first: list[dict[str, Statistic]], second: list[dict[str, Statistic]], metric: str) -> Results:
    gap = difference([run[metric] for run in first], [run[metric] for run in second])
    return {"difference": gap.value, "interval": [gap.low, gap.high], "measurable": gap.measurable}


def repeat_command(settings: Settings, spelt_out: Collection[str] = ()) -> str:
    """A short command with these settings. Those `spelt_out` have other defaults for this data."""
    implied = asdict(resolve_settings(data=settings.data, preset=settings.preset))
    implied |= {"data": None, "preset": resolve_settings(data=settings.data).preset, "out": settings.out}
    words = ["modalign", "compare"]
    for name, value in asdict(settings).items():
        if value == implied[name] and name not in spelt_out:
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag(name), ",".join(map(str, value))]
        else:
            words += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)
