"""Training one model into one folder, the learning-rate search over that, and `modalign.train`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modalign import distributed
from modalign.errors import BadArgument, ModalignError
from modalign.models.folder import CONFIG_FILE, load, write_model
from modalign.models.model import Model
from modalign.models.spec import CLOSED_FORM, ModelSpec
from modalign.progress import note
from modalign.settings import Config
from modalign.training.experiment import Experiment
from modalign.training.loop import Diverged, Loop, Stage
from modalign.training.retrieval import Retrieval
from modalign.training.run import claim_run, read_record, start_experiment, unseen_by, write_record


@dataclass(frozen=True)
class Trial:
    """A finished model, and the record of its training."""

    model: Any
    record: dict[str, Any]


def train(data: Any = None, *, config: Config = None, **settings: Any) -> Any:
    """Train one model, save it in `out`, and return it. The same call again resumes.

    `data` is whatever `load_pairs` takes. `settings` are the fields of `Settings`.
    """
    with start_experiment("train", data, config, settings) as experiment:
        resolved = experiment.settings
        if len(resolved.tokens) > 1:
            raise BadArgument("tokens", "takes one value in `train`; `compare` sweeps over several")
        spec = experiment.spec(resolved.fusion, resolved.tokens[0])
        if resolved.rerank and not (spec.reranker or spec.language):
            note("Only the converter and the perceiver have a re-ranker.")
        with claim_run("train", experiment) as folder:
            rate = search_learning_rate(
                experiment, spec, folder / "trials", f"{spec.fusion}-tokens{spec.num_tokens}"
            )
            run_trial(experiment, spec, resolved.seed, folder, rate)
            return open_trial(experiment, folder).model


def run_trial(
    experiment: Experiment, spec: ModelSpec, seed: int, folder: Path, rate: float | None
) -> dict[str, Any]:
    """Train or resume, unless `folder` holds the finished model. Returns the record of its training."""
    if distributed.from_first_process((folder / CONFIG_FILE).exists()):
        note(f"{folder} is already trained.")
    else:
        source = checked_source(experiment, spec)
        model, record = _run_stages(experiment, spec, seed, folder, rate, source)
        if distributed.rank() == 0:
            write_record(folder, record, experiment.pairs, source.folder if source else None)
            write_model(model, folder)
        distributed.barrier()
    for checkpoint in folder.glob("checkpoint-*"):
        checkpoint.unlink(missing_ok=True)
    return read_record(folder)


def open_trial(experiment: Experiment, folder: Path) -> Trial:
    model = load(folder, precision=experiment.settings.precision, device=str(experiment.device))
    model.towers.update(experiment.frozen_towers)
    return Trial(model, read_record(folder))


def _run_stages(
    experiment: Experiment, spec: ModelSpec, seed: int, folder: Path, rate: float | None, source: Model | None
) -> tuple[Model, dict[str, Any]]:
    recipe = experiment.main_recipe(spec.start, rate)
    model = experiment.new_model(spec, seed, recipe.dropout)
    objective = (Retrieval if spec.fusion in CLOSED_FORM else experiment.objective)(
        experiment, model, recipe, seed, source
    )
    loop = Loop(model, len(experiment.pairs.split("train")), seed, folder, experiment.settings.tensorboard)
    seconds: dict[str, float] = {}
    record: dict[str, Any] = {"seed": seed, "curve": []}
    for stage in objective.stages():
        if stage.name in seconds:  # It would take the earlier stage's checkpoint for its own.
            raise ModalignError(f"Two stages are named {stage.name!r}. Give each a name of its own.")
        history = loop.run(stage)
        seconds[stage.name] = history.seconds
        if isinstance(stage, Stage) and stage.main:
            best = history.curve[history.best]
            record |= {"curve": history.curve, "steps": history.step, "recipe": vars(stage.recipe)}
            record |= {"best_epoch": best["epoch"], "validation": best["validation"]}
            record["higher_is_better"] = stage.higher_is_better
            if not history.best:
                note(f"The {spec.fusion} never beat its step 0 on validation, so that is kept.")
    if spec.reranker:  # It has a cost of its own in the report.
        parameters = sum(weight.numel() for weight in model.network.reranker.parameters())
        record["reranker"] = {"train_seconds": seconds["matching"], "parameters": parameters}
    return model, record | {"seconds": sum(seconds.values()) - seconds.get("matching", 0), "stages": seconds}


def search_learning_rate(experiment: Experiment, spec: ModelSpec, folder: Path, name: str) -> float | None:
    """Try each given rate on the first seed, under `folder`. None stands for the recipe's own."""
    settings = experiment.settings
    if len(settings.learning_rate) < 2 or spec.fusion in CLOSED_FORM:
        return next(iter(settings.learning_rate), None)

    def merit(rate: float) -> float:
        place = folder / f"{name}-rate{rate:g}"
        try:
            record = run_trial(experiment, spec, settings.seed, place, rate)
        except Diverged:
            note(f"{spec.fusion} diverged at the learning rate {rate:g}.")
            return -math.inf
        return record["validation"] * (1 if record.get("higher_is_better", not spec.language) else -1)

    return max(settings.learning_rate, key=merit)


def checked_source(experiment: Experiment, spec: ModelSpec) -> Model | None:
    """The model to begin from, which must have the same fusion over the same encoders."""
    source, name, pairs = experiment.source(spec.fusion), experiment.settings.init_from, experiment.pairs
    if source is None or spec.fusion in CLOSED_FORM or (spec.fusion == "blind" and not source.spec.language):
        return None
    same_kind = bool(source.spec.language) == bool(spec.language)

    def outline(of: ModelSpec) -> dict[str, Any]:
        towers = {
            modality: of.encoders[modality].name for modality in (of.encoders if same_kind else of.media)
        }
        if same_kind:
            towers |= {"language model": of.language.settings["name"]} if of.language else {"start": of.start}
        fusion = {"fusion": of.fusion, "tokens": of.num_tokens, "token_rate": of.token_rate}
        # The blind control takes the source's language model alone.
        return {**({} if spec.fusion == "blind" else fusion), "output_dim": of.output_dim, **towers}

    if outline(source.spec) != outline(spec):
        raise ModalignError(f"Cannot start from {name}: it has {outline(source.spec)}, not {outline(spec)}.")
    for split, used in (("test", ("train", "val")), ("val", ("train",))):
        if leaked := len(pairs.split(split)) - len(
            unseen_by(source.folder, pairs.split(split), used, pairs.split_by_question)
        ):
            raise ModalignError(
                f"Cannot start from {name}: it has seen {leaked:,} items of the {split} split."
            )
    return source
