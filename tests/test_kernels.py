import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modalign.kernels import MIN_ROWS, OneDnnLinear, OneDnnLinearGelu, accelerate

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")

INPUTS = {
    "rows": lambda: torch.randn(MIN_ROWS, 24),
    "batch": lambda: torch.randn(3, 40, 24),
    "strided": lambda: torch.randn(3, 24, 40).mT,
    "expanded": lambda: torch.randn(1, 40, 24).expand(3, -1, -1),
}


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
    accelerate(fast)
    assert_close(fast.state_dict(), plain.state_dict())
    assert_close(fast(inputs), plain(inputs))


@pytest.mark.parametrize("layout", INPUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_the_fused_gelu_equals_the_separate_one(layout, dtype, tolerance, with_gradient):
    plain, fused = nn.Linear(24, 10, dtype=dtype), OneDnnLinearGelu(24, 10, dtype=dtype).requires_grad_(False)
    fused.load_state_dict(plain.state_dict())
    inputs = INPUTS[layout]().to(dtype).requires_grad_(with_gradient)
    actual = fused(inputs)
    assert actual.requires_grad == with_gradient
    assert_close(actual, nn.functional.gelu(plain(inputs), approximate="tanh"), atol=tolerance, rtol=0)
