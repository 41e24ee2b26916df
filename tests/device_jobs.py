"""Each job of the product on the device that TEST_DEVICE names. `tests/test_devices.py` runs this file."""

import os
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import modalign
from modalign.datasets import generate_scenes
from modalign.training.loop import Gradients
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import before_stage, experiment_for, frozen_towers, interrupt_at

DEVICE = os.environ["TEST_DEVICE"]
if DEVICE == "mock":
    from tests import mock_accelerator


@pytest.fixture(params=["scratch", "pretrained"])
def settings(request, quick, tmp_path):
    towers = {**frozen_towers(), "language_model": str(tiny_checkpoint("llama"))}
    own = {"epochs": 1, "precision": "auto", "device": DEVICE, "out": tmp_path / "run"}
    return {**quick, **own, **(towers if request.param == "pretrained" else {})}


def on_both(folder):
    return [modalign.load(folder, device=device, precision="float32") for device in (DEVICE, "cpu")]


def pictures(scenes):
    return sorted(scenes.rglob("*.png"))[:3]


def test_the_device_refuses_a_cpu_tensor():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def test_retrieval(settings, scenes, tmp_path):
    modalign.compare(**settings, seeds=1, rerank=True)
    models = on_both(settings["out"] / "perceiver")
    assert next(models[0].network.parameters()).device.type == DEVICE
    assert_close(*(model.encode_image(pictures(scenes)).cpu() for model in models), atol=2e-2, rtol=0)
    index = modalign.index(models[0], scenes / "images", tmp_path / "index")
    assert len(index.search("red", 3, rule="reranked")) == 3


@contextmanager
def forbidding_waits():
    if DEVICE == "mock":
        mock_accelerator.waits.clear()
        yield
        assert mock_accelerator.waits == []
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("objective", ["retrieval", "caption", "answer"])
@pytest.mark.parametrize("fusion", ["converter", "perceiver"])
def test_a_step_never_waits_for_the_device(quick, tmp_path, objective, fusion):
    settings = {**quick, **frozen_towers(), "language_model": str(tiny_checkpoint("llama")), "device": DEVICE}
    if objective == "answer":
        settings["data"] = generate_scenes(tmp_path / "data", "scenes-questions", train=16, val=4, test=4)
    gradients = Gradients(*before_stage(experiment_for(settings, objective=objective), fusion))
    gradients.compute(torch.arange(8), 0)  # The first step probes the language model.
    with forbidding_waits():
        loss = gradients.compute(torch.arange(8, 16), 1)
    assert loss.item() > 0


def test_reads_and_plain_copies_count_as_waits():
    ones = torch.ones(2, device=DEVICE)
    uploads = (lambda: torch.tensor([1], device=DEVICE), lambda: torch.ones(2).to(DEVICE), lambda: ones[[0]])
    for wait in (ones.tolist, ones.cpu, ones.sum().item, lambda: ones[ones > 0], *uploads):
        with pytest.raises((AssertionError, RuntimeError)), forbidding_waits():
            wait()


def test_captions_with_a_resume(settings, scenes, monkeypatch):
    settings |= {"objective": "caption", "fusion": "perceiver", "epochs": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, "captioning", 3)
        modalign.train(**settings)
    models = on_both(modalign.train(**settings).folder)
    assert_close(*(model.tokens(image=pictures(scenes)).values.cpu() for model in models), atol=2e-2, rtol=0)
    for beams in (1, 3):
        assert len(models[0].caption(pictures(scenes), beams=beams)) == 3


def test_answers(settings, tmp_path):
    data = generate_scenes(tmp_path / "data", "scenes-questions", train=16, val=4, test=4)
    results = modalign.compare(**settings | {"data": data}, seeds=1, word_warm_up=False)
    assert set(results["methods"]) == {"converter", "perceiver", "blind"}
    model, _ = on_both(settings["out"] / "converter")
    assert isinstance(model.ask("What colour?", image=pictures(data)[:2]), str)
