"""Recall, caption scores and their intervals: pure functions of scores and labels."""

from modalign.evaluation.answers import answer_accuracy, word_error_rate
from modalign.evaluation.captions import CaptionScores, caption_scores
from modalign.evaluation.ranking import hubness, rank_embeddings, rank_scores, retrieval_metrics
from modalign.evaluation.recall import RECALL_AT, Ranks, chance_recall
from modalign.evaluation.statistics import Estimate, Statistic, difference, estimate, ratio_statistic

__all__ = [
    "RECALL_AT",
    "CaptionScores",
    "Estimate",
    "Ranks",
    "Statistic",
    "answer_accuracy",
    "caption_scores",
    "chance_recall",
    "difference",
    "estimate",
    "hubness",
    "rank_embeddings",
    "rank_scores",
    "ratio_statistic",
    "retrieval_metrics",
    "word_error_rate",
]
