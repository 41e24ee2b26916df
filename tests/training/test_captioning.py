import pytest
import torch
from torch.testing import assert_close

import modalign
from modalign import ModalignError
from modalign.training.captioning import Captioning
from modalign.training.loop import fit
from modalign.training.metrics_log import MetricsLog
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.benches import bench_for


def test_a_frozen_language_model_is_not_changed_by_training(quick, tmp_path):
    bench = bench_for(quick, objective="caption", language_model=str(tiny_checkpoint("llama")))
    model = bench.new_model(bench.spec("converter", 4), seed=0)
    before = {name: weight.clone() for name, weight in model.language_model.state_dict().items()}
    objective = Captioning(model, bench.corpus("train"), bench.corpus("val"))
    history = fit(objective, bench.recipe(), 0, tmp_path, "", MetricsLog(tmp_path / "log", False))
    assert history.curve[-1]["validation"] < history.curve[0]["validation"]
    assert_close(model.language_model.state_dict(), before, rtol=0, atol=0)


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
        **media, max_new_tokens=8
    )


@pytest.mark.parametrize(
    ("prompt", "cause"), [("<audio> says", "placeholder"), ("<image>" + " z" * 9000, "too long")]
)
def test_a_prompt_that_does_not_fit_is_refused(caption_model, scenes, prompt, cause):
    with pytest.raises(ModalignError, match=cause):
        modalign.load(caption_model).caption(next(scenes.rglob("*.png")), prompt=prompt)


def test_captions_can_start_from_a_retrieval_model(quick, retrieval_model, tmp_path):
    settings = {**quick, "objective": "caption", "init_from": retrieval_model, "learning_rate": 1e-12}
    model = modalign.train(**settings, out=tmp_path / "heir")
    assert torch.allclose(
        model.alignment.fusion.latents, modalign.load(retrieval_model).alignment.fusion.latents
    )
    with pytest.raises(ModalignError, match="Cannot start from"):
        modalign.train(**settings, fusion="converter", out=tmp_path / "stranger")
