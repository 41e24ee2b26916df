"""`modalign.compare`: every method gets the same data, batches, steps, loss and seeds."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from modalign import distributed
from modalign.comparison.costs import measure_costs
from modalign.comparison.examples import choose_examples
from modalign.comparison.report import write_report
from modalign.comparison.tables import Run, differences, method_row
from modalign.comparison.verdict import caveats, verdict
from modalign.datasets.items import SPLITS
from modalign.errors import ModalignError
from modalign.evaluation import chance_recall
from modalign.hardware import choose_device, describe_hardware
from modalign.models.spec import CLOSED_FORM, STRATEGIES, ModelSpec
from modalign.progress import note
from modalign.settings import Settings, flag, resolve_settings
from modalign.storage import write_text
from modalign.training.commands import open_run, settings_and_pairs
from modalign.training.seeding import own_random_state
from modalign.training.specs import is_aligned_pair
from modalign.training.testing import score
from modalign.training.trial import Trial, run_trial
from modalign.training.tuning import choose_rate
from modalign.training.workbench import Workbench

CONTROLS = ("converter-linear", "pool", "cca")
WITHOUT_BUDGET = ("converter-linear", "pool", *CLOSED_FORM)


def compare(data: Any = None, *, config: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Train and score each method, write the report and the models to `out`, and return the results.

    `data` is whatever `load_pairs` takes. `settings` are the fields of `Settings`. The same call
    again resumes.
    """
    resolved, pairs = settings_and_pairs(data, config, settings)
    if len(pairs.split("test")) < 2:
        raise ModalignError(f"A comparison needs at least two test items, but the data is {pairs}.")
    with own_random_state(choose_device(resolved.device)):
        bench = Workbench(resolved, pairs)
        budgets = sorted(set(resolved.tokens))
        main_budget = min(budgets, key=lambda budget: abs(budget - Settings.tokens[0]))
        specs = {
            (method, budget): bench.spec(method, budget)
            for method in _methods(bench)
            for budget in ([main_budget] if method in WITHOUT_BUDGET else budgets)
        }
        with open_run(bench, "compare", Path(pairs.name).stem) as folder:
            trials = {
                key: _train_seeds(bench, spec, folder, key[1] == main_budget) for key, spec in specs.items()
            }
            if distributed.world_size() > 1:
                bench.corpus("test")  # All processes share its encoding.
            if distributed.rank():
                return {}
            # Only now, with every choice made, is the test split touched.
            test = bench.corpus("test")
            runs: dict[int, dict[str, list[Run]]] = {budget: {} for budget in budgets}
            for (method, budget), seeds in trials.items():
                runs[budget][method] = [_scored(bench, trial) for trial in seeds]
            results = _results(bench, runs, main_budget, folder)
            write_text(folder / "results.json", json.dumps(results, indent=2) + "\n")
            write_report(folder / "report.html", results, choose_examples(runs[main_budget], test))
            return results


def _methods(bench: Workbench) -> list[str]:
    methods = bench.settings.methods
    if bench.language_model:  # The language model is the cost, and the control is the wrong media.
        return list(dict.fromkeys(methods or STRATEGIES))
    zero_shot = ["zero-shot"] if is_aligned_pair(bench.encoder_specs) else []
    return list(dict.fromkeys([*(methods or (*STRATEGIES, *CONTROLS)), *zero_shot]))


def _train_seeds(bench: Workbench, spec: ModelSpec, folder: Path, main: bool) -> list[Trial]:
    settings = bench.settings
    closed_form = spec.fusion in CLOSED_FORM
    rate = choose_rate(bench, spec, folder / "trials")
    trials: list[Trial] = []
    for seed in range(settings.seed, settings.seed + (1 if closed_form else settings.seeds)):
        other = folder / "trials" / f"{spec.fusion}-tokens{spec.num_tokens}-seed{seed}"
        place = folder / spec.fusion if main and not trials else other
        trials.append(run_trial(bench, spec, seed, place, rate))
        record = trials[-1].record
        validation = f", validation {record['validation']:.2f}" if "validation" in record else ""
        note(f"{spec.fusion}, seed {seed}: {record['seconds']:.0f} s{validation}")
    return trials


def _scored(bench: Workbench, trial: Trial) -> Run:
    test = bench.corpus("test")
    run = Run(trial, score(trial.model, test, bench.settings.beams), measure_costs(trial.model, test))
    trial.model.towers = bench.frozen_towers  # A trained tower can be large, and loads again if needed.
    return run


def _results(
    bench: Workbench, runs: dict[int, dict[str, list[Run]]], main_budget: int, folder: Path
) -> dict[str, Any]:
    settings, pairs, test = bench.settings, bench.pairs, bench.corpus("test")
    metric = "cider" if bench.language_model else "mean_recall"

    def table(by_method: dict[str, list[Run]]) -> dict[str, Any]:
        rows = {method: method_row(seeds) for method, seeds in by_method.items()}
        return {"methods": rows, "differences": differences(by_method, metric)}

    main = table(runs[main_budget])
    swept = [method for method in runs[main_budget] if method not in WITHOUT_BUDGET and len(runs) > 1]
    sweep = [
        {"tokens": budget, **table({method: by_method[method] for method in swept})}
        for budget, by_method in runs.items()
        if swept
    ]
    views = list(next(iter(main["methods"].values()))["by_view"])
    towers = {modality: spec.name for modality, spec in bench.encoder_specs.items()}
    results: dict[str, Any] = {
        "objective": settings.objective,
        "metric": metric,
        "view": views[0],
        "views": views,
        "start": None if bench.language_model else bench.start,
        "chance": None if bench.language_model else chance_recall(test.links),
        "seeds": list(range(settings.seed, settings.seed + settings.seeds)),
        "command": repeat_command(settings),
        "folder": str(folder),
        "settings": asdict(settings) | _recipe_settings(bench),
        "hardware": describe_hardware(bench.device),
        "encoders": towers | ({"language model": settings.language_model} if bench.language_model else {}),
        "data": {
            "name": pairs.name,
            "synthetic": pairs.synthetic,
            "items": {split: len(pairs.split(split)) for split in SPLITS},
            "captions": {split: sum(len(item.captions) for item in pairs.split(split)) for split in SPLITS},
            "skipped": pairs.skipped,
            "notes": pairs.notes,
        },
        **main,
        "sweep": sweep,
    }
    results = json.loads(json.dumps(results))
    return {"verdict": verdict(results), "caveats": caveats(results), **results}


def _recipe_settings(bench: Workbench) -> dict[str, Any]:
    """The values that defaults came to on this data."""
    recipe = bench.recipe()
    rates = bench.settings.learning_rate or (recipe.learning_rate,)
    return {
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "dropout": recipe.dropout,
        "learning_rate": rates,
    }


def repeat_command(settings: Settings) -> str:
    """The shortest command with these settings."""
    implied = asdict(resolve_settings(data=settings.data, preset=settings.preset))
    implied |= {"data": None, "preset": resolve_settings(data=settings.data).preset, "out": settings.out}
    words = ["modalign", "compare"]
    for name, value in asdict(settings).items():
        if value == implied[name]:
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag(name), ",".join(map(str, value))]
        else:
            words += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)
