"""Canonical correlation analysis: a linear alignment in closed form. It is a control, and a teacher."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from modalign.evaluation import rank_embeddings
from modalign.features.dataset import FeatureDataset, modalities_of
from modalign.models.embedder import INITIAL_NORM
from modalign.models.model import RetrievalModel
from modalign.training.objective import fit_summary_norms, summaries_of

RIDGES = (0.1, 0.3, 1.0, 3.0)
TEXT_RIDGE_SHARE = 0.3
CORRELATION_POWERS = (0.5, 1.0, 2.0)
ITEMS_PER_BLOCK = 2048


@torch.no_grad()
def fit_cca(model: RetrievalModel, train: FeatureDataset, validation: FeatureDataset) -> None:
    """Set the model's shortcuts. Validation picks the ridge, and how much strong directions count."""
    fit_summary_norms(model.network.summary_norms, model, train)
    media_moment, text_moment, cross_moment = _second_moments(model, train)
    media_spread, media_axes = torch.linalg.eigh(media_moment)
    text_spread, text_axes = torch.linalg.eigh(text_moment)
    rotated = media_axes.T @ cross_moment @ text_axes
    media, texts, positives = _standard_summaries(model, validation, torch.arange(len(validation)))
    width = model.spec.embedding_dim

    candidates = []
    for ridge in RIDGES:
        media_whitening = (media_spread.clamp(min=0) + ridge).rsqrt()[:, None]
        text_whitening = (text_spread.clamp(min=0) + TEXT_RIDGE_SHARE * ridge).rsqrt()[:, None]
        left, correlations, right = torch.linalg.svd(media_whitening * rotated * text_whitening.T, False)
        directions = (
            media_axes @ (media_whitening * left[:, :width]),
            text_axes @ (text_whitening * right[:width].T),
        )
        for power in CORRELATION_POWERS:
            media_map, text_map = (side * correlations[:width] ** power for side in directions)
            vectors = F.normalize(media @ media_map, dim=-1), F.normalize(texts @ text_map, dim=-1)
            candidates.append((rank_embeddings(*vectors, positives).mean_recall, media_map, text_map))
    _, media_map, text_map = max(candidates, key=lambda candidate: candidate[0])

    media_maps = _to_initial_norm(media_map, media_moment).split(
        [2 * w for w in model.spec.media_dims.values()]
    )
    maps = {
        **dict(zip(model.spec.media, media_maps, strict=True)),
        "text": _to_initial_norm(text_map, text_moment),
    }
    for modality, weight in maps.items():
        padded = F.pad(weight, (0, width - weight.shape[1]))
        model.network.shortcuts[modality].get_parameter("weight").copy_(padded.T)


def _second_moments(model: RetrievalModel, dataset: FeatureDataset) -> tuple[Tensor, Tensor, Tensor]:
    """Means of media·mediaᵀ, text·textᵀ and media·textᵀ, over items and modality sets, a block at a time."""
    widths = [2 * width for width in model.spec.media_dims.values()]
    totals: list[Tensor] = []
    for items in torch.arange(len(dataset)).split(ITEMS_PER_BLOCK):
        media, texts, positives = _standard_summaries(model, dataset, items)
        rows, columns = positives.to(model.device).T
        share = (1 / rows.bincount()[rows])[:, None]  # An item counts once, however many captions it has.
        weighted = texts[columns] * share.sqrt()
        mean_text = texts.new_zeros(len(items), texts.shape[1]).index_put_(
            (rows,), texts[columns] * share, accumulate=True
        )
        shown = torch.cat(
            [media * _channels(model, modality_set, widths) for modality_set in model.spec.modality_sets]
        )
        repeats = len(model.spec.modality_sets)
        block = [
            shown.T @ shown / repeats,
            weighted.T @ weighted,
            shown.T @ mean_text.repeat(repeats, 1) / repeats,
        ]
        totals = [total + part for total, part in itertools.zip_longest(totals, block, fillvalue=0)]  # type: ignore[misc]
    media_moment, text_moment, cross_moment = (total / len(dataset) for total in totals)
    return media_moment, text_moment, cross_moment


def _channels(model: RetrievalModel, modality_set: str, widths: list[int]) -> Tensor:
    shown = [modality in modalities_of(modality_set, model.spec.media) for modality in model.spec.media]
    return torch.tensor(shown).repeat_interleave(torch.tensor(widths)).to(model.device)


def _standard_summaries(
    model: RetrievalModel, dataset: FeatureDataset, items: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The items' summaries side by side (zero for an absent modality), their texts', and positives."""
    norms = model.network.summary_norms
    blocks = []
    for modality, width in model.spec.media_dims.items():
        block = torch.zeros(len(items), 2 * width, device=model.device)
        if (present := dataset.has(modality)[items]).any():
            block[present] = norms[modality](summaries_of(model, dataset, modality, items[present]))
        blocks.append(block)
    texts, positives = dataset.texts_of(items)
    return torch.cat(blocks, 1), norms["text"](summaries_of(model, dataset, "text", texts)), positives


def _to_initial_norm(projection: Tensor, moment: Tensor) -> Tensor:
    mean_square = (projection * (moment @ projection)).sum()
    return projection * INITIAL_NORM / mean_square.clamp(min=1e-12).sqrt()
