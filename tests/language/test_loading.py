import json

import pytest
import safetensors.torch
import torch
import transformers

from modalign.encoders import Tokens
from modalign.errors import ModalignError
from modalign.language import load_language_model
from tests.tiny_checkpoints import tiny_checkpoint

IMAGE = ["image"]


def train_steps(model, prefix, captions, steps):
    optimizer = torch.optim.AdamW([prefix.values, *model.train().parameters()], lr=1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        model.caption_loss(prefix, IMAGE, captions)[0].sum().backward()
        optimizer.step()


def test_a_pretrained_model_stays_frozen(language_model, ragged_prefix, captions):
    model = language_model("gpt2")
    before = {name: value.clone() for name, value in model.state_dict().items()}
    train_steps(model, ragged_prefix(model), captions, steps=1)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not model.trainable and not any(module.training for module in model.modules())


def test_scratch_learns_and_is_rebuilt_from_settings_and_weights(ragged_prefix, captions):
    captions = [texts[:1] for texts in captions]
    expected = [text for (text,) in captions]
    model = load_language_model("scratch", captions=expected)
    prefix = ragged_prefix(model)
    train_steps(model, prefix, captions, steps=30)

    rebuilt = load_language_model("scratch", settings=json.loads(json.dumps(model.settings())))
    rebuilt.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert rebuilt.generate(prefix, IMAGE) == expected
    assert rebuilt.embedding_scale == model.embedding_scale


def test_scratch_has_the_same_weight_gradients_packed_and_under_autocast(ragged_prefix, captions):
    model = load_language_model("scratch", captions=captions[0])
    prefix = ragged_prefix(model)

    def gradient(loss_function):
        loss = loss_function(prefix, IMAGE, captions)[0].sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    plain = gradient(model.plain_caption_loss)
    narrow = gradient(torch.autocast("cpu", dtype=torch.bfloat16)(model.caption_loss))
    assert (gradient(model.caption_loss) - plain).norm() < 1e-4 * plain.norm()
    assert (narrow - plain).norm() < 0.05 * plain.norm()


def test_pretrained_settings_name_the_same_model(language_model):
    model = language_model("llama")
    rebuilt = load_language_model(model.settings()["name"], settings=json.loads(json.dumps(model.settings())))
    torch.testing.assert_close(rebuilt.state_dict(), model.state_dict())


def test_embedding_scale_includes_the_layers_own_factor(language_model):
    assert language_model("llama").embedding_scale == pytest.approx(0.2, rel=0.05)
    assert language_model("capped").embedding_scale == pytest.approx(0.2 * 32**0.5, rel=0.05)


@pytest.mark.parametrize("settings", [None, {}, {"tokenizer": "{"}, {"tokenizer": 3}, {"name": ["gpt2"]}])
def test_missing_or_damaged_settings_are_a_clear_error(settings):
    with pytest.raises(ModalignError):
        load_language_model("scratch", settings=settings)


def test_a_model_that_is_loaded_already_writes_as_its_folder_does():
    folder = tiny_checkpoint("llama")
    own = transformers.AutoModelForCausalLM.from_pretrained(folder)
    given = load_language_model(
        own, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), lora_rank=2
    )
    prefix = Tokens.unmasked(torch.randn(2, 3, given.width))
    assert given.generate(prefix, ["image"]) == load_language_model(str(folder)).generate(prefix, ["image"])
    assert all(weight.requires_grad and "lora" not in name for name, weight in own.named_parameters())
