"""Embedding a corpus's items and texts, in chunks, for training and for scoring alike."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from modalign.models.model import Model
from modalign.models.scoring import Embedded
from modalign.models.spec import media_of_view
from modalign.training.corpus import Corpus


def embed_items(model: Model, corpus: Corpus, items: Tensor, views: Sequence[str]) -> Tensor:
    """[items, views, E]; zero where an item lacks the view's medium."""

    def embed(members: Tensor, modalities: tuple[str, ...]) -> Tensor:
        wanted = [media_of_view(view, modalities) for view in views]
        batch = corpus.batch(model, [name for name in modalities if any(name in w for w in wanted)], members)
        vectors: dict[tuple[str, ...], Tensor] = {
            (): torch.zeros(len(members), model.spec.embedding_dim, device=model.device)
        }
        for media in wanted:
            if media not in vectors:
                vectors[media] = model.retrieval({name: batch[name] for name in media})
        return torch.stack([vectors[media] for media in wanted], 1)

    groups = list(corpus.groups(items, model.device))
    jobs = [(places, partial(embed, items[places], modalities)) for places, modalities in groups]
    return _assemble(
        jobs, model.device, any(model.encoder(modality).trainable for modality in model.spec.media)
    )


def embed_texts(model: Model, corpus: Corpus, texts: Tensor) -> Tensor:
    """[texts, E]."""

    def embed(members: Tensor) -> Tensor:
        return model.retrieval.embed_text(corpus.summaries_of(model, "text", members))

    if "text" in corpus.summaries:
        return torch.cat([embed(members) for members in texts.split(8192)])
    jobs = [
        (places, partial(embed, texts[places])) for places in corpus.chunks(["text"], texts, model.device)
    ]
    return _assemble(jobs, model.device, model.encoder("text").trainable)


def _assemble(
    jobs: Sequence[tuple[Tensor, Callable[[], Tensor]]], device: torch.device, through_encoder: bool
) -> Tensor:
    """Run each chunk, and put the results in order.

    This is also gradient caching: with a trainable encoder and several chunks, only embeddings are
    kept, and each chunk runs again when its gradient is known. Memory then does not grow with the batch.
    """
    recompute = through_encoder and len(jobs) > 1 and torch.is_grad_enabled()
    # The unused tensor tells `checkpoint` which GPU's random state to restore for dropout.
    marker = torch.empty(0, device=device)
    parts = [
        checkpoint(lambda _, run=run: run(), marker, use_reentrant=False) if recompute else run()
        for _, run in jobs
    ]
    return torch.cat(parts)[torch.cat([places for places, _ in jobs]).argsort()]


@torch.no_grad()
def embed_view(
    model: Model, corpus: Corpus, view: str, with_tokens: bool = False
) -> tuple[Embedded, Embedded, Tensor]:
    """The distinct items that have `view`, their distinct texts, and the links between the two."""
    items = corpus.members(view)
    texts, links = corpus.texts_of(items)
    distinct, links = corpus.without_copies(view, items, links)
    items, links = items[distinct], torch.stack([distinct.cumsum(0)[links[:, 0]] - 1, links[:, 1]], 1)
    media = Embedded(embed_items(model, corpus, items, [view])[:, 0].cpu())
    captions = Embedded(embed_texts(model, corpus, texts).cpu())
    if with_tokens:
        media = media._replace(tokens=[row.cpu() for row in media_tokens(model, corpus, items, view)])
        captions = captions._replace(tokens=[row.cpu() for row in word_tokens(model, corpus, texts)])
    return media, captions, links


def media_tokens(model: Model, corpus: Corpus, items: Tensor, view: str) -> list[Tensor]:
    """Each item's tokens for the re-ranker."""
    groups = [(places, media_of_view(view, media)) for places, media in corpus.groups(items, model.device)]
    return _projected(model, corpus, items, groups)


def word_tokens(model: Model, corpus: Corpus, texts: Tensor) -> list[Tensor]:
    """Each text's tokens for the re-ranker."""
    chunks = corpus.chunks(["text"], texts, model.device)
    return _projected(model, corpus, texts, [(places, ("text",)) for places in chunks])


def _projected(
    model: Model, corpus: Corpus, members: Tensor, groups: Sequence[tuple[Tensor, tuple[str, ...]]]
) -> list[Tensor]:
    assert model.reranker is not None
    rows: dict[int, Tensor] = {}
    for places, modalities in groups:
        with torch.no_grad():
            batch = corpus.batch(model, modalities, members[places])
        projected = model.reranker.project({name: encoded.tokens for name, encoded in batch.items()})
        rows.update(zip(places.tolist(), projected.rows(), strict=True))
    return [rows[place] for place in range(len(members))]
