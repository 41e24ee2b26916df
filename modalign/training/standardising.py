"""The training statistics that features are standardised by."""

import torch
from torch import nn

from modalign.models.heads import Standardise
from modalign.models.model import Model
from modalign.training.corpus import Corpus

SUMMARY_SAMPLE = 8192
TOKEN_SAMPLE = 2**16


@torch.no_grad()
def fit_token_norms(norms: nn.ModuleDict, model: Model, corpus: Corpus) -> None:
    for modality, norm in _fitted(norms, model):
        mean_length = float(corpus.features[modality].lengths.float().mean())
        members = corpus.sample(modality, max(round(TOKEN_SAMPLE / mean_length), 32))
        chunks = corpus.chunks([modality], members, model.device)
        batches = (corpus.batch(model, [modality], members[chunk])[modality].tokens for chunk in chunks)
        norm.fit(torch.cat([tokens.values[tokens.mask] for tokens in batches]))


@torch.no_grad()
def fit_summary_norms(model: Model, corpus: Corpus) -> None:
    for modality, norm in _fitted(model.retrieval.summary_norms, model):
        norm.fit(corpus.summaries_of(model, modality, corpus.sample(modality, SUMMARY_SAMPLE)))


def _fitted(norms: nn.ModuleDict, model: Model) -> list[tuple[str, Standardise]]:
    """An encoder that trains from random weights soon outgrows any statistics, so it gets none."""
    return [
        (modality, norm)
        for modality, norm in norms.items()
        if isinstance(norm, Standardise)
        and (model.spec.start != "random" or not model.encoder(modality).trainable)
    ]
