from dataclasses import replace

import pytest
import torch

import modalign
from modalign.encoders import Tokens
from modalign.models import scoring
from modalign.models.scoring import Embedded
from modalign.models.spec import Scoring

POSITIVES = torch.stack([torch.arange(60) // 2, torch.arange(60)], 1)


@pytest.fixture(params=["retrieval_model", "converter_model"])
def model(request):
    loaded = modalign.load(request.getfixturevalue(request.param))
    loaded.spec = replace(loaded.spec, scoring=Scoring("reranked", 0.5, 2.0))
    return loaded


def embedded(lengths):
    vectors = torch.nn.functional.normalize(torch.randn(len(lengths), 64))
    return Embedded(vectors, [torch.randn(length, 128) / 11 for length in lengths])


def test_reranked_ranks_equal_a_brute_force_count(model):
    media, texts = embedded([16] * 30), embedded(torch.randint(1, 9, (60,)).tolist())
    ranks = scoring.rank(model, media, texts, POSITIVES, "image", "reranked")
    corrected = texts.vectors @ media.vectors.T - scoring.correction(model, media.vectors, "text")
    for text, scores in enumerate(corrected):
        order = scores.argsort(descending=True).tolist()
        top = order[: scoring.RERANK_DEPTH]
        head = {
            item: model.network.reranker(media.tokens[item][None], Tokens.pad([texts.tokens[text]])).detach()
            for item in top
        }
        order[: len(top)] = sorted(top, key=lambda item: -float(scores[item] + 2.0 * head[item]))
        assert ranks.to_media[text] == order.index(text // 2) + 1


@pytest.mark.parametrize("rule", ["corrected", "reranked"])
def test_no_rule_looks_at_another_test_query(model, rule):
    media, texts, others = embedded([16] * 30), embedded([5] * 60), embedded([7] * 60)
    changed = Embedded(
        torch.cat([texts.vectors[:9], others.vectors[9:]]), texts.tokens[:9] + others.tokens[9:]
    )
    before, after = (scoring.rank(model, media, side, POSITIVES, "image", rule) for side in (texts, changed))
    assert torch.equal(before.to_media[:9], after.to_media[:9])
