import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import modalign
from modalign import hardware
from modalign.encoders import check_encoder, int8, load_encoder
from modalign.encoders.int8 import BLOCK, Int8Product
from modalign.errors import ModalignError
from modalign.kernels import has_int8_kernels
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import frozen_towers

pytestmark = pytest.mark.skipif(not has_int8_kernels(), reason="int8 is for x86 processors")


def error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def tokens_of(encoder):
    return torch.cat(encoder.encode(encoder.examples()[:2]).rows())


@pytest.fixture
def measured(monkeypatch):
    """A processor without bfloat16, on which two tiny checkpoints count as measured."""
    folders = [str(tiny_checkpoint(kind).resolve()) for kind in ("dinov2", "bert")]
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr(int8, "INT8_BY_DEFAULT", folders)
    return folders


@given(st.integers(1, 70), st.integers(1, 12), st.integers(-12, 12), st.integers(0, 99))
def test_each_row_keeps_its_product_whatever_its_scale(rows, blocks, exponent, seed):
    torch.manual_seed(seed)
    weight, inputs = torch.randn(40, blocks * BLOCK), torch.randn(rows, blocks * BLOCK)
    inputs[0] *= 10.0**exponent
    assert error(Int8Product(weight, None)(inputs), inputs @ weight.T) < 0.03


def test_the_largest_codes_and_weights_overflow_nothing():
    weight = torch.eye(BLOCK)[:1].repeat(8, 24)  # Rotated, all of its entries are equal.
    assert error(Int8Product(weight, None)(weight), weight @ weight.T) < 0.02


def test_zeros_give_the_bias_and_nan_stays_nan():
    product = Int8Product(torch.randn(8, BLOCK), bias := torch.randn(8))
    outputs = product(torch.stack([torch.zeros(BLOCK), torch.full((BLOCK,), torch.nan)]))
    assert torch.allclose(outputs[0], bias) and outputs[1].isnan().all()


@pytest.mark.parametrize("kind", ["dinov2", "bert", "siglip", "whisper"])
def test_an_encoder_stays_near_float32_and_has_a_cache_of_its_own(kind):
    fast, exact = (
        load_encoder(tiny_checkpoint(kind), int8=True),
        load_encoder(tiny_checkpoint(kind), precision="float32"),
    )
    assert 0 < error(tokens_of(fast), tokens_of(exact)) < 0.06
    assert fast.cache_identity()["precision"] == "int8"


def test_a_picture_gets_the_same_tokens_alone_as_in_a_batch():
    encoder = load_encoder(tiny_checkpoint("dinov2"), int8=True)
    check_encoder(encoder, encoder.examples(), tolerance=0.02)


def test_it_is_the_default_only_for_a_measured_frozen_checkpoint_without_bfloat16(measured, monkeypatch):
    assert [load_encoder(folder).number_format for folder in measured] == ["int8", "int8"]
    assert load_encoder(tiny_checkpoint("roberta")).number_format == "float32"
    for options in ({"int8": False}, {"frozen": False}, {"int8": True, "precision": "float32"}):
        assert load_encoder(measured[0], **options).number_format == "float32"
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: True)
    assert load_encoder(measured[0]).number_format == "bfloat16"
    with pytest.raises(ModalignError, match="true or false"):
        load_encoder(measured[0], int8="no")


def test_it_follows_copies_new_weights_and_gradients(measured):
    encoder, exact = (load_encoder(measured[1], precision=each) for each in ("auto", "float32"))
    before = tokens_of(encoder)
    for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert torch.equal(tokens_of(twin), before)
    for weight in exact.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    encoder.load_state_dict(exact.state_dict())
    assert error(tokens_of(encoder), tokens_of(exact)) < 0.06 < error(before, tokens_of(exact))
    encoder.requires_grad_(True)
    assert encoder.number_format == "float32" and error(tokens_of(encoder), tokens_of(exact)) < 1e-4


def test_a_model_trained_on_it_loads_alike_and_has_a_float32_reference(measured, quick, scenes, tmp_path):
    trained = modalign.train(**{**quick, **frozen_towers(), "precision": "auto", "epochs": 1}, out=tmp_path)
    pictures = sorted(scenes.rglob("*.png"))[:3]
    loaded, exact = (modalign.load(tmp_path, precision=each) for each in ("auto", "float32"))
    assert loaded.encoder("image").number_format == "int8"
    assert torch.equal(loaded.encode_image(pictures), trained.encode_image(pictures))
    assert F.cosine_similarity(loaded.encode_image(pictures), exact.encode_image(pictures)).min() > 0.98
