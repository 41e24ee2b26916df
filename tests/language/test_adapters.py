import json

import peft
import pytest
import torch
from torch.testing import assert_close

from modalign.errors import ModalignError
from modalign.language import load_language_model
from modalign.models.weights import own_state

IMAGE = ["image"]
KINDS = ["llama", "gpt2", "t5"]


@pytest.mark.parametrize(
    ("kind", "targets", "layers"),
    [
        ("llama", "attention", 8),
        ("llama", "all-linear", 14),
        ("gpt2", "attention", 4),
        ("gpt2", "all-linear", 8),
        ("t5", "attention", 12),
    ],
)
def test_only_the_adapters_learn_and_are_stored(
    adapted_model, ragged_prefix, captions, kind, targets, layers
):
    model = adapted_model(kind, torch.bfloat16, lora_targets=targets)
    learning = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert len(learning) == 2 * layers and all("lora_" in name for name in learning)
    assert own_state(model).keys() == learning.keys() and not model.trainable
    model.caption_loss(ragged_prefix(model), IMAGE, captions)[0].sum().backward()
    assert all(weight.dtype == torch.float32 and weight.grad.any() for weight in learning.values())


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_begin_as_the_identity_and_can_begin_again(
    language_model, adapted_model, ragged_prefix, captions, kind
):
    model, new = adapted_model(kind), adapted_model(kind, trained=False)
    batch = ragged_prefix(model), IMAGE, captions
    frozen = language_model(kind).caption_loss(*batch)
    assert_close(new.caption_loss(*batch), frozen)
    assert not torch.allclose(model.caption_loss(*batch)[0], frozen[0])
    torch.manual_seed(0)
    model.adapters.reset()
    assert_close(own_state(model), own_state(new), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_saved_adapters_load_here_and_with_peft_alone(adapted_model, ragged_prefix, tmp_path, kind):
    model = adapted_model(kind, lora_targets="all-linear")
    model.save_adapters(tmp_path / "first")
    rebuilt = load_language_model("", settings=json.loads(json.dumps(model.settings())))
    rebuilt.load_adapters(tmp_path / "first")
    rebuilt.save_adapters(tmp_path / "second")
    first, second = ({f.name: f.read_bytes() for f in (tmp_path / x).iterdir()} for x in ("first", "second"))
    assert first == second and len(first) == 2

    base = type(model.model).from_pretrained(model.settings()["name"], attn_implementation="eager")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "first")
    inputs = model.embed_prompt(ragged_prefix(model), IMAGE)
    if model.encoder_decoder:
        inputs["decoder_input_ids"] = torch.ones(5, 2, dtype=torch.long)
    assert_close(theirs(**inputs).logits, model.model(**inputs).logits)


@pytest.mark.parametrize("other", [{"lora_rank": 2}, {"lora_targets": "all-linear"}, None])
def test_other_adapters_are_refused_and_change_nothing(adapted_model, tmp_path, other):
    if other:
        adapted_model("llama", **other).save_adapters(tmp_path)
    model = adapted_model("llama", trained=False)
    before = {name: weight.clone() for name, weight in own_state(model).items()}
    with pytest.raises(ModalignError, match="do not fit" if other else "missing"):
        model.load_adapters(tmp_path)
    assert_close(own_state(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_only_the_adapters_dropout_follows_the_mode(adapted_model, ragged_prefix, captions, capsys, kind):
    def repeats(model):
        prefix = ragged_prefix(model)
        return torch.equal(*(model.caption_loss(prefix, IMAGE, captions)[0] for _ in range(2)))

    assert repeats(adapted_model(kind).train())
    model = adapted_model(kind, lora_dropout=0.5)
    assert not repeats(model.train()) and repeats(model.eval())
    assert "slower" not in capsys.readouterr().err


@pytest.mark.parametrize("lora", [{"lora_rank": -1}, {"lora_targets": "mlp"}, {"lora_dropout": 1}])
def test_bad_adapter_settings_are_named(adapted_model, lora):
    with pytest.raises(ModalignError, match=next(iter(lora))):
        adapted_model("llama", **lora)


def test_scratch_and_old_settings_have_no_adapters(language_model):
    assert load_language_model("scratch", captions=["a dog"], lora_rank=4).adapters is None
    assert load_language_model("", settings=language_model("llama").settings(), lora_rank=4).adapters is None
