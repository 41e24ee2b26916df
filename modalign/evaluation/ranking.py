"""From scores or embeddings to the rank of each query's best right answer, by counting."""

from collections.abc import Iterable, Iterator

import torch

from modalign.errors import ModalignError
from modalign.evaluation.arrays import Array, as_matrix, as_positive_pairs, as_tensor
from modalign.evaluation.recall import Ranks

# A block of scores fits the processor's cache; an accelerator prefers few, large launches.
CPU_BLOCK_SCORES = 2**18
ACCELERATOR_BLOCK_SCORES = 2**25
# A matrix product needs many more rows than that to reach its peak. This is 128 MB.
PRODUCT_SCORES = 2**25


def retrieval_metrics(
    scores: Array, relevance: Array, modality: str = "image"
) -> dict[str, dict[str, float]]:
    """R@1, R@5, R@10 and median rank in both directions, from scores [items, captions].

    `relevance` gives each caption's item index, or is a boolean matrix of the scores' shape.
    """
    scores = as_matrix(scores, "The scores")
    relevance = as_tensor(relevance, "The relevance")
    if relevance.shape == scores.shape:
        positives = relevance.nonzero()
    elif relevance.shape == scores.shape[1:] and relevance.dtype != torch.bool:
        positives = torch.stack([relevance.cpu(), torch.arange(len(relevance))], dim=1)
    else:
        raise ModalignError(
            f"The scores are [items, captions] = {list(scores.shape)}, so the relevance must be one item "
            f"index per caption or a boolean matrix of that shape, but its shape is {list(relevance.shape)}."
        )
    return rank_scores(scores, positives).metrics(modality)


def rank_scores(scores: Array, links: Array) -> Ranks:
    """Rank by scores [items, texts]. `links` [P, 2] are the positive (item, text) pairs."""
    scores = as_matrix(scores, "The scores")
    positives = as_positive_pairs(links, (scores.shape[0], scores.shape[1]))
    return Ranks(_rank_queries([scores], positives), _rank_queries([scores.T], positives.flip(1)), positives)


def rank_embeddings(
    media: Array, texts: Array, links: Array, media_bias: Array | None = None, text_bias: Array | None = None
) -> Ranks:
    """Rank by the dot products of media [I, d] and texts [T, d], without holding them all.

    `links` [P, 2] are the positive (item, text) pairs. A bias, [I] or [T], is subtracted from the scores
    when its side is the gallery.
    """
    media, texts = _embeddings(media, texts)
    positives = as_positive_pairs(links, (len(media), len(texts)))
    to_text = _rank_queries(_gallery_scores(media, texts, text_bias), positives)
    to_media = _rank_queries(_gallery_scores(texts, media, media_bias), positives.flip(1))
    return Ranks(to_text, to_media, positives)


def hubness(gallery: Array, training_queries: Array, neighbours: int = 16) -> torch.Tensor:
    """Each gallery entry's mean score with its nearest training queries: [G, d], [Q, d] -> [G]."""
    if neighbours < 1:
        raise ModalignError(f"neighbours must be at least 1, not {neighbours}.")
    gallery, queries = _embeddings(gallery, training_queries)
    nearest = min(neighbours, len(queries))
    means = torch.cat([scores.topk(nearest).values.mean(1) for scores in _products(gallery, queries)])
    return means[_first_copies(gallery)]


def _rank_queries(score_rows: Iterable[torch.Tensor], positives: torch.Tensor) -> torch.Tensor:
    """1 + the wrong answers that score at least as high as the best right one, for each query.

    `score_rows` are consecutive slices of a [queries, gallery] matrix; `positives` are (query, answer).
    """
    queries, answers = positives[positives[:, 0].argsort()].T
    first_pair = [0, *queries.bincount().cumsum(0).tolist()]
    ranks = torch.empty(len(first_pair) - 1, dtype=torch.long)
    start = 0
    for rows in score_rows:
        budget = CPU_BLOCK_SCORES if rows.is_cpu else ACCELERATOR_BLOCK_SCORES
        for block in rows.split(max(1, budget // rows.shape[1])):
            block = block.float()
            if block.max().isnan():
                raise ModalignError("The scores hold NaN, so they have no order. Did training diverge?")
            stop = start + len(block)
            inside = slice(first_pair[start], first_pair[stop])
            row, column = (queries[inside] - start).to(block.device), answers[inside].to(block.device)
            best = block.new_full((len(block),), -torch.inf).scatter_reduce_(
                0, row, block[row, column], "amax"
            )
            # Flags as floats: comparing into and summing booleans is several times slower.
            ahead = torch.ge(block, best[:, None], out=torch.empty_like(block))
            ahead[row, column] = 0
            ranks[start:stop] = ahead.sum(1).long() + 1
            start = stop
    return ranks


def _embeddings(first: Array, second: Array) -> tuple[torch.Tensor, torch.Tensor]:
    first = as_matrix(first, "The embeddings").float()
    second = as_matrix(second, "The embeddings").to(first)
    if first.shape[1] != second.shape[1]:
        raise ModalignError(
            f"Embeddings of widths {first.shape[1]} and {second.shape[1]} cannot be compared."
        )
    if not (first.isfinite().all() and second.isfinite().all()):
        raise ModalignError("The embeddings hold NaN or infinity. Did training diverge?")
    return first, second


def _products(queries: torch.Tensor, gallery: torch.Tensor) -> Iterator[torch.Tensor]:
    """Consecutive slices of queries @ gallery.T. Each overwrites the one before."""
    chunks = queries.split(max(1, PRODUCT_SCORES // len(gallery)))
    buffer = queries.new_empty(len(chunks[0]), len(gallery))
    for chunk in chunks:
        yield torch.mm(chunk, gallery.T, out=buffer[: len(chunk)])  # `out` also keeps autocast away.


def _gallery_scores(
    queries: torch.Tensor, gallery: torch.Tensor, bias: Array | None
) -> Iterator[torch.Tensor]:
    if bias is not None:
        bias = as_tensor(bias, "The bias").to(gallery)
        if bias.shape != gallery.shape[:1]:
            raise ModalignError(f"The bias must have shape [{len(gallery)}], not {list(bias.shape)}.")
    first = _first_copies(gallery)
    repeats = (first != torch.arange(len(first), device=first.device)).nonzero()[:, 0]
    for scores in _products(queries, gallery):
        scores[:, repeats] = scores[:, first[repeats]]
        yield scores if bias is None else scores.sub_(bias)


def _first_copies(embeddings: torch.Tensor) -> torch.Tensor:
    """For each row, the index of the first row equal to it.

    A matrix product rounds by position, so equal rows tie exactly only if they share one result.
    """
    groups = embeddings.unique(dim=0, return_inverse=True)[1]
    positions = torch.arange(len(groups), device=groups.device)
    return positions.scatter_reduce(0, groups, positions, "amin", include_self=False)[groups]
