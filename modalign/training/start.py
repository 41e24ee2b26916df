"""A model's weights before its first step: from statistics, a closed form, or another model."""

from pathlib import Path
from typing import Any

from modalign import model_folder
from modalign.alignment.spec import ModelSpec
from modalign.alignment.weights import load_own_state, own_state
from modalign.errors import ModalignError
from modalign.model import Model
from modalign.training.cca import fit_cca
from modalign.training.standardising import fit_summary_norms, fit_token_norms
from modalign.training.workbench import Workbench


def set_start(bench: Workbench, model: Model) -> None:
    train = bench.corpus("train")
    if model.alignment.fusion:
        fit_token_norms(model.alignment.token_norms, model, train)
    if model.spec.language:
        return
    fit_summary_norms(model, train)
    if model.spec.start != "cca":
        return
    shortcuts = model.retrieval.shortcuts
    if bench.solved_cca:
        shortcuts.load_state_dict(bench.solved_cca)
        return
    fit_cca(model, train, bench.corpus("val"))
    if len(bench.frozen_towers) == len(bench.encoders):  # Then it is the same for every method and seed.
        bench.solved_cca = {name: tensor.clone() for name, tensor in shortcuts.state_dict().items()}


def load_donor(init_from: str, spec: ModelSpec) -> Model:
    """The model to start from, which must have the same fusion over the same encoders."""
    within = Path(init_from) / spec.fusion
    donor = model_folder.load(within if within.is_dir() else init_from, device="cpu")

    def outline(of: ModelSpec) -> dict[str, Any]:
        encoders = {modality: of.encoders[modality].name for modality in of.media}
        return {"fusion": of.fusion, "tokens": of.num_tokens, "output_dim": of.output_dim, **encoders}

    if outline(donor.spec) != outline(spec):
        raise ModalignError(
            f"Cannot start from {init_from}: it has {outline(donor.spec)}, not {outline(spec)}."
        )
    return donor


def inherit(model: Model, donor: Model) -> None:
    parts = [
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
