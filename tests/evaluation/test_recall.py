import numpy as np
import pytest
import torch

from modalign.errors import ModalignError
from modalign.evaluation import Ranks, chance_recall, estimate, rank_scores

# Items 0 and 1 share text 0; item 2 has two texts of its own.
RANKS = Ranks(
    torch.tensor([1, 4, 11]), torch.tensor([1, 7, 1]), torch.tensor([[0, 0], [1, 0], [2, 1], [2, 2]])
)


def test_mean_recall_averages_the_six_recalls():
    recalls = [direction[key] for direction in RANKS.metrics().values() for key in ("R@1", "R@5", "R@10")]
    assert RANKS.mean_recall == pytest.approx(np.mean(recalls))
    assert RANKS.mean_recall == pytest.approx(100 * (1 + 2 + 2 + 2 + 2 + 3) / 18)


@pytest.mark.parametrize("k", [1, 5, 10])
def test_a_narrowed_statistic_is_that_recall(k):
    metrics = RANKS.metrics()
    assert RANKS.statistic("to_text", k).value == pytest.approx(metrics["image_to_text"][f"R@{k}"])
    assert RANKS.statistic("to_media", k).value == pytest.approx(metrics["text_to_image"][f"R@{k}"])


def test_an_unknown_direction_is_named():
    with pytest.raises(ModalignError, match="to_media"):
        RANKS.statistic("text_to_image")


def test_an_items_captions_stay_together_and_a_shared_one_counts_once():
    assert RANKS.statistic("to_media", 1).per_item.tolist() == [[100, 1], [0, 0], [100, 2]]


def test_a_few_class_labels_give_a_wide_but_finite_interval():
    positives = torch.stack([torch.arange(300), torch.arange(300) % 2], dim=1)
    ranks = Ranks(torch.ones(300, dtype=torch.long), torch.tensor([1, 3]), positives)
    result = estimate([ranks.statistic("to_media", 1)])
    assert (result.value, result.low, result.high) == (50, 0, 100)


def test_chance_with_one_caption_each():
    assert chance_recall([[index, index] for index in range(100)]) == pytest.approx((1 + 5 + 10) / 3)
    assert chance_recall([[0, 0], [1, 1]]) == pytest.approx((50 + 100 + 100) / 3)


def test_chance_is_what_random_scores_reach():
    positives = [[text // 3, text] for text in range(60)] + [[item, 0] for item in range(1, 12)]
    reached = np.mean([rank_scores(torch.rand(20, 60), positives).mean_recall for _ in range(200)])
    assert chance_recall(positives) == pytest.approx(reached, abs=1)
