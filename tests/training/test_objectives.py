import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from modalign.training import corpus as corpus_module
from modalign.training.contrastive import Contrastive, contrastive_loss
from modalign.training.embedding import embed_items
from modalign.training.loop import compute_gradients, rate_factor
from tests.training.benches import bench_for, gradients_of


def test_with_one_caption_an_item_the_loss_is_symmetric_cross_entropy():
    logits, labels = torch.randn(6, 6), torch.arange(6)
    expected = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    assert_close(contrastive_loss(logits, torch.stack([labels, labels], 1)), expected)


def test_captions_of_one_item_and_items_of_one_caption_are_not_negatives():
    links = torch.tensor([[0, 0], [0, 1], [1, 2], [2, 2]])
    logits = torch.full((3, 3), -50.0)
    logits[links[:, 0], links[:, 1]] = torch.tensor([50.0, 10.0, 30.0, 0.0])
    assert contrastive_loss(logits, links) < 1e-6


def test_a_batch_with_no_negative_has_no_loss_and_a_finite_gradient():
    logits = torch.randn(3, 1, requires_grad=True)
    loss = contrastive_loss(logits, torch.tensor([[0, 0], [1, 0], [2, 0]]))
    loss.backward()
    assert loss == 0 and logits.grad.isfinite().all()


def test_a_shared_caption_stands_once(quick):
    bench = bench_for(quick)
    items = [replace(item, captions=("same", f"own {row}")) for row, item in enumerate(bench.pairs.items[:3])]
    corpus = corpus_module.Corpus.encode(items, bench.encoders)
    texts, links = corpus.texts_of(torch.tensor([2, 0]))
    pairs = {(row, corpus.texts[texts[column]]) for row, column in links.tolist()}
    assert len(texts) == 3 and pairs == {(0, "same"), (1, "same"), (0, "own 2"), (1, "own 0")}


def test_gradient_caching_equals_the_full_batch_and_keeps_less(quick, monkeypatch):
    bench = bench_for(quick)
    model = bench.new_model(bench.spec("perceiver", 4), seed=0)
    objective = Contrastive(model, bench.corpus("train"), bench.corpus("val"))

    def step():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss = compute_gradients(objective, torch.arange(32), 0)
        return loss, gradients_of(objective), sum(kept)

    whole = step()
    monkeypatch.setattr(corpus_module, "CPU_CHUNK_TOKENS", 120)
    chunked = step()
    assert_close(chunked[:2], whole[:2], atol=1e-5, rtol=1e-4)
    assert chunked[2] < whole[2] / 10


def test_items_may_lack_a_medium(quick):
    bench = bench_for(quick)
    whole = bench.pairs.split("train")[:9]
    kept = [("image",), ("audio",), ("image", "audio")] * 3
    items = [
        replace(item, media={m: item.media[m] for m in media})
        for item, media in zip(whole, kept, strict=True)
    ]
    model = bench.new_model(bench.spec("converter", 4), seed=0)
    partial, full = (corpus_module.Corpus.encode(each, bench.encoders) for each in (items, whole))
    got, every = (embed_items(model, each, torch.arange(9), model.spec.views) for each in (partial, full))
    assert_close(got[:3, 0], torch.stack([every[0, 1], every[1, 2], every[2, 0]]))
    assert not got[0, 2].any() and not got[1, 1].any()
    assert math.isfinite(compute_gradients(Contrastive(model, partial, partial), torch.arange(9), 0))


def test_the_rate_warms_up_and_then_decays():
    rates = [rate_factor(step, 100) for step in range(100)]
    assert rates[:10] == sorted(rates[:10]) and rates[10:] == sorted(rates[10:], reverse=True)
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((0.1, 1, 0), abs=0.03)


def test_the_logit_scale_is_clamped(quick):
    bench = bench_for(quick)
    alignment = bench.new_model(bench.spec("pool", 1), seed=0).retrieval
    alignment.log_scale.data.fill_(20)
    assert alignment.logit_scale == 100


def test_copies_of_a_picture_are_not_each_others_negatives(quick):
    bench = bench_for(quick)
    model, train = bench.new_model(bench.spec("perceiver", 4), seed=0), bench.corpus("train")
    first, second = train.items[:2]
    copy = replace(second, media={**second.media, "image": first.media["image"]})
    corpus = type(train).encode([first, copy], bench.encoders)
    distinct, links = corpus.without_copies("image", torch.arange(2), corpus.links)
    assert distinct.tolist() == [True, False] and links.tolist() == [
        [0, text] for text in range(len(corpus.texts))
    ]
    assert corpus.without_copies(model.spec.views[0], torch.arange(2), corpus.links)[0].all()
    assert Contrastive(model, corpus, corpus).loss(torch.arange(2), 0).isfinite()
