"""Self-attention on three words, small enough to check by hand."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from modalign.encoders import attention

EMBEDDINGS = {"The": [1.0, 0.0, 1.0, 0.0], "cat": [0.0, 1.0, 0.0, 1.0], "sat": [1.0, 1.0, 1.0, 1.0]}
SENTENCES = ("The cat sat", "The cat")


@dataclass(frozen=True)
class WorkedSentence:
    words: list[str]
    embeddings: Tensor  # [N, D]
    scores: Tensor  # [N, N]
    weights: Tensor  # [N, N]
    outputs: Tensor  # [N, D]


def work_through(sentence: str) -> WorkedSentence:
    words = sentence.split()
    embeddings = torch.tensor([EMBEDDINGS[word] for word in words])
    scores = embeddings @ embeddings.T / math.sqrt(embeddings.shape[1])  # `attention` keeps these to itself.
    outputs, weights = attention(embeddings, embeddings, embeddings)
    return WorkedSentence(words, embeddings, scores, weights, outputs)
