"""Training one model into one folder."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modalign import distributed
from modalign.models import folder as model_folder
from modalign.models.model import Model
from modalign.models.rerankers import build_reranker
from modalign.models.spec import CLOSED_FORM, ModelSpec
from modalign.progress import note
from modalign.training.calibration import calibrate_correction, calibrate_reranking
from modalign.training.captioning import Captioning
from modalign.training.contrastive import Contrastive
from modalign.training.loop import fit
from modalign.training.matching import Matching
from modalign.training.metrics_log import MetricsLog
from modalign.training.recipe import plan
from modalign.training.record import read_record, write_record
from modalign.training.seeding import seed_torch
from modalign.training.standardising import fit_token_norms
from modalign.training.start import inherit, load_donor, set_start
from modalign.training.workbench import Workbench


@dataclass(frozen=True)
class Trial:
    """A finished model, and how its training went. `validation` is the score of the weights kept."""

    model: Model
    record: dict[str, Any]

    @property
    def merit(self) -> float:
        """Higher is better, for either objective."""
        return self.record["validation"] * (-1 if self.model.spec.language else 1)


def run_trial(bench: Workbench, spec: ModelSpec, seed: int, folder: Path, rate: float | None) -> Trial:
    """Train, resume or, if `folder` holds the finished model, just open it."""
    if distributed.from_first_process((folder / model_folder.CONFIG_FILE).exists()):
        note(f"{folder} is already trained.")
    else:
        init_from = None if spec.fusion in CLOSED_FORM else bench.settings.init_from
        donor = load_donor(init_from, spec, bench.pairs) if init_from else None
        model, record = _train(bench, spec, seed, folder, rate, donor)
        if distributed.rank() == 0:
            write_record(folder, record, bench.pairs, donor.folder if donor else None)
            model_folder.save(model, folder)
        distributed.barrier()
    for checkpoint in folder.glob("checkpoint-*"):
        checkpoint.unlink(missing_ok=True)
    model = model_folder.load(folder, precision=bench.settings.precision, device=str(bench.device))
    model.towers.update(bench.frozen_towers)
    return Trial(model, read_record(folder))


def _train(
    bench: Workbench, spec: ModelSpec, seed: int, folder: Path, rate: float | None, donor: Model | None
) -> tuple[Model, dict[str, Any]]:
    recipe = bench.recipe(rate)
    model = bench.new_model(spec, seed, recipe.dropout)
    train, validation = bench.corpus("train"), bench.corpus("val")
    label = f"Training {spec.fusion}, seed {seed}"

    record: dict[str, Any] = {"seed": seed, "seconds": set_start(bench, model), "curve": []}
    if donor:
        inherit(model, donor)
    if fusion := model.alignment.fusion:
        started = time.monotonic()
        corpora = train.condensed(model, fusion), validation.condensed(model, fusion)
        objective = (Captioning if spec.language else Contrastive)(model, *corpora)
        log = MetricsLog(folder / "metrics.jsonl", bench.settings.tensorboard)
        set_up = record["seconds"] + time.monotonic() - started
        history = fit(objective, recipe, seed, folder, label, log)
        best = history.curve[history.best]
        record |= {"seconds": set_up + history.seconds, "curve": history.curve, "steps": history.step}
        record |= {"best_epoch": best["epoch"], "validation": best["validation"], "recipe": vars(recipe)}
        if not history.best:
            note(f"{label} never did better on validation than its start, which is therefore kept.")
        train = corpora[0]
    if spec.language is None:
        calibrate_correction(model, train, validation)
    if spec.reranker:
        record["reranker"] = _train_reranker(bench, model, seed, folder, f"{label}, re-ranker")
    return model, record


def _train_reranker(bench: Workbench, model: Model, seed: int, folder: Path, label: str) -> dict[str, float]:
    train, validation = bench.corpus("train"), bench.corpus("val")
    recipe = plan("rerank", len(train), replace(bench.settings, dropout=None))
    seed_torch(model.device, seed, 3)
    model.reranker = build_reranker(model.spec, recipe.dropout)
    assert model.reranker is not None
    fit_token_norms(model.reranker.to(model.device).norms, model, train)
    objective = Matching(model, train, validation)
    log = MetricsLog(folder / "metrics-rerank.jsonl", bench.settings.tensorboard)
    history = fit(objective, recipe, seed, folder, label, log)
    calibrate_reranking(model, validation)
    return {
        "train_seconds": history.seconds,
        "parameters": sum(p.numel() for p in model.reranker.parameters()),
    }
