"""Recall from scores, and from embeddings."""

from collections.abc import Iterator
from typing import Any

import torch
from clip_benchmark.metrics.zeroshot_retrieval import batchify, recall_at_k

from modalign.evaluation import RECALL_AT, retrieval_metrics
from scripts.benchmark.commands import python
from scripts.benchmark.inputs import Setup
from scripts.benchmark.timing import OURS, Row

LARGE = """
import torch
from modalign.evaluation import rank_embeddings
media = torch.nn.functional.normalize(torch.randn(100_000, 256))
texts = torch.nn.functional.normalize(media + 0.2 * torch.randn(100_000, 256))
print(f"{rank_embeddings(media, texts, torch.arange(100_000)[:, None].repeat(1, 2)).mean_recall:.1f}")
"""


def recall(setup: Setup) -> Iterator[Row]:
    owners = torch.arange(25_000) // 5
    scores = torch.randn(5_000, 25_000)
    scores[owners, torch.arange(25_000)] += 3

    def ours() -> list[float]:
        return [side[f"R@{k}"] for side in retrieval_metrics(scores, owners).values() for k in RECALL_AT]

    def peer() -> list[float]:
        right = owners == torch.arange(5_000)[:, None]
        return [
            100 * (batchify(recall_at_k, *side, 64, "cpu", k=k) > 0).float().mean().item()
            for side in ((scores, right), (scores.T, right.T))
            for k in RECALL_AT
        ]

    def gap(results: dict[str, Any]) -> str:
        gaps = torch.tensor(results[OURS]) - torch.tensor(results["clip_benchmark"])
        return f"largest gap in R@K {gaps.abs().max():.4f}"

    yield Row("Recall for 5,000 x 25,000", ours, {"clip_benchmark": peer}, gap)


def large_recall(setup: Setup) -> Iterator[Row]:
    yield Row(
        "Recall for 100,000 x 100,000 embeddings, in a process of its own",
        lambda: python("-c", LARGE),
        {},
        lambda results: f"mean recall {results[OURS].strip()}",
    )
