"""A model's weights before its first step: from statistics, a closed form, or another model."""

import copy
import time
from pathlib import Path
from typing import Any

from torch import nn

from modalign.datasets import Pairs
from modalign.errors import ModalignError
from modalign.models import folder as model_folder
from modalign.models.model import Model
from modalign.models.spec import ModelSpec
from modalign.models.weights import load_own_state, own_state
from modalign.training.cca import fit_cca
from modalign.training.record import unseen_by
from modalign.training.standardising import fit_summary_norms, fit_token_norms
from modalign.training.workbench import Workbench


def set_start(bench: Workbench, model: Model) -> float:
    """Returns the seconds that it cost. A solution that is reused counts in full for each method."""
    train, started = bench.corpus("train"), time.monotonic()
    if model.alignment.fusion:
        fit_token_norms(model.alignment.token_norms, model, train)
    if not model.spec.language:
        fit_summary_norms(model, train)
    seconds = time.monotonic() - started
    return (
        seconds + _start_from_cca(bench, model)
        if model.spec.start == "cca" and not model.spec.language
        else seconds
    )


def _start_from_cca(bench: Workbench, model: Model) -> float:
    shortcuts = model.retrieval.shortcuts
    if bench.solved_cca:
        state, seconds = bench.solved_cca
        shortcuts.load_state_dict(state)
        return seconds
    started = time.monotonic()
    fit_cca(model, bench.corpus("train"), bench.corpus("val"))
    seconds = time.monotonic() - started
    if len(bench.frozen_towers) == len(bench.encoders):  # Then it is the same for every method and seed.
        bench.solved_cca = copy.deepcopy(shortcuts.state_dict()), seconds
    return seconds


def load_donor(init_from: str, spec: ModelSpec, pairs: Pairs) -> Model:
    """The model to start from, which must have the same fusion over the same encoders."""
    within = Path(init_from).expanduser() / spec.fusion
    donor = model_folder.load(within if within.is_dir() else init_from, device="cpu")

    def outline(of: ModelSpec) -> dict[str, Any]:
        encoders = {modality: of.encoders[modality].name for modality in of.media}
        return {"fusion": of.fusion, "tokens": of.num_tokens, "output_dim": of.output_dim, **encoders}

    if outline(donor.spec) != outline(spec):
        raise ModalignError(
            f"Cannot start from {init_from}: it has {outline(donor.spec)}, not {outline(spec)}."
        )
    for split, used in (("test", ("train", "val")), ("val", ("train",))):
        if leaked := len(pairs.split(split)) - len(unseen_by(donor.folder, pairs.split(split), used)):
            raise ModalignError(
                f"Cannot start from {init_from}: it has seen {leaked:,} items of the {split} split."
            )
    return donor


def inherit(model: Model, donor: Model) -> None:
    parts: list[tuple[nn.Module | None, nn.Module | None]] = [
        (model.alignment.fusion, donor.alignment.fusion),
        (model.alignment.token_norms, donor.alignment.token_norms),
    ]
    parts += [
        (model.encoder(name), donor.encoder(name))
        for name in model.spec.media
        if model.encoder(name).trainable
    ]
    for heir, source in parts:
        if heir is not None and source is not None:
            load_own_state(heir, own_state(source), donor.folder)
