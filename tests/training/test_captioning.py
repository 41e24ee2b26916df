import gc
import json
import re
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import modalign
from modalign import ModalignError
from modalign.features import dataset as dataset_module
from modalign.language import LanguageModel, llama, runner
from modalign.training import captioning, loop
from modalign.training.consensus import consensus_shares, resample
from modalign.training.loop import Loop
from modalign.training.recipe import RECIPES
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import (
    before_stage,
    dataset_of,
    experiment_for,
    frozen_towers,
    interrupt_at,
    one_step,
)


@pytest.fixture(scope="module")
def pretrained(quick):
    return {
        **quick,
        **frozen_towers(),
        "objective": "caption",
        "language_model": str(tiny_checkpoint("llama")),
    }


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setitem(RECIPES, "words", replace(RECIPES["words"], epochs=8, step_range=(1, 8)))


def test_a_frozen_language_model_is_not_changed_by_training(pretrained, tmp_path):
    model, stage = before_stage(experiment_for(pretrained, lora_rank=0), "converter")
    before = {name: weight.clone() for name, weight in model.language_model.state_dict().items()}
    history = Loop(model, 64, 0, tmp_path).run(stage)
    assert history.curve[-1]["validation"] < history.curve[0]["validation"]
    assert_close(model.language_model.state_dict(), before, rtol=0, atol=0)


def test_the_warm_up_learns_words_with_no_pass_through_the_language_model(pretrained, tmp_path):
    model, stage = before_stage(experiment_for(pretrained), name="words")
    model.language_model.model.register_forward_pre_hook(lambda *_: pytest.fail("It ran."))
    history = Loop(model, 64, 0, tmp_path).run(stage)
    assert history.curve[-1]["validation"] < history.curve[0]["validation"]


def test_accumulated_gradients_equal_those_of_one_pass(pretrained, monkeypatch):
    model, stage = before_stage(experiment_for(pretrained))
    whole = one_step(model, stage, torch.arange(11))
    monkeypatch.setitem(dataset_module.CAPTIONED_PER_PASS, "cpu", 3)
    assert len(list(stage.batches(torch.arange(11), 0))) == 4
    assert_close(one_step(model, stage, torch.arange(11)), whole, atol=1e-5, rtol=1e-4)


def test_a_large_model_gets_the_same_gradients_from_short_passes_that_run_twice(pretrained, monkeypatch):
    whole = one_step(*before_stage(experiment_for(pretrained)), torch.arange(11))
    monkeypatch.setattr(runner, "MAX_WEIGHT_BYTES", 0)
    monkeypatch.setattr(llama, "MAX_WEIGHT_BYTES", 0)
    monkeypatch.setattr(captioning, "LARGE_MODEL_PASS_TOKENS", 60)
    model, stage = before_stage(experiment_for(pretrained))
    assert_close(one_step(model, stage, torch.arange(11)), whole, atol=1e-5, rtol=1e-3)
    calls = []
    model.language_model.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    one_step(model, stage, torch.arange(11))
    assert len(calls) == 2 * len(list(stage.batches(torch.arange(11), 0))) > 2


def test_a_long_stage_tells_its_time_and_memory(pretrained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "LONG_STAGE_SECONDS", 0)
    monkeypatch.setattr(loop, "STEPS_BEFORE_FORECAST", 2)
    model, stage = before_stage(experiment_for(pretrained), name="words")
    Loop(model, 64, 0, tmp_path).run(stage)
    assert re.search(r"expect about \d+ minutes, and \d+\.\d GB of cpu memory", capsys.readouterr().err)


def test_a_comparison_holds_one_adapted_language_model_at_a_time(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_WEIGHT_BYTES", 0)
    monkeypatch.setattr(llama, "MAX_WEIGHT_BYTES", 0)
    built, alive, build = [], [], LanguageModel.__init__

    def counted(self, model, *arguments, **options):
        alive.append(sum(earlier() is not None for earlier in built))
        built.append(weakref.ref(model.get_input_embeddings().weight))
        build(self, model, *arguments, **options)

    monkeypatch.setattr(LanguageModel, "__init__", counted)
    gc.disable()  # A card's memory cannot wait for a collection that may never come.
    try:
        modalign.compare(**pretrained | {"epochs": 1}, seeds=1, beams=1, word_warm_up=False, out=tmp_path)
    finally:
        gc.enable()
    assert len(alive) > 2 and not any(alive)


@pytest.fixture(scope="module")
def adapted(pretrained, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RECIPES, "words", replace(RECIPES["words"], epochs=8, step_range=(1, 8)))
        return modalign.train(**pretrained, out=tmp_path_factory.mktemp("adapted"))


def test_adapters_are_trained_by_default_and_load_with_peft_alone(adapted, scenes):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    inputs = adapted.prompt_inputs(image=sorted(scenes.rglob("*.png"))[:2])
    base = AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama"))
    ours, plain = adapted.language_model.model(**inputs).logits, base(**inputs).logits
    assert not torch.allclose(ours, plain, atol=1e-4)
    assert_close(PeftModel.from_pretrained(base, adapted.folder)(**inputs).logits, ours, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("stage", ["words", "captioning"])
def test_a_run_resumes_inside_either_stage(pretrained, adapted, stage, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, stage, step=3)
        modalign.train(**pretrained, out=tmp_path)
    modalign.train(**pretrained, out=tmp_path)
    assert f"checkpoint-{stage}" in capsys.readouterr().err
    for name in ("model.safetensors", "adapter_model.safetensors"):
        assert (tmp_path / name).read_bytes() == (adapted.folder / name).read_bytes()


def test_continuing_from_a_caption_model_begins_at_its_loss(pretrained, adapted, tmp_path):
    modalign.train(**pretrained, init_from=adapted.folder, seed=1, out=tmp_path / "more")
    before, after = (
        json.loads((run / "training.json").read_text()) for run in (adapted.folder, tmp_path / "more")
    )
    assert after["curve"][0]["validation"] == pytest.approx(before["validation"])
    with pytest.raises(ModalignError, match="no place for its trained language weights"):
        modalign.train(**pretrained, init_from=adapted.folder, lora_rank=0, out=tmp_path / "frozen")


def test_a_caption_is_the_same_alone_and_in_a_padded_batch(caption_model, scenes):
    model = modalign.load(caption_model, precision="float32")
    files = [*sorted(scenes.rglob("*.wav"))[:4], *sorted(scenes.rglob("*.png"))[:2]]
    assert model.caption(files) == [model.caption(file)[0] for file in files]
    assert model.caption([]) == []


def test_the_prefix_suits_the_users_own_generate(caption_model, scenes):
    model = modalign.load(caption_model, precision="float32", device="cpu")
    media = {"image": sorted(scenes.rglob("*.png"))[:2], "audio": sorted(scenes.rglob("*.wav"))[:2]}
    language = model.language_model
    prefix = model.tokens(**media).values
    assert prefix.shape == (2, 4, language.width)
    assert prefix.square().mean().sqrt().item() == pytest.approx(language.embedding_scale, rel=0.1)
    ids = language.model.generate(**model.prompt_inputs(**media), max_new_tokens=8)
    assert [language.tokenizer.decode(row) for row in ids.tolist()] == model.caption(
        **media, max_new_tokens=8, beams=1
    )


@pytest.mark.parametrize(
    ("prompt", "cause"), [("<audio> says", "placeholder"), ("<image>" + " z" * 9000, "too long")]
)
def test_a_prompt_that_does_not_fit_is_refused(caption_model, scenes, prompt, cause):
    with pytest.raises(ModalignError, match=cause):
        modalign.load(caption_model).caption(next(scenes.rglob("*.png")), prompt=prompt)


def test_captions_can_start_from_a_retrieval_model(quick, retrieval_model, tmp_path):
    settings = {**quick, "objective": "caption", "init_from": retrieval_model, "learning_rate": 1e-12}
    model = modalign.train(**settings, out=tmp_path / "target")
    assert torch.allclose(model.network.fusion.latents, modalign.load(retrieval_model).network.fusion.latents)
    with pytest.raises(ModalignError, match="Cannot start from"):
        modalign.train(**settings, fusion="converter", out=tmp_path / "stranger")


DOGS = ("a dog runs in the snow", "a dog runs in deep snow", "my holiday last winter")
CATS = ("a cat on a mat", "some cat")


def test_captions_that_agree_get_the_larger_shares():
    dogs, cats = consensus_shares([DOGS, CATS], 3)
    assert dogs.sum() == pytest.approx(1) and min(dogs[:2]) > 0.4
    assert cats is None  # Of two captions, each agrees with the other equally.
    assert consensus_shares([DOGS, CATS], 0) == [None, None]


def test_captions_with_nothing_in_common_are_each_drawn_once():
    captions = ("dog", "snow", "running", "")
    (shares,) = consensus_shares([captions], 3)
    assert all(resample(captions, shares, offset) == captions for offset in (0.0, 0.3, 0.99))


@given(st.lists(st.floats(0.01, 1), min_size=3, max_size=3))
def test_a_caption_is_drawn_as_often_as_its_share(weights):
    shares = np.array(weights) / sum(weights)
    drawn = Counter(caption for step in range(200) for caption in resample(DOGS, shares, step / 200))
    assert [drawn[caption] / 600 for caption in DOGS] == pytest.approx(shares, abs=0.01)


def test_a_step_takes_each_items_own_captions_by_their_shares(pretrained):
    experiment = experiment_for(pretrained)
    items = [
        replace(item, captions=(*DOGS[:2], f"number {n}"))
        for n, item in enumerate(experiment.pairs.split("train")[:4])
    ]
    items[2] = replace(items[2], captions=CATS)
    _, stage = before_stage(experiment, train=dataset_of(experiment, items))
    chosen = torch.tensor([2, 0, 3])
    for batch in stage.batches(chosen, 0):
        for item, captions in zip(chosen[batch.media.places], batch.captions, strict=True):
            assert set(captions) == set(CATS if item == 2 else DOGS[:2])
