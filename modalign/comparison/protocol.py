"""`modalign.compare`: every method gets the same data, batches, steps, loss and seeds."""

import json
from pathlib import Path
from typing import Any

from modalign import distributed
from modalign.comparison.baseline import open_baseline
from modalign.comparison.examples import choose_examples
from modalign.comparison.lookup import Lookup
from modalign.comparison.report import write_report
from modalign.comparison.results import Run, assemble_results, measure_costs, pool_folds
from modalign.comparison.verdict import BESIDE_CCA, SMALL_TEST_SPLIT
from modalign.datasets.splits import folds
from modalign.errors import BadArgument, ModalignError
from modalign.models.spec import CLOSED_FORM, STRATEGIES, ModelSpec
from modalign.progress import note
from modalign.settings import Config, Settings
from modalign.storage import write_text
from modalign.training.experiment import Experiment
from modalign.training.run import claim_run, start_experiment
from modalign.training.scores import score
from modalign.training.trial import Trial, checked_source, run_trial, search_learning_rate

CONTROLS = ("converter-linear", "pool", "cca")
WITHOUT_BUDGET = ("converter-linear", "llava", "pool", "blind", *CLOSED_FORM)
FOLDS = 5

Key = tuple[str, int]  # A method and its token budget.


def compare(data: Any = None, *, config: Config = None, **settings: Any) -> dict[str, Any]:
    """Train and score each method, write the report and the models to `out`, and return the results.

    `data` is whatever `load_pairs` takes. `settings` are the fields of `Settings`. The same call
    again resumes.
    """
    with start_experiment("compare", data, config, settings) as experiment:
        comparison = Comparison(experiment)
        with claim_run("compare", experiment) as folder:
            comparison.train(folder)
            if distributed.rank():
                return {}
            # Only now, with every choice made, is the test split scored.
            runs = comparison.test()
            results = assemble_results(experiment, runs, comparison.main_budget, comparison.folds, folder)
            write_text(folder / "results.json", json.dumps(results, indent=2) + "\n")
            first_seeds = {method: seeds[0] for method, seeds in runs[comparison.main_budget].items()}
            write_report(folder / "report.html", results, choose_examples(first_seeds))
            return results


class Comparison:
    """Building one checks all that can be checked before the long work."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, settings, pairs = experiment, experiment.settings, experiment.pairs
        if len(pairs.split("test")) < 2:
            raise ModalignError(f"A comparison needs at least two test items, but the data is {pairs}.")
        self.budgets = sorted(set(settings.tokens))
        if settings.token_rate and len(self.budgets) > 1:
            raise BadArgument(
                "tokens", "takes one value at a token rate, where it is a window's length and no budget"
            )
        self.main_budget = min(self.budgets, key=lambda budget: abs(budget - Settings.tokens[0]))
        self.keys = [
            (method, budget)
            for method in self._methods()
            for budget in ([self.main_budget] if method in WITHOUT_BUDGET else self.budgets)
        ]
        for key in self.keys:
            checked_source(experiment, _spec(experiment, *key))
        self.lookup = Lookup(experiment) if experiment.language and not pairs.has_conversations else None
        self.baseline = open_baseline(experiment) if settings.baseline else None
        self.folds = _folds(experiment)
        self.trials: dict[Key, list[Trial]] = {}
        self.fold_trials: dict[Key, list[Trial]] = {}

    def _methods(self) -> list[str]:
        experiment, methods = self.experiment, self.experiment.settings.methods
        if experiment.language:
            blind = ["blind"] if experiment.pairs.has_conversations else []
            return [
                method for method in dict.fromkeys([*(methods or STRATEGIES), *blind]) if method != "lookup"
            ]
        zero_shot = ["zero-shot"] if experiment.is_aligned_pair else []
        return list(dict.fromkeys([*(methods or (*STRATEGIES, *CONTROLS)), *zero_shot]))

    def train(self, folder: Path) -> None:
        for key in self.keys:
            self._train_method(folder, *key)
        if self.lookup:
            self.trials["lookup", self.main_budget] = [self.lookup.train(folder / "lookup", self.main_budget)]
        if distributed.world_size() > 1:  # All processes share the encoding.
            for experiment in (
                self.experiment,
                *self.folds,
                *([self.lookup.experiment] if self.lookup else []),
            ):
                for split in ("train", "val", "test"):
                    experiment.dataset(split)

    def _train_method(self, folder: Path, method: str, budget: int) -> None:
        settings, spec = self.experiment.settings, _spec(self.experiment, method, budget)
        name = f"{method}-tokens{spec.num_tokens}"
        rates: dict[Experiment, float | None] = {}

        def trained(experiment: Experiment, seed: int, label: str, place: Path | None = None) -> Trial:
            place = place or folder / "trials" / f"{name}-{label.replace(' ', '')}"
            own_spec = _spec(experiment, method, budget)
            if experiment not in rates:  # Each fold searches on its own validation split.
                searched = name if experiment is self.experiment else place.name
                rates[experiment] = search_learning_rate(experiment, own_spec, folder / "trials", searched)
            trial = run_trial(experiment, own_spec, seed, place, rates[experiment])
            validation = (
                f", validation {trial.record['validation']:.2f}" if "validation" in trial.record else ""
            )
            note(f"{method}, {label}: {trial.record['seconds']:.0f} s{validation}")
            return trial

        seeds = range(
            settings.seed, settings.seed + (1 if method in CLOSED_FORM or self.folds else settings.seeds)
        )
        saved = {settings.seed: folder / method} if budget == self.main_budget else {}
        self.trials[method, budget] = [
            trained(self.experiment, seed, f"seed {seed}", saved.get(seed)) for seed in seeds
        ]
        self.fold_trials[method, budget] = [
            trained(fold, settings.seed + number, f"fold {number}")
            for number, fold in enumerate(self.folds, 1)
        ]

    def test(self) -> dict[int, dict[str, list[Run]]]:
        """Each method's runs, by token budget."""
        runs: dict[int, dict[str, list[Run]]] = {budget: {} for budget in self.budgets}
        for (method, budget), trials in self.trials.items():
            if method == "lookup" and self.lookup:
                test = self.lookup.experiment.dataset("test")
                scores = self.lookup.score(trials[0].model)
                runs[budget][method] = [Run(trials[0], test, scores, measure_costs(trials[0].model, test))]
                continue
            in_folds = list(map(_scored, self.folds, self.fold_trials[method, budget]))
            seeds = [_scored(self.experiment, trial) for trial in trials]
            runs[budget][method] = [pool_folds(seeds[0], in_folds)] if self.folds else seeds
        if self.baseline:
            main = runs[self.main_budget]
            own, *in_folds = map(self.baseline.run, (self.experiment, *self.folds))
            name = "zero-shot" if self.baseline.is_zero_shot and "zero-shot" not in main else "baseline"
            main[name] = [pool_folds(own, in_folds) if in_folds else own]
        return runs


def _spec(experiment: Experiment, method: str, budget: int) -> ModelSpec:
    fusion = method.removesuffix(BESIDE_CCA)
    return experiment.spec(fusion, budget, "cca" if fusion != method else None)


def _scored(experiment: Experiment, trial: Trial) -> Run:
    model, test = trial.model, experiment.dataset("test")
    model.load_towers()
    run = Run(
        trial,
        test,
        score(model, test),
        measure_costs(model, test if len(test) else experiment.dataset("train")),
    )
    for name in set(model.towers) - set(experiment.frozen_towers):
        del model.towers[name]  # A trained tower can be large, and loads again if needed.
    return run


def _folds(experiment: Experiment) -> list[Experiment]:
    """Cross-validation takes the place of seeds where our own test split is too small to tell anything."""
    settings, pairs = experiment.settings, experiment.pairs
    small = "test" in pairs.carved and len(pairs.split("test")) < SMALL_TEST_SPLIT
    # A trained source has seen the items that the folds would test on.
    if not small or experiment.language or settings.init_from or experiment.version_1:
        return []
    try:
        parts = [Experiment(settings, part, towers=experiment.frozen_towers) for part in folds(pairs, FOLDS)]
    except ModalignError as error:
        note(f"The test split is small, but cannot be cross-validated. {error}")
        return []
    note(
        f"The test split has only {len(pairs.split('test'))} items, so {FOLDS} folds take the place of seeds."
    )
    return parts
