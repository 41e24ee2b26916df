import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modalign.errors import ModalignError
from modalign.evaluation import hubness, rank_embeddings, rank_scores, ranking, retrieval_metrics

SCORES = [
    [0.9, 0.1, 0.8, 0.0],
    [0.2, 0.7, 0.3, 0.6],
]
OWNERS = [0, 0, 1, 1]


def brute_force(scores, relevant):
    """Sort each row, wrong answers first among equals, and find the first right one."""
    return [
        [right for _, right in sorted(zip((-row).tolist(), rights.tolist(), strict=True))].index(True) + 1
        for row, rights in zip(scores, relevant, strict=True)
    ]


def random_relevance(random, items, texts):
    relevant = random.random((items, texts)) < 0.15
    relevant[np.arange(items), random.integers(texts, size=items)] = True
    relevant[random.integers(items, size=texts), np.arange(texts)] = True
    return relevant


def diagonal(count):
    return torch.arange(count)[:, None].expand(-1, 2)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_matrix_written_by_hand(container):
    expected = {
        "audio_to_text": {"R@1": 50.0, "R@5": 100.0, "R@10": 100.0, "median_rank": 1.5},
        "text_to_audio": {"R@1": 50.0, "R@5": 100.0, "R@10": 100.0, "median_rank": 1.5},
    }
    matrix = [[True, True, False, False], [False, False, True, True]]
    assert retrieval_metrics(container(SCORES), container(OWNERS), "audio") == expected
    assert retrieval_metrics(container(SCORES), container(matrix), "audio") == expected


@pytest.mark.parametrize("score", [0.0, torch.inf, -torch.inf])
def test_a_tie_never_favours_the_right_answer(score):
    metrics = retrieval_metrics(torch.full((12, 24), score), torch.arange(24) // 2)
    assert metrics["image_to_text"] == {"R@1": 0, "R@5": 0, "R@10": 0, "median_rank": 23}
    assert metrics["text_to_image"] == {"R@1": 0, "R@5": 0, "R@10": 0, "median_rank": 12}


def test_half_precision_does_not_limit_the_count():
    metrics = retrieval_metrics(torch.zeros(2, 602, dtype=torch.bfloat16), torch.arange(602) % 2)
    assert metrics["image_to_text"]["median_rank"] == 302


def test_reversed_and_read_only_arrays_work():
    scores = np.array(SCORES)[::-1, ::-1]
    scores.flags.writeable = False
    assert retrieval_metrics(scores, np.array(OWNERS, dtype=np.uint8)) == retrieval_metrics(SCORES, OWNERS)


@given(st.integers(1, 12), st.integers(1, 20), st.integers(1, 60), st.integers(0, 2**32))
def test_ranks_equal_brute_force_at_any_block_size(items, texts, block, seed):
    random = np.random.default_rng(seed)
    # Small whole numbers give exact products and many ties.
    media, captions = random.integers(-1, 2, (items, 3)), random.integers(-1, 2, (texts, 3))
    media_bias, text_bias = random.integers(2, size=items), random.integers(2, size=texts)
    relevant = random_relevance(random, items, texts)
    positives = random.permutation(np.tile(np.argwhere(relevant), (2, 1)))
    to_text, to_media = media @ captions.T - text_bias, media @ captions.T - media_bias[:, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "CPU_BLOCK_SCORES", block)
        patch.setattr(ranking, "PRODUCT_SCORES", 3 * block)
        for ranks, by_text in (
            (rank_scores(to_text, positives), to_text.T),
            (rank_embeddings(media, captions, positives, media_bias, text_bias), to_media.T),
        ):
            assert ranks.to_text.tolist() == brute_force(to_text, relevant)
            assert ranks.to_media.tolist() == brute_force(by_text, relevant.T)


def test_identical_embeddings_tie_exactly(monkeypatch):
    monkeypatch.setattr(ranking, "PRODUCT_SCORES", 1)  # Matrix-vector kernels round most by position.
    media, texts, training = torch.randn(1, 257).repeat(37, 1), torch.randn(37, 257), torch.randn(50, 257)
    for bias in (None, hubness(media, training)):
        assert rank_embeddings(media, texts, diagonal(37), media_bias=bias).to_media.tolist() == [37] * 37


def test_autocast_does_not_change_the_ranks():
    media, texts = torch.randn(200, 8), torch.randn(200, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        inside = rank_embeddings(media, texts, diagonal(200))
    assert torch.equal(inside.to_text, rank_embeddings(media, texts, diagonal(200)).to_text)


@pytest.mark.parametrize("neighbours", [1, 4, 99])
def test_hubness_is_the_mean_of_the_top_scores(monkeypatch, neighbours):
    monkeypatch.setattr(ranking, "PRODUCT_SCORES", 70)
    gallery, queries = torch.randn(11, 5), torch.randn(20, 5)
    expected = (gallery @ queries.T).sort(descending=True).values[:, :neighbours].mean(1)
    assert torch.allclose(hubness(gallery, queries, neighbours), expected, atol=1e-6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_gives_the_same_ranks():
    media, texts = torch.randint(-2, 3, (2, 50, 4)).float()
    expected = rank_embeddings(media, texts, diagonal(50)).metrics()
    assert rank_embeddings(media.cuda(), texts.cuda(), diagonal(50).cuda()).metrics() == expected
    assert retrieval_metrics((media @ texts.T).cuda(), torch.arange(50).cuda()) == expected


@pytest.mark.parametrize(
    ("scores", "relevance", "message"),
    [
        ([[0.0, float("nan")], [0.0, 1.0]], [0, 1], "NaN"),
        (SCORES, [0, 1], "one item index per caption"),
        (SCORES, [0, 0, 1, 2], "no item 2"),
        (SCORES, [0, 0, 1, -1], "no item -1"),
        (SCORES, [0, 0, 0, 0], "item at index 1 has no right answer"),
        (SCORES, [0.0, 0.5, 1.0, 1.0], "whole numbers"),
        (SCORES, list("aabb"), "array of numbers"),
        ([[1.0, 2.0], [1.0]], [0, 1], "rectangular"),
        (np.zeros((0, 0)), [], "non-empty matrix"),
    ],
)
def test_bad_scores_or_labels_are_named(scores, relevance, message):
    with pytest.raises(ModalignError, match=message):
        retrieval_metrics(scores, relevance)


def test_bad_embeddings_are_named():
    good = torch.eye(2)
    with pytest.raises(ModalignError, match="NaN"):
        rank_embeddings(good * torch.nan, good, diagonal(2))
    with pytest.raises(ModalignError, match="widths 2 and 3"):
        rank_embeddings(good, torch.ones(2, 3), diagonal(2))
    with pytest.raises(ModalignError, match="bias"):
        rank_embeddings(good, good, diagonal(2), text_bias=torch.zeros(1))
