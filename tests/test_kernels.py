import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from modalign import kernels
from modalign.kernels import MIN_ROWS, OneDnnLinear, accelerate
from tests.tiny_checkpoints import tiny_config

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")

INPUTS = {
    "rows": lambda: torch.randn(MIN_ROWS, 24),
    "batch": lambda: torch.randn(3, 40, 24),
    "strided": lambda: torch.randn(3, 24, 40).mT,
    "expanded": lambda: torch.randn(1, 40, 24).expand(3, -1, -1),
}


@pytest.fixture(autouse=True)
def onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda dtype: True)


def pair(bias=True):
    plain, fast = nn.Linear(24, 10, bias), OneDnnLinear(24, 10, bias)
    fast.load_state_dict(plain.state_dict())
    return plain, fast


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layout", INPUTS)
def test_a_frozen_layer_equals_the_plain_one_with_gradients(layout, bias):
    plain, fast = pair(bias)
    inputs = INPUTS[layout]().requires_grad_()
    actual, expected = fast.requires_grad_(False)(inputs), plain(inputs)
    assert "FrozenProduct" in actual.grad_fn.name()
    assert_close(actual, expected)
    # The second has zero strides, as the gradient of a sum does.
    for direction in (torch.randn_like(actual), torch.ones(()).expand_as(actual)):
        assert_close(*(torch.autograd.grad(out, inputs, direction, True) for out in (actual, expected)))


def test_a_trainable_layer_gets_its_gradients():
    inputs = INPUTS["batch"]()
    assert_close(*(torch.autograd.grad(layer(inputs).sum(), list(layer.parameters())) for layer in pair()))


def test_autocast_is_honoured():
    with torch.autocast("cpu", torch.bfloat16):
        assert pair()[1].requires_grad_(False)(INPUTS["batch"]()).dtype == torch.bfloat16


def test_accelerating_keeps_weights_names_and_results():
    plain = nn.Sequential(nn.Linear(24, 10), nn.GELU(), nn.Linear(10, 5)).requires_grad_(False)
    fast, inputs = copy.deepcopy(plain), INPUTS["batch"]()
    accelerate(fast, lambda: [fast(inputs[:1, :2])])
    assert_close(fast.state_dict(), plain.state_dict())
    assert_close(fast(inputs), plain(inputs))


@pytest.mark.parametrize("layout", INPUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("with_gradient", [False, True])
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_the_fused_gelu_equals_the_separate_one(layout, dtype, tolerance, with_gradient, form):
    plain, fused = nn.Linear(24, 10, dtype=dtype), OneDnnLinear(24, 10, dtype=dtype).requires_grad_(False)
    fused.gelu = form
    fused.load_state_dict(plain.state_dict())
    inputs = INPUTS[layout]().to(dtype).requires_grad_(with_gradient)
    actual = fused(inputs)
    assert actual.requires_grad == with_gradient
    assert_close(actual, nn.functional.gelu(plain(inputs), approximate=form), atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(5, 2, 7, 8), (3, 2, 32, 8), (3, 8, 257, 8)])
@pytest.mark.parametrize("masked", [False, True])
def test_batched_products_equal_torchs_attention(shape, masked):
    query, key, value = torch.randn(3, *shape)
    mask = torch.randn(shape[0], 1, 1, shape[2]) if masked else None
    expected = nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
    assert_close(kernels._attend_by_batched_products(None, query, key, value, mask)[0], expected)


@pytest.fixture
def language_model():
    def build(family, **changes):
        config = tiny_config(family)
        config.update(changes)
        auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        torch.manual_seed(0)
        return getattr(transformers, auto).from_config(config).eval().requires_grad_(False)

    return build


def is_accelerated(model):
    return any(isinstance(layer, OneDnnLinear) for layer in model.modules())


def logits_and_gradient(model):
    ids = torch.arange(2 * MIN_ROWS).view(4, -1) % 50 + 4
    shift = torch.zeros(32, requires_grad=True)
    with model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: output + shift):
        logits = model(input_ids=ids).logits
    return logits, torch.autograd.grad(logits.square().mean(), shift)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("olmo", {"clip_qkv": 0.1}), ("gemma3n_text", {}), ("gemma4_text", {})],
)
def test_a_language_model_keeps_its_logits_and_gradients_even_if_it_works_in_place(
    language_model, family, changes
):
    plain, fast = language_model(family, **changes), language_model(family, **changes)
    accelerate(fast)
    assert is_accelerated(fast)
    assert_close(logits_and_gradient(fast), logits_and_gradient(plain), atol=1e-5, rtol=1e-3)


def test_a_model_with_an_encoder_proves_the_kernel_and_no_random_number_is_drawn(language_model):
    model = language_model("t5", decoder_start_token_id=0)
    before = torch.get_rng_state()
    accelerate(model)
    assert is_accelerated(model) and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (kernels, "_onednn_linear", None),
        (kernels, "_onednn_linear", lambda inputs, weight, *_: 1.1 * inputs @ weight.T),
        (kernels._FrozenProduct, "backward", lambda context, gradient: (None, None, None)),
    ],
    ids=["raises", "wrong result", "wrong gradient"],
)
def test_a_kernel_that_fails_its_trial_stands_aside(language_model, monkeypatch, owner, name, fault):
    model = language_model("llama")
    expected = logits_and_gradient(model)
    monkeypatch.setattr(owner, name, fault)
    accelerate(model)
    assert not is_accelerated(model)
    assert_close(logits_and_gradient(model), expected, atol=0, rtol=0)


def test_one_failing_path_does_not_cost_the_other(language_model, monkeypatch):
    monkeypatch.setattr(kernels, "_fused_attention_is_slow", lambda dtype: True)
    monkeypatch.setattr(kernels, "_attend_by_batched_products", None)
    model = language_model("llama")
    accelerate(model, lambda: [model(torch.tensor([[4, 5]])).logits])
    assert is_accelerated(model) and model.config._attn_implementation == "sdpa"
