import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from modalign.features import dataset as dataset_module
from modalign.models.embedder import _max_over_tokens, contrastive_loss
from modalign.training.loop import rate_factor
from modalign.training.optimizers import orthogonalise
from tests.training.experiments import before_stage, dataset_of, experiment_for, one_step


def test_with_one_caption_an_item_the_loss_is_symmetric_cross_entropy():
    logits, labels = torch.randn(6, 6), torch.arange(6)
    expected = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
    assert_close(contrastive_loss(logits, torch.stack([labels, labels], 1)), expected)


def test_captions_of_one_item_and_items_of_one_caption_are_not_negatives():
    positives = torch.tensor([[0, 0], [0, 1], [1, 2], [2, 2]])
    logits = torch.full((3, 3), -50.0)
    logits[positives[:, 0], positives[:, 1]] = torch.tensor([50.0, 10.0, 30.0, 0.0])
    assert contrastive_loss(logits, positives) < 1e-6


def test_a_batch_with_no_negative_has_no_loss_and_a_finite_gradient():
    logits = torch.randn(3, 1, requires_grad=True)
    loss = contrastive_loss(logits, torch.tensor([[0, 0], [1, 0], [2, 0]]))
    loss.backward()
    assert loss == 0 and logits.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 7, 24), (1, 1, 3), (4, 9, 1)])
def test_the_pooled_maximum_equals_torchs_with_its_gradient(shape, dtype):
    values = torch.randn(shape, dtype=dtype, requires_grad=True)
    ours, plain = _max_over_tokens(values), values.max(1).values
    assert torch.equal(ours, plain) and torch.equal(_max_over_tokens(values.detach()), plain)
    direction = torch.randn_like(plain)
    assert torch.equal(*(torch.autograd.grad(each, values, direction)[0] for each in (ours, plain)))


def test_a_shared_caption_stands_once(quick):
    experiment = experiment_for(quick)
    items = [
        replace(item, captions=("same", f"own {row}")) for row, item in enumerate(experiment.pairs.items[:3])
    ]
    dataset = dataset_of(experiment, items)
    texts, positives = dataset.texts_of(torch.tensor([2, 0]))
    pairs = {(row, dataset.texts[texts[column]]) for row, column in positives.tolist()}
    assert len(texts) == 3 and pairs == {(0, "same"), (1, "same"), (0, "own 2"), (1, "own 0")}


def test_gradient_caching_equals_the_full_batch_and_keeps_less(quick, monkeypatch):
    experiment = experiment_for(quick)
    model, stage = before_stage(experiment)

    def step():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss, gradients = one_step(model, stage, torch.arange(32))
        return loss, gradients, sum(kept)

    whole = step()
    monkeypatch.setitem(dataset_module.CHUNK_TOKENS, "cpu", 120)
    chunked = step()
    assert_close(chunked[:2], whole[:2], atol=1e-5, rtol=1e-4)
    assert chunked[2] < whole[2] / 10


def test_items_may_lack_a_modality(quick):
    experiment = experiment_for(quick)
    whole = experiment.pairs.split("train")[:9]
    kept = [("image",), ("audio",), ("image", "audio")] * 3
    items = [
        replace(item, media={m: item.media[m] for m in media})
        for item, media in zip(whole, kept, strict=True)
    ]
    partial, full = (dataset_of(experiment, each) for each in (items, whole))
    model, stage = before_stage(experiment, "converter", train=partial)
    got, every = (
        model.network.embed_items(each.chunks(torch.arange(9)), model.spec.modality_sets)
        for each in (partial, full)
    )
    assert_close(got[:3, 0], torch.stack([every[0, 1], every[1, 2], every[2, 0]]))
    assert not got[0, 2].any() and not got[1, 1].any()
    assert math.isfinite(one_step(model, stage, torch.arange(9))[0])


def test_the_rate_warms_up_and_then_decays():
    rates = [rate_factor(step, 100) for step in range(100)]
    assert rates[:10] == sorted(rates[:10]) and rates[10:] == sorted(rates[10:], reverse=True)
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((0.1, 1, 0), abs=0.03)


def test_the_logit_scale_is_clamped(quick):
    experiment = experiment_for(quick)
    network = experiment.new_model(experiment.spec("pool", 1), seed=0).network
    network.log_scale.data.fill_(20)
    assert network.logit_scale == 100


def test_copies_of_a_picture_are_not_each_others_negatives(quick):
    experiment = experiment_for(quick)
    first, second = experiment.pairs.split("train")[:2]
    copy = replace(second, media={**second.media, "image": first.media["image"]})
    dataset = dataset_of(experiment, [first, copy])
    positives = dataset.pair_batch(torch.arange(2), ["joint", "image"]).positives
    assert positives["image"].tolist() == [[0, text] for text in range(len(dataset.texts))]
    assert positives["joint"][:, 0].unique().tolist() == [0, 1]
    assert math.isfinite(one_step(*before_stage(experiment, train=dataset), torch.arange(2))[0])


def test_an_item_with_no_positive_is_no_negative():
    logits, positives = torch.randn(4, 3), torch.tensor([[0, 0], [1, 1], [2, 2]])
    assert_close(contrastive_loss(logits, positives), contrastive_loss(logits[:3], positives))


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_keeps_the_directions_of_a_gradient_and_evens_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    in_own_axes = left.T @ orthogonalise(left * torch.logspace(0, -2, 20) @ right) @ right.T
    assert_close(in_own_axes, in_own_axes.diag().diag(), atol=1e-4, rtol=0)
    assert in_own_axes.diag().min() > 0.6 and in_own_axes.diag().max() < 1.25
