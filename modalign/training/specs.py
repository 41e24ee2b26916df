"""From an experiment's settings to the description of one model."""

from __future__ import annotations  # Or `inspect.signature` fails on names that only mypy imports.

from dataclasses import replace
from typing import TYPE_CHECKING

from modalign.errors import ModalignError
from modalign.fusion.base import FUSIONS
from modalign.fusion.regions import frames_per_token
from modalign.models.connector import build_fusion
from modalign.models.migrations import version_1_fusion_options
from modalign.models.rerankers import RERANKER_OF_FUSION
from modalign.models.spec import CLOSED_FORM, ModelSpec, Start
from modalign.registry import parameters_of

if TYPE_CHECKING:
    from modalign.training.experiment import Experiment

TINY_PERCEIVER = {"width": 48, "layers": 1, "heads": 2}


def model_spec(experiment: Experiment, fusion: str, tokens: int, start: Start | None = None) -> ModelSpec:
    """The description of one model. Bad options are refused now, and not after the encoding."""
    settings = experiment.settings
    if fusion in CLOSED_FORM and experiment.language:
        raise ModalignError(f"{fusion} gives no tokens, so it cannot be trained for captions.")
    if fusion == "zero-shot" and not experiment.is_aligned_pair:
        raise ModalignError("zero-shot needs the two towers of one aligned model, such as SigLIP.")
    start = CLOSED_FORM.get(fusion, start or experiment.start)
    keeps_own_width = start == "aligned" and not experiment.language
    embedding_dim = experiment.encoder_specs["text"].width if keeps_own_width else settings.embedding_dim
    spec = ModelSpec(experiment.encoder_specs, fusion, start, embedding_dim, language=experiment.language)
    if fusion in CLOSED_FORM:
        return spec
    reranker = RERANKER_OF_FUSION.get(fusion) if settings.rerank and not experiment.language else None
    spec = replace(
        spec,
        output_dim=experiment.output_dim,
        num_tokens=tokens,
        token_rate=0.0 if fusion == "blind" else settings.token_rate,  # A rate would tell it a clip's length.
        reranker=reranker,
    )
    if not (experiment.language or experiment.version_1 or start == "random"):
        spec = replace(spec, word_dim=2 * settings.embedding_dim)
    spec = _with_fusion(experiment, spec, fusion)
    if (source := experiment.source(fusion)) and source.spec.fusion == fusion:
        if not (experiment.language or source.spec.language):
            spec = replace(spec, embedding_dim=source.spec.embedding_dim, word_dim=source.spec.word_dim)
        spec = replace(
            spec, fusion_options=source.spec.fusion_options | settings.fusion_options.get(fusion, {})
        )
    elif fusion == "converter" and "hidden_dim" not in settings.fusion_options.get(fusion, {}):
        hidden_dim = _matching_hidden_dim(spec, _with_fusion(experiment, spec, "perceiver"))
        spec = replace(spec, fusion_options={**spec.fusion_options, "hidden_dim": hidden_dim})
    build_fusion(spec)
    return spec


def _with_fusion(experiment: Experiment, spec: ModelSpec, fusion: str) -> ModelSpec:
    """Defaults are written out, so that a saved model does not depend on those of a later release."""
    own_parameters = list(parameters_of(FUSIONS[fusion]).values())[3:]
    options = {p.name: p.default for p in own_parameters if isinstance(p.default, int | float | str)}
    if (experiment.settings.preset, fusion) == ("tiny", "perceiver"):
        options |= TINY_PERCEIVER
    if experiment.settings.token_rate and "stack" in options:  # All frames of a token lie side by side.
        options["stack"] = max(
            frames_per_token(each.layout, experiment.settings.token_rate)
            for each in experiment.encoders.values()
        )
    if experiment.version_1:
        options |= version_1_fusion_options(fusion)
    return replace(
        spec, fusion=fusion, fusion_options=options | experiment.settings.fusion_options.get(fusion, {})
    )


def _matching_hidden_dim(converter: ModelSpec, perceiver: ModelSpec) -> int:
    """The width of the converter's MLP at which it has as many parameters as the perceiver."""
    target = build_fusion(perceiver).count_parameters()
    one, two = (
        build_fusion(
            replace(converter, fusion_options=converter.fusion_options | {"hidden_dim": width})
        ).count_parameters()
        for width in (1, 2)
    )
    exact = 1 + (target - one) / (two - one)
    multiple = 32 if exact > 320 else 1  # Kernels like round sizes, and this stays within 5%.
    return max(round(exact / multiple) * multiple, 1)
