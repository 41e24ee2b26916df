import copy

import pytest
import torch
from torch.testing import assert_close

from modalign.language import Turn, llama, runner

IMAGE = ["image"]


def loss_and_gradients(model, loss_function, prefix, captions):
    losses, _ = loss_function(prefix, IMAGE, captions)
    learning = [prefix.values, *(weight for weight in model.parameters() if weight.requires_grad)]
    gradients = torch.autograd.grad(losses @ torch.arange(1.0, len(losses) + 1).to(losses), learning)
    return losses, gradients[0], torch.cat([gradient.flatten() for gradient in gradients[1:]])


def assert_equals_plain(model, prefix, captions, tolerance=1e-4):
    fast = loss_and_gradients(model, model.caption_loss, prefix, captions)
    plain = loss_and_gradients(model, model.plain_caption_loss, prefix, captions)
    for ours, reference in zip(fast, plain, strict=True):
        assert (ours - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize("targets", ["attention", "all-linear"])
@pytest.mark.parametrize("kind", ["llama", "biased", "qk-normed"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_our_forward_pass_equals_transformers_with_peft(
    adapted_model, ragged_prefix, captions, monkeypatch, kind, targets, dtype, tolerance, device
):
    model = adapted_model(kind, dtype, lora_targets=targets).to(device).train()
    monkeypatch.delattr(runner, "packed_loss")
    assert_equals_plain(model, ragged_prefix(model), captions, tolerance)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "capped"])
def test_other_models_have_the_plain_adapter_gradients(adapted_model, ragged_prefix, captions, kind, device):
    model = adapted_model(kind, lora_targets="all-linear").to(device)
    assert_equals_plain(model, ragged_prefix(model), captions)


def test_our_forward_pass_needs_no_onednn(adapted_model, ragged_prefix, captions, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.delattr(runner, "packed_loss")
    model = adapted_model("biased")
    assert_equals_plain(model, ragged_prefix(model), captions)


def test_a_model_first_used_for_inference_can_train(adapted_model, ragged_prefix, captions, device):
    model = adapted_model("qk-normed").to(device)
    prefix = ragged_prefix(model)
    with torch.inference_mode():
        written = model.generate(prefix, IMAGE, max_new_tokens=2)
    assert model.generate(prefix, IMAGE, max_new_tokens=2) == written
    assert_equals_plain(model, prefix, captions)


def test_questions_on_one_picture_read_it_once_and_get_their_own_answers(
    adapted_model, ragged_prefix, monkeypatch, device
):
    model = adapted_model("llama").to(device)
    prefix, questions = ragged_prefix(model), ("the dog", "the red cat on a square", "the dog", "left")
    chats = [[Turn("user", [0, question])] for question in questions] + [[Turn("user", [1, "the dog"])]]
    alone = [model.reply(prefix, [chat], 2, 5)[0] for chat in chats]
    counts, forward = [], llama.Llama.forward
    monkeypatch.setattr(
        llama.Llama, "forward", lambda self, x, *rest: counts.append(len(x)) or forward(self, x, *rest)
    )
    assert model.reply(prefix, chats, 2, 5) == alone and len(set(alone)) > 1
    assert counts[0] < 0.7 * model.embed_conversations(prefix, chats)["attention_mask"].sum()


def test_a_used_model_can_be_copied(adapted_model, ragged_prefix, captions):
    model = adapted_model("llama")
    prefix = ragged_prefix(model)
    model.caption_loss(prefix, IMAGE, captions)
    assert_equals_plain(copy.deepcopy(model), prefix, captions)


def test_the_copied_weights_follow_the_model(adapted_model, ragged_prefix, captions):
    model = adapted_model("llama")
    prefix = ragged_prefix(model)
    model.caption_loss(prefix, IMAGE, captions)
    model.model.model.layers[0].mlp.up_proj.weight.mul_(2)
    assert_equals_plain(model, prefix, captions)
    model.model.model.norm.requires_grad_()
    assert_equals_plain(model, prefix, captions)
    model.model.model.norm.requires_grad_(False)
    model.model.model.layers[1].self_attn.q_proj.set_scale("default", 3)
    assert_equals_plain(model, prefix, captions)
    model.model.model.layers[1].self_attn.q_proj.set_scale("default", 1)
    model.model.model.layers[0].self_attn.v_proj.enable_adapters(False)
    assert_equals_plain(model, prefix, captions)


def test_adapter_dropout_has_the_right_mean_and_gradient(adapted_model, device):
    model = adapted_model("llama", lora_dropout=0.25).to(device)
    layer = model.model.model.layers[0].self_attn.o_proj
    x = torch.randn(1, model.width, device=device).repeat(4_000, 1).requires_grad_()
    expected, frozen = layer(x[:1]), layer.base_layer(x[:1])
    model.train()
    (projection,) = llama.Projections([[layer]], None, model.adapters).for_training()
    dropped = projection(x)
    assert (dropped.mean(0) - expected).norm() < 0.05 * (expected - frozen).norm()
    # The map is linear in x, and its adapter in each factor, so each gradient gives the value back.
    weights = torch.randn_like(dropped)
    down = layer.lora_A["default"].weight
    x_gradient, down_gradient = torch.autograd.grad((dropped * weights).sum(), [x, down])
    assert_close((x_gradient * x).sum(), (dropped * weights).sum(), rtol=1e-3, atol=1e-2)
    assert_close((down_gradient * down).sum(), ((dropped - frozen) * weights).sum(), rtol=1e-3, atol=1e-2)
