"""What a picture encoder sees, and where every encoder says that its tokens lie."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from modalign.encoders import Encoder, Layout, Tokens, check_encoder
from modalign.encoders.base import ENCODERS
from modalign.encoders.loading import EncoderSpec, build_encoder, describe_encoder, version_1_options
from modalign.errors import ModalignError
from tests.encoders.samples import RATE, SAMPLES, kinds_of, new_encoder, noise, picture, tiny_encoder
from tests.tiny_checkpoints import tiny_checkpoint

GRIDS = {
    "scratch-image": Layout(1, (2, 2)),
    "vit": Layout(1, (4, 4)),
    "oblong-vit": Layout(1, (10, 20)),
    "dinov2": Layout(1, (4, 4)),
    "any-aspect": Layout(1, (4, 4)),
    "registers": Layout(10, (4, 4)),
    "deit": Layout(2, (4, 4)),
    "mae": Layout(1, (4, 4)),
    "swin": Layout(0, (3, 6)),
    "resnet": Layout(0, (4, 4)),
    "convnext": Layout(0, (4, 4)),
    "siglip": Layout(1, (4, 4)),
    "clip": Layout(1, (4, 4)),
    "timm": Layout(0, (2, 2)),
    "timm-vit": Layout(1, (4, 4)),
}
PRETRAINED_PICTURES = [kind for kind in GRIDS if kind not in ENCODERS]


def their_pixels(folder, image):
    return transformers.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt").pixel_values[0]


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("size", [(160, 90), (40, 400)])
def test_every_corner_of_a_picture_is_seen(kind, size):
    encoder, blank = tiny_encoder(kind, "image"), Image.new("RGB", size)
    for left, top in [(0, 0), (size[0] - 2, 0), (0, size[1] - 8), (size[0] - 2, size[1] - 8)]:
        marked = blank.copy()
        marked.paste("white", (left, top, left + 2, top + 8))
        assert not torch.equal(encoder.prepare(marked), encoder.prepare(blank))


@pytest.mark.parametrize("kind", PRETRAINED_PICTURES)
def test_crop_gives_the_processors_pixels_and_so_does_a_processor_that_never_crops(kind):
    image = picture(60, 40)
    expected = their_pixels(tiny_checkpoint(kind), image)
    assert torch.equal(tiny_encoder(kind, "image", crop=True).prepare(image), expected)
    never_crops = kind in ("vit", "oblong-vit", "mae", "swin", "resnet", "siglip")
    assert torch.equal(tiny_encoder(kind, "image").prepare(image), expected) == never_crops


@pytest.mark.parametrize("kind", ["vit", "dinov2", "any-aspect", "deit", "convnext", "timm"])
@pytest.mark.parametrize("crop", [False, True])
def test_the_exported_processor_gives_our_pixels(kind, crop, tmp_path):
    encoder, image = tiny_encoder(kind, "image", crop=crop), picture(60, 40)
    settings = json.loads(json.dumps(encoder.save_preprocessing(tmp_path)))
    assert_close(their_pixels(tmp_path, image), encoder.prepare(image), atol=0.04, rtol=0)  # Two levels.
    if "size" in settings:
        resized = image.resize(settings["size"][::-1], Image.Resampling[settings["resample"].upper()])
        assert_close(their_pixels(tmp_path, resized), encoder.prepare(image))


@pytest.mark.parametrize("options", [{}, {"tune_layers": 1}])
def test_the_crop_is_saved_and_keys_the_cache(options):
    whole, cropped = (new_encoder("dinov2", "image", crop=crop, **options) for crop in (False, True))
    assert [describe_encoder(each, "", {}).options["crop"] for each in (whole, cropped)] == [False, True]
    assert whole.cache_identity() != cropped.cache_identity()


@pytest.mark.parametrize("kind", GRIDS)
def test_a_picture_encoder_declares_its_grid(kind):
    assert tiny_encoder(kind, "image").encode(SAMPLES["image"]).layout == GRIDS[kind]


def test_no_grid_is_declared_where_it_changes_with_the_picture():
    assert tiny_encoder("any-aspect", "image", crop=True).encode(picture(60, 40)).layout == Layout(1)


@pytest.mark.parametrize("kind", kinds_of("audio"))
def test_a_sound_encoder_gives_tokens_at_its_rate(kind):
    tokens = tiny_encoder(kind, "audio").encode((noise(6 * RATE), RATE))
    assert tokens.mask.sum() - tokens.layout.leading == pytest.approx(6 * tokens.layout.rate, abs=1)


def test_asts_class_tokens_are_averaged_over_its_windows():
    clip = (noise(2 * RATE), RATE)
    windows = tiny_encoder("ast", "audio", repeat_class_tokens=True).encode(clip).values[0].view(2, 29, -1)
    expected = torch.cat([windows[:, :2].mean(0), windows[:, 2:].flatten(0, 1)])
    assert_close(tiny_encoder("ast", "audio").encode(clip).values[0], expected)


class Pixels(Encoder):
    modality, width = "image", 3

    def __init__(self, returns=None):
        super().__init__()
        self.returns = returns or Layout()

    def prepare(self, raw):
        return torch.tensor(raw[:2, :5]).flatten(0, 1).float()

    def forward(self, inputs, mask):
        return Tokens(inputs, mask, self.returns)


def test_a_layout_that_is_not_declared_or_does_not_fit_is_an_error():
    encoder = Pixels(returns=Layout(0, (2, 5)))
    with pytest.raises(ModalignError, match="Set its `layout`"):
        encoder.encode(encoder.examples())
    encoder.layout = encoder.returns
    check_encoder(encoder, encoder.examples())
    encoder.layout = encoder.returns = Layout(1, (2, 5))
    with pytest.raises(ModalignError, match="gives 10 tokens"):
        encoder.encode(encoder.examples())


def test_a_users_text_encoder_leads_with_one_token():
    assert type("Words", (Encoder,), {"modality": "text"})().layout == Layout(1)


@pytest.mark.parametrize(
    ("kind", "modality", "options", "layout"),
    [
        ("oblong-vit", "image", {}, Layout(5, (14, 14))),
        ("oblong-vit", "image", {"tune_layers": 1}, Layout(5, (14, 14))),
        ("registers", "image", {}, Layout(1, (5, 5))),
        ("bert", "text", {}, Layout(1)),
        ("ast", "audio", {}, Layout(rate=27)),
    ],
)
def test_a_version_1_spec_keeps_the_layout_that_was_assumed(kind, modality, options, layout):
    name = str(tiny_checkpoint(kind))
    spec = EncoderSpec(name, 32, options=options | version_1_options(modality, name), square_layout=True)
    encoder = build_encoder(spec, modality, "float32", "cpu")
    cached = Tokens.pad(next(encoder.stream(SAMPLES[modality], precompute=True)))
    assert encoder.layout == encoder.encode(SAMPLES[modality]).layout == layout
    assert encoder.finish(cached).layout == layout


def test_a_version_1_spec_of_a_users_encoder(monkeypatch):
    monkeypatch.setitem(ENCODERS.classes, "pixels", Pixels)
    spec = EncoderSpec("pixels", 3, options=version_1_options("image", "pixels"))
    assert build_encoder(spec, "image").layout == Layout()
    assert build_encoder(replace(spec, square_layout=True), "image").layout == Layout(1, (3, 3))
