import numpy as np
import pytest
import torch
import transformers

import modalign
from modalign.encoders import AudioEncoder, Layout, Tokens, load_encoder
from modalign.explanation.canvases import canvas_of
from modalign.explanation.fusions import shares, view_fusion
from modalign.fusion.regions import stack_regions

TEXT = "a small green square"


@pytest.fixture
def item(scenes):
    """The sound comes first, against the models' own order."""
    return {"audio": scenes / "audio/train-0000.wav", "image": scenes / "images/train-0000.png"}


@torch.no_grad()
def test_latents_show_the_weights_of_a_real_pass(retrieval_model, item):
    model = modalign.load(retrieval_model)
    view = view_fusion(model, item, None)
    used = []
    for layer in model.network.fusion.layers:
        layer.cross_attention.register_forward_hook(lambda _, __, output: used.append(output[1][0].mean(0)))
    model.encode(**item)
    torch.testing.assert_close(view.attention, used)
    assert [canvas.modality for canvas in view.canvases] == list(model.spec.media)
    parts = shares(view.canvases, view.attention[0][0])
    assert parts.keys() == {"picture", "sound", "class token"}
    assert sum(parts.values()) == pytest.approx(1)


@torch.no_grad()
def test_regions_and_cosines_are_the_converters_own(converter_model, item):
    model = modalign.load(converter_model)
    picture = {"image": item["image"]}
    embedding, late = view_fusion(model, picture, TEXT).matches
    tokens = model.encoder("image").encode(item["image"])

    pooled = embedding.regions @ model.network.token_norms["image"](tokens.values)
    converter = model.network.fusion
    stacked = stack_regions(
        tokens.with_values(model.network.token_norms["image"](tokens.values)), 4, 4
    ).values
    torch.testing.assert_close(stacked.unflatten(-1, (4, -1)).mean(-2), pooled)
    converted = converter.projections["image"](stacked) + converter.skips["image"](
        Tokens.unmasked(pooled, Layout(1))
    )
    torch.testing.assert_close(converted, model.tokens(**picture).values)
    alone = model.network.readout(Tokens.unmasked(converted[:, 2:3]))
    torch.testing.assert_close(
        embedding.cosines[2, 2], model.similarity(model.encode_text("green"), alone)[0, 0]
    )

    _, (words,) = model.embed({"text": TEXT}, with_tokens=True)
    _, (media,) = model.embed(picture, with_tokens=True)
    assert late.words == TEXT.split()
    torch.testing.assert_close(late.cosines, words[1:-1] @ media.T)


def test_the_canvas_is_the_processors_crop(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(
        tmp_path
    )
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )
    processor.save_pretrained(tmp_path)
    encoder = load_encoder(tmp_path, precision="float32", crop=True)
    picture = np.random.default_rng(0).integers(0, 256, (16, 48, 3), dtype=np.uint8)

    canvas = canvas_of(encoder, picture, encoder.encode(picture))
    torch.testing.assert_close(canvas.pixels.permute(1, 2, 0), torch.tensor(picture[:, 16:32]) / 255)
    assert canvas.cells.tolist() == [[1, 2], [3, 4]]


def test_a_late_high_tone_is_drawn_at_the_top_right():
    encoder = AudioEncoder(width=16, layers=1)
    clip = torch.cat([torch.zeros(8000), torch.sin(2.0 * torch.arange(8000))]), 16_000
    canvas = canvas_of(encoder, clip, encoder.encode([clip]))
    assert canvas.cells.shape == (1, 25)
    assert canvas.pixels[0, :, :45].max() == 0
    assert canvas.pixels[0, :, 75].argmax() < 16
