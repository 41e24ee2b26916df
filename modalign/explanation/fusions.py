"""What one model's fusion module does with one item."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modalign.explanation.canvases import Canvas, canvas_of
from modalign.explanation.matches import Matches, match_words, one_hot, regions_of
from modalign.fusion import Converter, Perceiver
from modalign.models.model import Model, RetrievalModel, TextModel

NOUNS = {"image": "picture", "audio": "sound"}


@dataclass
class FusionView:
    """`kind` says what there is to show. N counts the tokens of all canvases, end to end."""

    kind: str
    canvases: list[Canvas] = field(default_factory=list)
    attention: list[Tensor] = field(default_factory=list)  # A perceiver's: [K, N] for each layer
    regions: Tensor | None = None  # A converter's: [K, N]
    matches: list[Matches] = field(default_factory=list)
    nearest_words: list[list[str]] = field(default_factory=list)  # A caption model's, for each token


def view_fusion(model: Model, item: Mapping[str, Any], text: str | None) -> FusionView:
    """`item` is one raw input for each modality."""
    fusion = model.network.fusion
    if model.spec.token_rate:
        return FusionView("rate")
    if not isinstance(fusion, Perceiver | Converter):
        return FusionView("closed-form" if fusion is None else "other")
    (batch,) = model.map_inputs(
        {modality: [raw] for modality, raw in item.items()}, lambda encoded: [encoded]
    )
    media = {modality: batch[modality] for modality in model.spec.media if modality in batch}
    drawn = [canvas_of(model.encoder(name), item[name], encoded.tokens) for name, encoded in media.items()]
    canvases = [canvas for canvas in drawn if canvas]
    if len(canvases) < len(drawn):
        return FusionView("no-grid")

    if isinstance(fusion, Perceiver):
        _, maps = fusion.attend(model.network.standardise(media))
        # Where the perceiver reads a pooled grid, each cell's weight is shared among its patches.
        cells = [fusion.condense(name, one_hot(encoded.tokens)).values[0] for name, encoded in media.items()]
        attention = [weights[0].mean(0).cpu() @ torch.block_diag(*cells) for weights in maps]
        view = FusionView("perceiver", canvases, attention=attention)
    else:
        view = FusionView("converter", canvases, regions=regions_of(fusion, media))
        if text and isinstance(model, RetrievalModel):
            view.matches = match_words(model, fusion, media, text)
    if isinstance(model, TextModel):
        view.nearest_words = model.language_model.nearest_words(model.network.output_tokens(media).values[0])
    return view


def shares(canvases: Sequence[Canvas], weights: Tensor) -> dict[str, float]:
    """How weights [N] divide among the canvases, and the class tokens that lie on none."""
    parts = weights.split([canvas.token_count for canvas in canvases])
    drawn = {
        NOUNS[canvas.modality]: float(part[canvas.cells].sum())
        for canvas, part in zip(canvases, parts, strict=True)
    }
    if any(canvas.cells.numel() < canvas.token_count for canvas in canvases):
        drawn["class token"] = max(float(weights.sum()) - sum(drawn.values()), 0.0)
    return drawn
