"""A model on disk: `config.json` and safetensors files. It holds no pickle and no import path."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from modalign.encoders.hub import MODEL_FOLDER_PATTERNS, Checkpoint, download, hash_folder
from modalign.encoders.loading import aligned_pair
from modalign.errors import ModalignError
from modalign.hardware import choose_device
from modalign.models.migrations import migrate_config, migrate_weights
from modalign.models.model import Model, RetrievalModel, build_model
from modalign.models.spec import ModelSpec
from modalign.models.weights import load_own_state, own_state, read_tensors, save_tower, write_tensors
from modalign.storage import (
    RUN_FILE,
    claim_folder,
    read_versioned,
    stored_version,
    write_text,
    write_versioned,
)
from modalign.validation import validate

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
RECORD_PATTERNS = ("training.json", "seen-*.txt")
QUERIES_FILE = "model-training-queries.safetensors"


def load(
    name: str | Path,
    *,
    precision: str = "auto",
    device: str = "auto",
    encoder_options: dict[str, dict[str, Any]] | None = None,
) -> Any:
    """Open a trained model, or an already aligned one such as SigLIP, by folder or Hugging Face id.

    The latter takes `encoder_options` by modality, such as `{"image": {"crop": True}}`.
    """
    name = Path(name).expanduser() if str(name).startswith("~") else name
    folder = Path(name).resolve() if Path(name).is_dir() else download(str(name), None, MODEL_FOLDER_PATTERNS)
    if _is_transformers_model(folder):
        return RetrievalModel(
            _zero_shot_spec(Checkpoint(name), encoder_options or {}), choose_device(device), precision
        )
    if encoder_options:
        raise ModalignError(
            f"{name} keeps the encoder options that it was trained with, and takes no others."
        )
    if not (folder / CONFIG_FILE).exists() and (folder / RUN_FILE).exists():
        models = ", ".join(str(config.parent) for config in sorted(folder.glob(f"*/{CONFIG_FILE}")))
        advice = f"Name one of its models: {models}" if models else "Run its command again to finish it."
        raise ModalignError(f"{name} is a run, but not a finished model. {advice}")
    config = folder / CONFIG_FILE
    spec = validate(ModelSpec, read_versioned(config, "model", migrate_config), str(config))
    with torch.random.fork_rng(devices=[]):  # Weights are drawn, and at once replaced.
        model = build_model(spec, choose_device(device), precision)
    weights = read_tensors(folder / WEIGHTS_FILE)
    weights = migrate_weights(weights) if stored_version(config) == 1 else weights
    load_own_state(model.network, weights, folder / WEIGHTS_FILE)
    if isinstance(model, RetrievalModel):
        queries = read_tensors(folder / QUERIES_FILE)
        model.training_queries = {modality_set: vectors.float() for modality_set, vectors in queries.items()}
    model.folder = folder
    return model


def write_model(model: Model, folder: Path) -> None:
    """The config comes last, so a folder that has one is whole."""
    state = own_state(model.network)
    write_tensors(
        folder / WEIGHTS_FILE, {name: state[name] for name in state if not name.startswith("towers.")}
    )
    if isinstance(model, RetrievalModel):
        queries = {modality_set: vectors.half() for modality_set, vectors in model.training_queries.items()}
        write_tensors(folder / QUERIES_FILE, queries)
    for name, tower in model.towers.items():
        save_tower(tower, folder, name)
    write_versioned(folder / CONFIG_FILE, "model", asdict(model.spec))
    model.folder = folder.resolve()


def save_copy(model: Model, folder: Path) -> Path:
    """The record of what it was trained on goes with it, so that `evaluate` still leaves that out."""
    model.load_towers()
    original = model.folder
    with claim_folder(folder, CONFIG_FILE):
        for record in (
            (file for pattern in RECORD_PATTERNS for file in original.glob(pattern)) if original else ()
        ):
            write_text(folder / record.name, record.read_text(encoding="utf-8"))
        write_model(model, folder)
    return folder


def fingerprint(model: Model) -> str:
    """Equal for two models exactly when their config and weights are."""
    if model.folder:
        return hash_folder(model.folder, [CONFIG_FILE, "model*.safetensors"])
    return str(model.spec.encoders["text"].revision)


def _is_transformers_model(folder: Path) -> bool:
    try:
        return "model_type" in json.loads((folder / CONFIG_FILE).read_bytes())
    except OSError, ValueError, TypeError, RecursionError:
        return False


def _zero_shot_spec(checkpoint: Checkpoint, options: dict[str, dict[str, Any]]) -> ModelSpec:
    towers = {
        modality: replace(tower, options=options.get(modality, {}))
        for modality, tower in aligned_pair(checkpoint).items()
    }
    if unknown := options.keys() - towers.keys():
        raise ModalignError(f"{checkpoint.name} has no {min(unknown)} encoder to take these options.")
    return ModelSpec(towers, "zero-shot", "aligned", embedding_dim=towers["text"].width)
