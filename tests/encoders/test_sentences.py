"""Checkpoints in sentence-transformers' layout, against the pooling written out for one text at a time."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.testing import assert_close

from modalign.encoders import check_encoder, load_encoder
from modalign.encoders.loading import describe_encoder, version_1_options
from modalign.errors import ModalignError
from tests.encoders.samples import SAMPLES, tiny_encoder
from tests.tiny_checkpoints import tiny_checkpoint

TEXTS = SAMPLES["text"]
POOLINGS = {
    "cls": lambda words: words[0],
    "mean": lambda words: words.mean(0),
    "max": lambda words: words.amax(0),
    "lasttoken": lambda words: words[-1],
    "mean_sqrt_len_tokens": lambda words: words.sum(0) / len(words) ** 0.5,
    "weightedmean": lambda words: F.normalize(torch.arange(1.0, len(words) + 1), p=1, dim=0) @ words,
}
WEIGHT, BIAS = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)) / 4, torch.linspace(0, 1, 8)


def sentence_checkpoint(folder, pooling, after=(), **settings):
    shutil.copytree(tiny_checkpoint("sentence-transformers"), folder, dirs_exist_ok=True)
    configs = {
        "Pooling": {"word_embedding_dimension": 32, **pooling},
        "Dense": {
            "in_features": 32,
            "out_features": 8,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    modules = []
    for place, kind in enumerate(["Transformer", "Pooling", *after]):
        path = f"{place}_{kind}" if place else ""
        modules.append({"name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if kind in configs:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(configs[kind]))
        if kind == "Dense":
            save_file({"linear.weight": WEIGHT, "linear.bias": BIAS}, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def load(folder, **options):
    return load_encoder(folder, precision="float32", **options)


def words_of(prefix=""):
    return tiny_encoder("sentence-transformers", "text").encode([prefix + text for text in TEXTS]).rows()


@pytest.mark.parametrize("mode", POOLINGS)
def test_each_pooling_and_only_mean_and_cls_leave_the_tokens_alone(mode, tmp_path):
    encoder = load(sentence_checkpoint(tmp_path, {"pooling_mode": mode}, ["Normalize"]))
    expected = torch.stack([POOLINGS[mode](words) for words in words_of()])
    assert_close(encoder.sentence_embedding(TEXTS), F.normalize(expected))
    leads = mode not in ("mean", "cls")
    assert_close([row[leads:] for row in encoder.encode(TEXTS).rows()], words_of())
    assert ("head" in encoder.cache_identity()) == leads
    check_encoder(encoder, TEXTS)


def test_several_poolings_lie_side_by_side(tmp_path):
    encoder = load(
        sentence_checkpoint(tmp_path, {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True})
    )
    expected = torch.stack([torch.cat([words[0], words.mean(0)]) for words in words_of()])
    assert_close(encoder.encode(TEXTS).values[:, 0], expected)


def test_a_dense_layer_sets_the_width_and_version_1_ignores_it(tmp_path):
    folder = sentence_checkpoint(
        tmp_path, {}, ["Dense"], prompts={"query": "red "}, default_prompt_name="query"
    )
    encoder = load(folder)
    expected = (torch.stack([words.mean(0) for words in words_of("red ")]) @ WEIGHT.T + BIAS).tanh()
    assert_close(encoder.sentence_embedding(encoder.encode(TEXTS)), expected)
    assert encoder.width == 8 and not encoder.trainable and encoder.sentence_embedding([]).shape == (0, 8)
    assert_close(load(folder, **version_1_options("text", str(folder))).encode(TEXTS).rows(), words_of())


def test_a_prompt_can_be_left_out_of_the_pooling(tmp_path):
    folder = sentence_checkpoint(tmp_path, {"include_prompt": False}, prompts={"query": "the red "})
    expected = torch.stack([words[3:].mean(0) for words in words_of("the red ")])
    assert_close(load(folder, prompt_name="query").sentence_embedding(TEXTS), expected)
    assert_close(load(folder).encode(TEXTS).rows(), words_of())
    with pytest.raises(ModalignError, match=r"no prompt 'passage', but \['query'\]"):
        load(folder, prompt_name="passage")


def test_a_prefix_is_saved_exported_and_keys_the_cache(tmp_path):
    encoder = tiny_encoder("sentence-transformers", "text", prefix="query: ")
    assert_close(encoder.encode(TEXTS).rows(), words_of("query: "))
    kept = [
        encoder.cache_identity(),
        encoder.save_preprocessing(tmp_path),
        describe_encoder(encoder, "", {}).options,
    ]
    assert [each["prefix"] for each in kept] == ["query: "] * 3


def test_a_module_that_we_cannot_follow_or_find_is_named(tmp_path):
    with pytest.raises(ModalignError, match="cannot follow: LSTM"):
        load(sentence_checkpoint(tmp_path / "a", {}, ["LSTM"]))
    shutil.rmtree(sentence_checkpoint(tmp_path / "b", {}) / "1_Pooling")
    with pytest.raises(ModalignError, match="lacks 1_Pooling"):
        load(tmp_path / "b", sentence_modules=True)


def test_without_its_pooling_file_a_checkpoint_gives_tokens_but_no_guessed_embedding(tmp_path):
    assert load(sentence_checkpoint(tmp_path, {"pooling_mode": "max"})).settings() == {
        "sentence_modules": True
    }
    shutil.rmtree(tmp_path / "1_Pooling")
    encoder = load(tmp_path)
    assert_close(encoder.encode(TEXTS).rows(), words_of())
    assert encoder.settings() == {"sentence_modules": False}
    with pytest.raises(ModalignError, match="pooling is unknown: .* lacks 1_Pooling"):
        encoder.sentence_embedding(TEXTS)
