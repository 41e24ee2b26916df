"""`modalign.compare`: every method gets the same data, batches, steps, loss and seeds."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modalign import distributed
from modalign.comparison.baseline import open_baseline
from modalign.comparison.examples import choose_examples
from modalign.comparison.lookup import Lookup
from modalign.comparison.report import write_report
from modalign.comparison.results import Run, assemble_results, measure_costs, pool_folds
from modalign.comparison.verdict import BESIDE_CCA, SMALL_TEST_SPLIT
from modalign.comparison.workers import run_jobs
from modalign.datasets.items import SPLITS
from modalign.datasets.splits import folds
from modalign.errors import BadArgument, ModalignError
from modalign.models.spec import CLOSED_FORM, STRATEGIES, ModelSpec
from modalign.progress import note
from modalign.settings import Config, Settings
from modalign.storage import write_text
from modalign.training.experiment import Experiment
from modalign.training.run import claim_run, start_experiment
from modalign.training.scores import score
from modalign.training.trial import Trial, checked_source, open_trial, run_trial, search_learning_rate

CONTROLS = ("converter-linear", "pool", "cca")
WITHOUT_BUDGET = ("converter-linear", "llava", "pool", "blind", *CLOSED_FORM)
FOLDS = 5

type Key = tuple[str, int]  # A method and its token budget.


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


class Job(NamedTuple):
    """One model to train into `place`. The trials of its learning-rate search go under `search_name`."""

    experiment: Experiment
    key: Key
    spec: ModelSpec
    seed: int
    label: str
    place: Path
    search_name: str = ""

    def train(self, rate: float | None) -> None:
        record = run_trial(self.experiment, self.spec, self.seed, self.place, rate)
        validation = f", validation {record['validation']:.2f}" if "validation" in record else ""
        note(f"{self.key[0]}, {self.label}: {record['seconds']:.0f} s{validation}")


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
        experiments = [self.experiment, *self.folds, *([self.lookup.experiment] if self.lookup else [])]
        # Encoded first, so that workers share the features. Under torchrun, all help with the test split.
        for experiment in experiments:
            for split in SPLITS if distributed.world_size() > 1 else ("train", "val"):
                experiment.dataset(split)
        jobs = [job for key in self.keys for job in self._jobs(folder, key)]
        rates = self._search_rates(jobs, folder / "trials")
        jobs += [self._lookup_job(self.lookup.experiment, folder)] if self.lookup else []
        run_jobs(
            [partial(job.train, rates.get((job.experiment, job.key))) for job in jobs], self.experiment.device
        )
        for job in jobs:
            trials = self.fold_trials if job.experiment in self.folds else self.trials
            trials.setdefault(job.key, []).append(open_trial(job.experiment, job.place))

    def _jobs(self, folder: Path, key: Key) -> Iterator[Job]:
        settings, (method, budget) = self.experiment.settings, key
        spec = _spec(self.experiment, *key)
        name = f"{method}-tokens{spec.num_tokens}"
        for number in range(1 if method in CLOSED_FORM or self.folds else settings.seeds):
            seed, saved = settings.seed + number, not number and budget == self.main_budget
            place = folder / method if saved else folder / "trials" / f"{name}-seed{seed}"
            yield Job(self.experiment, key, spec, seed, f"seed {seed}", place, name)
        for number, fold in enumerate(self.folds, 1):
            seed, place = settings.seed + number, folder / "trials" / f"{name}-fold{number}"
            yield Job(fold, key, _spec(fold, *key), seed, f"fold {number}", place, place.name)

    def _lookup_job(self, experiment: Experiment, folder: Path) -> Job:
        key, seed = ("lookup", self.main_budget), experiment.settings.seed
        spec = experiment.spec("perceiver", self.main_budget)
        return Job(experiment, key, spec, seed, f"seed {seed}", folder / "lookup")

    def _search_rates(self, jobs: list[Job], folder: Path) -> dict[tuple[Experiment, Key], float | None]:
        """A method's seeds share one search. Each fold searches on its own validation split."""
        searches = {
            (job.experiment, job.key): partial(
                search_learning_rate, job.experiment, job.spec, folder, job.search_name
            )
            for job in jobs
        }
        if len(self.experiment.settings.learning_rate) < 2:  # Nothing trains, so no worker is needed.
            return {owner: search() for owner, search in searches.items()}
        return dict(zip(searches, run_jobs(list(searches.values()), self.experiment.device), strict=True))

    def test(self) -> dict[int, dict[str, list[Run]]]:
        """Each method's runs, by token budget."""
        runs: dict[int, dict[str, list[Run]]] = {budget: {} for budget in self.budgets}
        for (method, budget), trials in self.trials.items():
            if method == "lookup" and self.lookup:
                test = self.lookup.experiment.dataset("test")
                scores = self.lookup.score(trials[0].model)
                runs[budget][method] = [Run(trials[0], test, scores, measure_costs(trials[0].model, test))]
                continue
            in_folds = list(
                map(_scored, self.folds, self.fold_trials.get((method, budget), []), strict=False)
            )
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
