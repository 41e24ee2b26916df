"""Other layers, other picture sizes, and models that are already loaded."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from modalign.encoders import Layout, check_encoder, load_encoder
from modalign.encoders.loading import describe_encoder
from modalign.errors import ModalignError
from tests.encoders.samples import PRETRAINED, RATE, SAMPLES, new_encoder, noise, tiny_encoder
from tests.tiny_checkpoints import SQUARE, VISION, tiny_checkpoint

PICTURES = SAMPLES["image"]


def theirs(kind):
    return transformers.AutoModel.from_pretrained(tiny_checkpoint(kind)).requires_grad_(False)


def pixels_of(encoder):
    return torch.stack([encoder.prepare(picture) for picture in PICTURES])


@pytest.mark.parametrize(("kind", "leading"), [("dinov2", 1), ("clip", 1), ("siglip", 0)])
@pytest.mark.parametrize("layer", [-2, [0, -1]])
def test_layers_are_transformers_hidden_states_side_by_side(kind, leading, layer):
    encoder, model = new_encoder(kind, "image", layer=layer), theirs(kind)
    states = getattr(model, "vision_model", model)(
        pixels_of(encoder), output_hidden_states=True
    ).hidden_states
    tokens = encoder.encode(PICTURES)
    assert_close(tokens.values, states[-2] if layer == -2 else torch.cat([states[0], states[-1]], -1))
    assert tokens.layout == Layout(leading, (4, 4)) and not encoder.aligned
    assert encoder.cache_identity() != tiny_encoder(kind, "image").cache_identity()


@pytest.mark.parametrize(("kind", "modality"), [pair for pair in PRETRAINED if pair != ("clap", "audio")])
def test_every_encoder_keeps_the_contract_at_another_layer(kind, modality):
    check_encoder(new_encoder(kind, modality, layer=[-2, -2]), SAMPLES[modality], tolerance=1e-4)


def test_whispers_layers_are_numbered_as_in_transformers():
    encoder, clip = new_encoder("whisper", "audio", layer=[0, 1, 2]), (noise(2 * RATE), RATE)
    states = theirs("whisper").encoder(encoder.prepare(clip).T[None], output_hidden_states=True).hidden_states
    assert_close(encoder.encode(clip).values, torch.cat(states, -1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "modality"), [("dinov2", "image"), ("vit", "image"), ("llama", "text")])
def test_the_last_layer_with_the_final_norm_is_the_default(kind, modality):
    rows = new_encoder(kind, modality, layer=[-2, -1], final_norm=True).encode(SAMPLES[modality]).rows()
    assert_close([row[:, 32:] for row in rows], tiny_encoder(kind, modality).encode(SAMPLES[modality]).rows())


@pytest.mark.parametrize(
    ("kind", "grid"),
    [(kind, (8, 12)) for kind in ("vit", "dinov2", "mae", "siglip", "clip", "resnet", "swin")]
    + [("timm", (2, 3)), ("timm-vit", (4, 6))],
)
def test_another_image_size_gives_another_grid(kind, grid):
    encoder = new_encoder(kind, "image", image_size=[64, 96])
    assert encoder.prepare(PICTURES[0]).shape == (3, 64, 96) and encoder.layout.grid == grid
    assert encoder.cache_identity() != tiny_encoder(kind, "image").cache_identity()
    check_encoder(encoder, PICTURES)


def test_another_image_size_interpolates_positions_as_transformers_does():
    encoder = new_encoder("vit", "image", image_size=48, tune_layers=1)
    expected = theirs("vit")(pixels_of(encoder), interpolate_pos_encoding=True).last_hidden_state
    assert_close(encoder.encode(PICTURES).values, expected)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("vit", {"layer": 3}, "hidden states -3 to 2"),
        ("vit", {"layer": []}, "whole number or a list"),
        ("vit", {"layer": "last"}, "whole number or a list"),
        ("vit", {"layer": -2, "tune_layers": 1}, "cannot be combined"),
        ("resnet", {"layer": [-2, -1]}, "differ in shape"),
        ("bert", {"layer": -2, "final_norm": True}, "no normalisation"),
        ("vit", {"image_size": 50}, "do not tile"),
        ("vit", {"image_size": 0}, "image_size must be"),
        ("vit", {"image_size": 64, "crop": True}, "cannot go with"),
        ("bert", {"image_size": 64}, "do not suit"),
        ("bert", {"preprocessor": "tokenizer"}, "already loaded"),
    ],
)
def test_options_that_do_not_suit_are_named(kind, options, message):
    with pytest.raises(ModalignError, match=message):
        load_encoder(tiny_checkpoint(kind), **options)


@pytest.mark.parametrize(
    ("kind", "modality"),
    [("bert", "text"), ("t5", "text"), ("clip", "text"), ("siglip", "image"), ("dinov2", "image")]
    + [("whisper", "audio"), ("wav2vec2", "audio")],
)
def test_a_loaded_model_gives_the_tokens_of_its_folder_and_is_left_alone(kind, modality):
    model = transformers.AutoModel.from_pretrained(tiny_checkpoint(kind))
    before = [
        (type(part), [weight.requires_grad for weight in part.parameters()]) for part in model.modules()
    ]
    encoder = load_encoder(model, modality, precision="float32")
    assert_close(*(each.encode(SAMPLES[modality]).rows() for each in (encoder, tiny_encoder(kind, modality))))
    assert before == [
        (type(part), [weight.requires_grad for weight in part.parameters()]) for part in model.modules()
    ]
    assert encoder.cache_identity() is None
    with pytest.raises(ModalignError, match="give its folder"):
        describe_encoder(encoder, "", {})


def test_a_model_made_in_memory_needs_its_preprocessor():
    model = transformers.ViTModel(transformers.ViTConfig(**VISION)).eval()
    with pytest.raises(ModalignError, match="preprocessor="):
        load_encoder(model)
    encoder = load_encoder(
        model, preprocessor=transformers.ViTImageProcessor(size=SQUARE), precision="float32"
    )
    assert_close(encoder.encode(PICTURES).values, model(pixels_of(encoder)).last_hidden_state)


def test_an_encoder_is_used_as_it_is_and_another_module_is_refused():
    encoder = tiny_encoder("scratch-text", "text")
    assert load_encoder(encoder, "text") is encoder
    with pytest.raises(ModalignError, match="neither a transformers model nor an Encoder"):
        load_encoder(torch.nn.Linear(2, 2))
