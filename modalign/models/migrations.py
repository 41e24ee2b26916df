"""From what format version 1 stored to today's format, with the same outputs."""

from typing import Any

import torch
from torch import Tensor

from modalign.encoders.loading import version_1_options
from modalign.fusion import Converter, Perceiver
from modalign.fusion.base import FUSIONS
from modalign.registry import parameters_of

# What the two strategies were, in today's options.
VERSION_1_FUSION_OPTIONS: dict[type, dict[str, Any]] = {
    Converter: {"stack": 1, "skip": False},
    Perceiver: {"anchored": False},
}


def version_1_fusion_options(name: str) -> dict[str, Any]:
    """For our strategies, and for users' fusions that derive from them and pass their options on."""
    for base, options in VERSION_1_FUSION_OPTIONS.items():
        if name in FUSIONS and issubclass(FUSIONS[name], base):
            signature = parameters_of(FUSIONS[name])
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
            return {option: value for option, value in options.items() if takes_any or option in signature}
    return {}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Record as settings what version 1 always did: its crop, its layout, its fusions and its decoding."""
    encoders = {
        modality: {
            **encoder,
            # Only pretrained encoders have a revision.
            "options": (version_1_options(modality, encoder["name"]) if encoder["revision"] else {})
            | encoder["options"],
            "square_layout": True,
        }
        for modality, encoder in config["encoders"].items()
    }
    options = version_1_fusion_options(config["fusion"]) | config["fusion_options"]
    if language := config["language"]:
        config = {
            **config,
            "language": {**language, "settings": {**language["settings"], "stock_search": True}},
        }
    return {**config, "encoders": encoders, "fusion_options": options}


def migrate_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    migrated = {name.removeprefix("alignment."): tensor for name, tensor in weights.items()}
    if "prefix_norm.weight" in migrated:
        migrated["prefix_norm.offset"] = torch.zeros_like(migrated["prefix_norm.weight"])
    return migrated


def migrate_checkpoint_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    names = {name: name.removeprefix("parts.") for name in weights}
    return migrate_weights(
        {
            new if new.startswith(("alignment.", "reranker.")) else f"towers.{new}": weights[old]
            for old, new in names.items()
        }
    )
