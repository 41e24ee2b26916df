"""From settings to the description of one model."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

from modalign.encoders import Encoder
from modalign.encoders.loading import EncoderSpec
from modalign.errors import ModalignError
from modalign.fusion.base import FUSIONS
from modalign.models.network import build_fusion
from modalign.models.rerankers import RERANKER_OF_FUSION
from modalign.models.spec import CLOSED_FORM, LanguageSpec, ModelSpec, Start
from modalign.progress import note
from modalign.settings import Settings

TINY_PERCEIVER = {"width": 48, "layers": 1, "heads": 2}


def is_aligned_pair(specs: Mapping[str, EncoderSpec]) -> bool:
    return (
        all(spec.aligned for spec in specs.values()) and len({spec.revision for spec in specs.values()}) == 1
    )


def choose_start(
    settings: Settings, encoders: Mapping[str, Encoder], specs: Mapping[str, EncoderSpec]
) -> Start:
    aligned = is_aligned_pair(specs)
    if not aligned and "text" in specs and specs["text"].aligned:
        note("Not every encoder is a tower of the text encoder's model, so its alignment is not the start.")
    if settings.start == "aligned" and not aligned:
        raise ModalignError("--start aligned needs the two towers of one aligned model, such as SigLIP.")
    untrained = any(encoders[name].trainable and spec.revision is None for name, spec in specs.items())
    return settings.start or ("aligned" if aligned else "random" if untrained else "cca")


def model_spec(
    settings: Settings,
    encoders: dict[str, EncoderSpec],
    start: Start,
    language: LanguageSpec | None,
    fusion: str,
    tokens: int,
) -> ModelSpec:
    if fusion in CLOSED_FORM and language:
        raise ModalignError(f"{fusion} gives no tokens, so it cannot be trained for captions.")
    if fusion == "zero-shot" and not is_aligned_pair(encoders):
        raise ModalignError("zero-shot needs the two towers of one aligned model, such as SigLIP.")
    start = CLOSED_FORM.get(fusion, start)
    keeps_own_width = start == "aligned" and not language
    embedding_dim = encoders["text"].width if keeps_own_width else settings.embedding_dim
    spec = ModelSpec(encoders, fusion, start, embedding_dim, language=language)
    if fusion in CLOSED_FORM:
        return spec
    spec = replace(spec, output_dim=settings.output_dim, num_tokens=tokens)
    if settings.rerank and not language:
        spec = replace(spec, reranker=RERANKER_OF_FUSION.get(fusion))
    spec = _with_options(spec, settings, fusion)
    if fusion == "converter" and "hidden_dim" not in settings.fusion_options.get(fusion, {}):
        hidden_dim = _matching_hidden_dim(spec, _with_options(spec, settings, "perceiver"))
        spec = replace(spec, fusion_options={**spec.fusion_options, "hidden_dim": hidden_dim})
    build_fusion(spec)  # Bad options are refused now, and not after the encoding.
    return spec


def _with_options(spec: ModelSpec, settings: Settings, fusion: str) -> ModelSpec:
    """Defaults are written out, so that a saved model does not depend on those of a later release."""
    own_parameters = list(inspect.signature(FUSIONS[fusion]).parameters.values())[3:]
    defaults = {p.name: p.default for p in own_parameters if isinstance(p.default, int | float | str)}
    tiny = TINY_PERCEIVER if (settings.preset, fusion) == ("tiny", "perceiver") else {}
    return replace(
        spec, fusion=fusion, fusion_options=defaults | tiny | settings.fusion_options.get(fusion, {})
    )


def _matching_hidden_dim(converter: ModelSpec, perceiver: ModelSpec) -> int:
    """The width of the converter's MLP at which it has as many parameters as the perceiver."""
    target = build_fusion(perceiver).count_parameters()
    one, two = (
        build_fusion(replace(converter, fusion_options={"hidden_dim": width})).count_parameters()
        for width in (1, 2)
    )
    exact = 1 + (target - one) / (two - one)
    multiple = 32 if exact > 320 else 1  # Kernels like round sizes, and this stays within 5%.
    return max(round(exact / multiple) * multiple, 1)
