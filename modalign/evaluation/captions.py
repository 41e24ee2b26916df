"""CIDEr-D and corpus BLEU-4, as the COCO caption benchmark computes them, times 100."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modalign.errors import ModalignError
from modalign.evaluation.statistics import Statistic, ratio_statistic
from modalign.evaluation.words import caption_words

ORDERS = 4
CIDER_SCALE = 10  # Part of CIDEr-D's definition, before the customary factor of 100.
CIDER_LENGTH_SIGMA = 6.0

type Ngram = tuple[str, ...]
type Ngrams = list[Counter[Ngram]]  # A caption's counts of 1-grams to 4-grams.


@dataclass(frozen=True)
class CaptionScores:
    cider_statistic: Statistic
    bleu4_statistic: Statistic

    @property
    def cider(self) -> float:
        return self.cider_statistic.value

    @property
    def bleu4(self) -> float:
        return self.bleu4_statistic.value


def caption_scores(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> CaptionScores:
    """Score one caption per item against that item's reference captions."""
    if isinstance(candidates, str) or len(candidates) != len(references) or len(references) == 0:
        raise ModalignError("Give a list of captions and, for each of them, a list of reference captions.")
    for index, captions in enumerate(references):
        if isinstance(captions, str) or len(captions) == 0:
            raise ModalignError(f"The references of item {index} must be a list of at least one caption.")
    written = [_ngrams(caption) for caption in candidates]
    wanted = [[_ngrams(caption) for caption in captions] for captions in references]

    items_with = Counter(
        ngram
        for captions in wanted
        for ngram in {n for caption in captions for order in caption for n in order}
    )
    rarity = {ngram: math.log(len(wanted) / count) for ngram, count in items_with.items()}
    pairs = list(zip(written, wanted, strict=True))
    ciders = [_cider(candidate, captions, rarity, math.log(len(wanted))) for candidate, captions in pairs]
    counts = np.array([_bleu_counts(candidate, captions) for candidate, captions in pairs], dtype=float)
    return CaptionScores(
        ratio_statistic(ciders, np.ones(len(ciders))), Statistic(counts, _bleu, ceiling=100.0)
    )


class CaptionAgreement:
    """How well captions agree with each other, by CIDEr-D's measure without its clipping."""

    def __init__(self, captions: Sequence[str]) -> None:
        from scipy.sparse import csr_array

        counted = [_ngrams(caption) for caption in captions]
        captions_with = Counter(ngram for caption in counted for order in caption for ngram in order)
        column = {ngram: index for index, ngram in enumerate(captions_with)}
        rows, columns, weights = [], [], []
        for row, caption in enumerate(counted):
            for order in caption:
                tf_idf = [
                    count * math.log(len(counted) / captions_with[ngram]) for ngram, count in order.items()
                ]
                norm = math.hypot(*tf_idf) or 1.0
                rows += [row] * len(order)
                columns += [column[ngram] for ngram in order]
                weights += [weight / norm for weight in tf_idf]
        self.vectors = csr_array(
            (weights, (rows, columns)), shape=(len(counted), len(column)), dtype=np.float32
        )
        self.lengths = np.array([caption[0].total() for caption in counted], np.float32)

    def among(self, members: np.ndarray) -> np.ndarray:
        """[n, n] for the captions with these numbers, and 0 for each with itself."""
        vectors, lengths = self.vectors[members], self.lengths[members]
        damping = np.exp(-((lengths[:, None] - lengths) ** 2) / (2 * CIDER_LENGTH_SIGMA**2))
        np.fill_diagonal(damping, 0)
        return (vectors @ vectors.T).toarray() * damping / ORDERS


def _ngrams(caption: str) -> Ngrams:
    words = caption_words(caption)
    return [
        Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))
        for n in range(1, ORDERS + 1)
    ]


def _cider(candidate: Ngrams, references: list[Ngrams], rarity: dict[Ngram, float], unseen: float) -> float:
    """The mean clipped cosine of tf-idf vectors, damped by the gap in length."""

    def weigh(counts: Counter[Ngram]) -> dict[Ngram, float]:
        return {ngram: count * rarity.get(ngram, unseen) for ngram, count in counts.items()}

    vectors = [weigh(counts) for counts in candidate]
    total = 0.0
    for reference in references:
        gap = candidate[0].total() - reference[0].total()
        damping = math.exp(-(gap**2) / (2 * CIDER_LENGTH_SIGMA**2))
        for ours, theirs in zip(vectors, map(weigh, reference), strict=True):
            overlap = sum(
                min(ours[ngram], weight) * weight for ngram, weight in theirs.items() if ngram in ours
            )
            if overlap:
                total += damping * overlap / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))
    return 100 * CIDER_SCALE * total / (ORDERS * len(references))


def _bleu_counts(candidate: Ngrams, references: list[Ngrams]) -> list[int]:
    """Matched n-grams by order, written n-grams by order, and the closest reference's length."""
    matched = [
        sum(
            min(count, max(reference[order][ngram] for reference in references))
            for ngram, count in ours.items()
        )
        for order, ours in enumerate(candidate)
    ]
    written = [counts.total() for counts in candidate]
    lengths = sorted(reference[0].total() for reference in references)  # The shorter wins a tie.
    return [*matched, *written, min(lengths, key=lambda length: abs(length - written[0]))]


def _bleu(totals: np.ndarray) -> np.ndarray:
    matched, written, wanted_length = (
        totals[..., :ORDERS],
        totals[..., ORDERS:-1].clip(min=1),
        totals[..., -1],
    )
    brevity = np.exp((1 - wanted_length / written[..., 0]).clip(max=0))
    return 100 * brevity * (matched / written).prod(axis=-1) ** (1 / ORDERS)
