import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modalign.encoders import AudioEncoder, EncoderLayer, TextEncoder, VisionEncoder, attention
from modalign.errors import ModalignError

THE, CAT, SAT = [1.0, 0, 1, 0], [0.0, 1, 0, 1], [1.0, 1, 1, 1]
PADDING = torch.arange(5) < torch.tensor([[5], [2], [4]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).tril()
MASKS = {"none": None, "padding": PADDING, "pairs": CAUSAL[None]}


@pytest.mark.parametrize(
    ("words", "cat"),
    [([THE, CAT, SAT], [0.5777, 0.8446, 0.5777, 0.8446]), ([THE, CAT], [0.2689, 0.7311, 0.2689, 0.7311])],
)
def test_the_worked_example(words, cat):
    embeddings = torch.tensor(words)
    output, weights = attention(embeddings, embeddings, embeddings)
    assert_close(output[1], torch.tensor(cat), atol=5e-5, rtol=0)
    assert_close(weights.sum(1), torch.ones(len(words)))


def test_masking_a_word_is_leaving_it_out():
    three, two = torch.tensor([THE, CAT, SAT]), torch.tensor([THE, CAT])
    output, weights = attention(three, three, three, torch.tensor([True, True, False]))
    assert_close(output[:2], attention(two, two, two)[0])
    assert not weights[:, 2].any()
    assert attention(three, three, three, torch.zeros(3, dtype=torch.bool))[0].isfinite().all()


def expect_same_with_gradients(actual, expected, actual_inputs, expected_inputs):
    direction = torch.randn_like(actual)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, actual_inputs, direction),
        torch.autograd.grad(expected, expected_inputs, direction),
    )


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_layer_equals_torchs_with_the_same_weights(norm_first, mask):
    theirs = nn.TransformerEncoderLayer(16, 4, 24, 0.0, batch_first=True, norm_first=norm_first).double()
    for weight in theirs.parameters():
        nn.init.normal_(weight, std=0.3)
    ours = EncoderLayer(16, 4, 24, 0.0, norm_first=norm_first).double()
    ours.load_state_dict(theirs.state_dict())
    values = torch.randn(3, 5, 16, dtype=torch.double, requires_grad=True)
    their_mask = {"none": {}, "padding": {"src_key_padding_mask": ~PADDING}, "pairs": {"src_mask": ~CAUSAL}}
    expect_same_with_gradients(
        ours(values, MASKS[mask]),
        theirs(values, **their_mask[mask]),
        [values, *ours.parameters()],
        [values, *theirs.parameters()],
    )


@pytest.mark.parametrize("mask", MASKS)
def test_the_fused_kernel_equals_the_reference_attention(mask):
    layer = EncoderLayer(16, 4, 24, 0.0).self_attn.double()
    values = torch.randn(3, 5, 16, dtype=torch.double, requires_grad=True)
    by_head = {"none": None, "padding": PADDING[:, None, None], "pairs": CAUSAL}[mask]
    mixed, _ = attention(*layer.project(values), by_head)
    expected = layer.out_proj(mixed.transpose(1, 2).flatten(2))
    inputs = [values, *layer.parameters()]
    expect_same_with_gradients(layer(values, MASKS[mask]), expected, inputs, inputs)


def test_dropout_acts_in_training_only():
    layer, values = EncoderLayer(16, 4, 24, gated=True), torch.randn(3, 5, 16)
    assert layer.linear1.out_features == 48
    assert not torch.equal(layer(values), layer(values))
    assert torch.equal(layer.eval()(values), layer(values))


@pytest.mark.parametrize("kind", [TextEncoder, VisionEncoder, AudioEncoder])
def test_the_default_encoder_is_six_post_norm_layers(kind):
    encoder = kind()
    assert [layer.norm_first for layer in encoder.stack.layers] == [False] * 6 and encoder.width == 256


@pytest.mark.parametrize(
    ("positions", "sees_order"), [("sinusoidal", True), ("learned", True), ("none", False)]
)
def test_only_positions_tell_one_order_from_another(positions, sees_order):
    encoder = TextEncoder(width=16, layers=1, positions=positions).eval()
    first, second = encoder.encode(["dog bites man", "man bites dog"]).mean()
    assert torch.allclose(first, second, atol=1e-5) != sees_order


def test_sizes_that_do_not_fit_are_named():
    with pytest.raises(ModalignError, match="does not divide"):
        EncoderLayer(10, 4, 24)
    with pytest.raises(ModalignError, match="do not tile"):
        VisionEncoder(image_size=30)
    with pytest.raises(ModalignError, match="Unknown positions"):
        TextEncoder(positions="rotary")
