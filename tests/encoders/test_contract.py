import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from modalign.encoders import Encoder, Tokens, check_encoder, load_encoder
from modalign.encoders.base import ENCODERS
from modalign.encoders.batching import length_buckets
from modalign.errors import ModalignError
from tests.encoders.samples import OWN, PRETRAINED, RATE, SAMPLES, kinds_of, new_encoder, noise, tiny_encoder
from tests.tiny_checkpoints import tiny_checkpoint

TUNABLE = ["vit", "dinov2", "siglip", "clip"]


@pytest.mark.parametrize(("kind", "modality"), OWN + PRETRAINED)
def test_every_encoder_keeps_the_contract(kind, modality):
    check_encoder(tiny_encoder(kind, modality), SAMPLES[modality])


def test_the_contract_test_covers_every_registered_encoder():
    ours = {name for name, kind in ENCODERS.classes.items() if kind.__module__.startswith("modalign.")}
    assert ours == {name for name, _ in OWN}


def test_the_contract_test_finds_an_encoder_that_reads_its_padding():
    class Leaky(Encoder):
        modality, width = "sensor", 1

        def prepare(self, raw):
            return torch.tensor(raw)[:, None]

        def forward(self, inputs, mask):
            return Tokens(inputs - inputs.mean(1, keepdim=True), mask)

    with pytest.raises(AssertionError, match="Padding changes"):
        check_encoder(Leaky(), [[1.0, 2.0], [3.0, 1.0, 4.0]])


@pytest.mark.parametrize("kind", TUNABLE)
def test_tuning_trains_the_last_layer_alone_and_starts_at_the_frozen_tokens(kind):
    tuned = new_encoder(kind, "image", tune_layers=1)
    check_encoder(tuned, SAMPLES["image"])
    assert_close(*(tuple(each.encode(SAMPLES["image"])) for each in (tuned, tiny_encoder(kind, "image"))))

    cached = Tokens.pad(next(tuned.stream(SAMPLES["image"], precompute=True)))
    assert not cached.values.requires_grad
    tuned.finish(cached).values[..., 0].sum().backward()
    reached = {id(weight) for weight in tuned.parameters() if weight.grad is not None}
    layers = tuned.whole.model.get_submodule(tuned.stack_name)
    assert len(layers) == 2 and reached == {id(weight) for weight in layers[-1].parameters()}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("vit", {"tune_layers": 3}, "offers 2"),
        ("vit", {"tune_layers": -1}, "offers 2"),
        ("timm", {"tune_layers": 1}, "no stack of transformer layers"),
        ("bert", {"tune_layers": 1}, "Only a pretrained picture encoder"),
        ("bert", {"modality": "image"}, "encodes text"),
        ("bert", {"precision": "half"}, "Unknown precision"),
        ("bert", {"depth": 3}, "do not suit"),
    ],
)
def test_settings_that_do_not_suit_are_named(kind, options, message):
    with pytest.raises(ModalignError, match=message):
        load_encoder(tiny_checkpoint(kind), **options)


@pytest.mark.parametrize(
    ("kind", "modality"),
    [*OWN, ("bert", "text"), ("siglip", "text"), ("dinov2", "image"), ("timm", "image")]
    + [("whisper", "audio"), ("wav2vec2", "audio"), ("ast", "audio")],
)
def test_an_encoder_learns_in_a_loop_of_the_users_own(kind, modality):
    encoder = new_encoder(kind, modality, frozen=False, precision="auto")
    assert {weight.dtype for weight in encoder.parameters() if weight.requires_grad} == {torch.float32}
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.02)

    def loss():
        logits = encoder.encode(SAMPLES[modality]).mean()
        return torch.nn.functional.cross_entropy(logits, torch.arange(3))

    before = loss().item()
    encoder.train()
    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    encoder.eval()
    assert loss().item() < before


def test_a_frozen_encoder_uses_no_dropout_inside_a_model_in_training():
    encoder = new_encoder("bert", "text")
    torch.nn.Sequential(encoder).train()
    first, second = encoder.encode("a dog"), encoder.encode("a dog")
    assert torch.equal(first.values, second.values) and not first.values.requires_grad


@torch.no_grad()
def expect_same_alone_and_batched(encoder, raws):
    alone = [encoder.encode([raw]).rows()[0] for raw in raws]
    padded = Tokens.pad([encoder.prepare(raw) for raw in raws])
    assert_close(encoder(*padded).rows(), alone, atol=1e-5, rtol=1e-5)
    assert_close(encoder.encode(raws[::-1]).rows()[::-1], alone, atol=1e-5, rtol=1e-5)


@settings(max_examples=40)
@given(st.sampled_from(kinds_of("text")), st.lists(st.text(max_size=80), min_size=2, max_size=4))
def test_padding_and_order_never_change_a_texts_tokens(kind, texts):
    expect_same_alone_and_batched(tiny_encoder(kind, "text"), texts)


NEAR_A_WINDOWS_END = st.builds(int.__add__, st.sampled_from([RATE, 2 * RATE]), st.integers(-500, 500))


@given(
    st.sampled_from(kinds_of("audio")),
    st.lists(st.integers(1, 3 * RATE) | NEAR_A_WINDOWS_END, min_size=2, max_size=3),
)
def test_padding_and_order_never_change_a_clips_tokens(kind, lengths):
    expect_same_alone_and_batched(tiny_encoder(kind, "audio"), [(noise(length), RATE) for length in lengths])


@given(st.lists(st.integers(1, 60), max_size=30))
def test_buckets_hold_each_input_once_and_keep_to_their_size(lengths):
    buckets = length_buckets(lengths, 50)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(lengths)))
    for bucket in buckets:
        assert len(bucket) == 1 or len(bucket) * max(lengths[index] for index in bucket) <= 50
