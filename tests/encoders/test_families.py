"""Any family of transformers either gives that library's own hidden states, or is refused by name."""

import pytest
import torch
from torch.testing import assert_close

from modalign.encoders import check_encoder, load_encoder
from modalign.errors import ModalignError
from tests.encoders.samples import RATE, SAMPLES, noise
from tests.tiny_checkpoints import tiny_family

INPUTS = {**SAMPLES, "audio": [(noise(samples), RATE) for samples in (9_000, 20_123, 800)]}
WORKING = {
    "text": "albert convbert deberta-v2 fnet funnel gemma4_text gpt2 marian mobilebert modernbert "
    "squeezebert xlnet T5EncoderModel",
    "image": "cvt dinov3_convnext dinov3_vit efficientnet levit mobilenet_v2 mobilevit poolformer swinv2",
    "audio": "data2vec-audio sew wavlm",
}
REFUSED = {"text": "blip", "image": "gemma4_vision videomae", "audio": "speech_to_text"}


def cases(table):
    return [(family, modality) for modality, families in table.items() for family in families.split()]


@torch.no_grad()
def their_tokens(model, preprocessor, modality):
    """Each sample alone, so with no padding."""
    rows = []
    for sample in INPUTS[modality]:
        if modality == "text":
            tower = model.get_encoder() if model.config.is_encoder_decoder else model
            output = tower(input_ids=preprocessor(sample, return_tensors="pt").input_ids)
        elif modality == "image":
            output = model(pixel_values=preprocessor(sample, return_tensors="pt").pixel_values)
        else:
            output = model(preprocessor(sample[0], sampling_rate=RATE, return_tensors="pt").input_values)
        hidden = output.last_hidden_state[0]
        rows.append(hidden.flatten(1).T if hidden.dim() == 3 else hidden)
    return rows


def expect_their_tokens(folder, model, preprocessor, modality):
    options = {"crop": True} if modality == "image" else {}
    encoder = load_encoder(folder, modality, precision="float32", **options)
    expected = their_tokens(model, preprocessor, modality)
    scale = float(expected[0].abs().max())
    assert_close(encoder.encode(INPUTS[modality]).rows(), expected, atol=1e-4 * scale, rtol=1e-4)
    encoder = load_encoder(folder, modality, precision="float32") if options else encoder
    check_encoder(encoder, SAMPLES[modality], tolerance=1e-4 * max(scale, 1))
    return encoder


@pytest.mark.parametrize(("family", "modality"), cases(WORKING))
def test_a_family_gives_the_tokens_of_transformers(family, modality, tmp_path):
    encoder = expect_their_tokens(tmp_path, *tiny_family(family, modality, tmp_path), modality)
    assert modality != "image" or encoder.layout.grid


@pytest.mark.parametrize(("family", "modality"), cases(REFUSED))
def test_another_family_is_refused_by_name_as_it_loads(family, modality, tmp_path):
    tiny_family(family, modality, tmp_path)
    with pytest.raises(ModalignError, match=f"is a {family} model, which modalign cannot use"):
        load_encoder(tmp_path, modality)
