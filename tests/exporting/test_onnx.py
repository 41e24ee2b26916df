import contextlib
import json
import re
import sys
from pathlib import Path

import onnxruntime
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from torch import nn
from torch.testing import assert_close

import modalign
from modalign.encoders import Encoder, Tokens, load_encoder
from modalign.encoders.base import ENCODERS
from modalign.encoders.loading import describe_encoder
from modalign.errors import ModalignError
from modalign.models.model import build_model
from modalign.models.spec import LanguageSpec, ModelSpec
from tests.encoders.samples import RATE, SAMPLES, noise, picture, tiny_encoder
from tests.tiny_checkpoints import tiny_checkpoint

MANUAL = Path(__file__).parents[2] / "docs" / "export.md"
TEXTS = [*SAMPLES["text"], "", "[END] the dog " * 200]
PICTURES = [*SAMPLES["image"], picture(90, 20)]
# From one sample to more than two windows of our own encoder.
CLIPS = [(noise(samples), RATE) for samples in (1, 9_000, 2 * RATE, 22 * RATE + 123)]


def expect_close(actual, expected):
    assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=0)


def run(file, model, **raws):
    """Feed a graph what the model's own encoders prepare."""
    feed = {}
    for modality, given in raws.items():
        prepared = [model.encoder(modality).prepare(raw) for raw in given]
        feed[modality], feed[f"{modality}_mask"] = Tokens.pad(prepared)
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {wanted.name: feed[wanted.name].numpy() for wanted in session.get_inputs()})


def untrained(fusion, captions=False, precision="float32", **names):
    encoders = {
        modality: describe_encoder(load_encoder(name, modality), str(name), {})
        for modality, name in names.items()
    }
    language = LanguageSpec({}, embedding_scale=0.5, max_new_tokens=32) if captions else None
    spec = ModelSpec(encoders, fusion, "random", 16, 24, 4, language=language)
    return build_model(spec, torch.device("cpu"), precision)


@pytest.fixture(scope="module")
def manual(retrieval_model, tmp_path_factory):
    """The scratch folder in which the manual's code ran, and the names that it defined."""
    folder, names = tmp_path_factory.mktemp("manual"), {}
    (folder / "runs").mkdir()
    (folder / "runs/model").symlink_to(retrieval_model)
    PICTURES[0].save(folder / "a.jpg")
    soundfile.write(folder / "bark.ogg", noise(22_050), 22_050)
    with contextlib.chdir(folder):
        for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
            exec(block, names)
    return folder, names


@pytest.fixture(scope="module")
def perceiver(retrieval_model):
    return modalign.load(retrieval_model, precision="float32", device="cpu")


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    ("graph", "raws"),
    [
        ("text", {"text": TEXTS}),
        ("image", {"image": PICTURES}),
        ("audio", {"audio": CLIPS}),
        ("joint", {"image": PICTURES, "audio": CLIPS}),
    ],
)
def test_a_perceiver_with_our_encoders_equals_torch(manual, perceiver, graph, raws, count):
    raws = {modality: given[-count:] for modality, given in raws.items()}
    (embedding,) = run(manual[0] / f"exported/{graph}.onnx", perceiver, **raws)
    expect_close(embedding, perceiver.encode(**raws))


def test_the_manuals_own_preprocessing_gives_the_models_embeddings(manual, perceiver, monkeypatch):
    folder, names = manual
    monkeypatch.chdir(folder)
    expect_close(names["embed_texts"](TEXTS), perceiver.encode_text(TEXTS))
    expect_close(names["embed_picture"]("a.jpg"), perceiver.encode_image("a.jpg"))
    for clip in CLIPS:
        expect_close(names["embed_sound"](*clip), perceiver.encode_audio(clip))


def test_the_files_are_listed_described_and_hold_no_local_path(manual):
    folder, names = manual
    assert {path.relative_to("exported").as_posix() for path in names["files"]} == {
        *("export.json", "text/tokenizer.json", "audio/mel_filters.npy"),
        *(f"{graph}.onnx" for graph in ("text", "image", "audio", "joint")),
    }
    graphs = json.loads((folder / "exported/export.json").read_text())["graphs"]
    assert graphs["text.onnx"]["inputs"]["text"]["shape"] == ["batch", "text_length"]
    assert list(graphs["joint.onnx"]["inputs"]) == ["image", "audio", "audio_mask"]
    assert str(Path(modalign.__file__).parent).encode() not in (folder / "exported/text.onnx").read_bytes()


def test_a_converter_with_pretrained_towers_equals_torch(tmp_path):
    model = untrained("converter", text=tiny_checkpoint("bert"), audio=tiny_checkpoint("whisper"))
    modalign.export(model, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "text")
    limit = json.loads((tmp_path / "export.json").read_text())["preprocessing"]["text"]["max_length"]
    ids = tokenizer(TEXTS, padding=True, truncation=True, max_length=limit, return_tensors="np")
    feed = {"text": ids.input_ids, "text_mask": ids.attention_mask.astype(bool)}
    (texts,) = onnxruntime.InferenceSession(tmp_path / "text.onnx").run(None, feed)
    expect_close(texts, model.encode_text(TEXTS))
    for clips in (CLIPS, CLIPS[1:2], CLIPS[2:3]):
        expect_close(run(tmp_path / "audio.onnx", model, audio=clips)[0], model.encode_audio(clips))


def test_a_caption_model_gives_its_prefix_in_float32_whatever_it_was_loaded_in(tmp_path):
    rounded = untrained("converter", captions=True, precision="bfloat16", image=tiny_checkpoint("dinov2"))
    tower = rounded.encoder("image")
    modalign.export(rounded, tmp_path)
    assert tower.model.dtype == torch.bfloat16

    model = build_model(rounded.spec, torch.device("cpu"), "float32")
    model.network.load_state_dict(rounded.network.state_dict(), strict=False)
    settings = json.loads((tmp_path / "export.json").read_text())["preprocessing"]["image"]
    size, resample = settings["size"][::-1], Image.Resampling[settings["resample"].upper()]
    resized = [picture.resize(size, resample) for picture in PICTURES]
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path / "image")(resized, return_tensors="np")
    session = onnxruntime.InferenceSession(tmp_path / "image.onnx")
    prefix, mask = session.run(["prefix", "prefix_mask"], {"image": pixels.pixel_values})
    expect_close(prefix, model.tokens(image=PICTURES).values)
    assert mask.shape == (4, 4) and mask.all()


@pytest.mark.parametrize("kind", ["scratch-audio", "whisper", "wav2vec2", "ast", "clap"])
def test_the_form_that_is_traced_gives_the_same_tokens(kind, monkeypatch):
    encoder = tiny_encoder(kind, "audio")
    clips = [*CLIPS[:3], (noise(encoder.window + 999 if kind == "wav2vec2" else 5 * RATE), RATE)]
    batch = Tokens.pad([encoder.prepare(clip) for clip in clips])
    expected = encoder(*batch).rows()
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    assert_close(encoder(*batch).rows(), expected, atol=1e-4, rtol=0)


def test_a_timm_processor_is_saved_whole(tmp_path):
    encoder = tiny_encoder("timm", "image")
    json.dumps(encoder.save_preprocessing(tmp_path))
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(PICTURES[0]).pixel_values
    assert_close(pixels[0], encoder.prepare(PICTURES[0]))


class Sensor(Encoder):
    modality, width = "sensor", 8

    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(3, self.width)

    def examples(self):
        return [noise(3 * length).reshape(-1, 3) for length in (2, 5, 9)]

    def prepare(self, raw):
        return torch.from_numpy(raw)

    def forward(self, inputs, mask):
        return Tokens(self.projection(inputs), mask)


@pytest.fixture
def sensor_model(monkeypatch):
    monkeypatch.setitem(ENCODERS.classes, "sensor", Sensor)
    return untrained("pool", captions=True, sensor="sensor")


def test_a_modality_of_the_users_own_in_a_folder_that_a_killed_export_left(sensor_model, tmp_path):
    (tmp_path / ".export.partial").mkdir()
    (tmp_path / ".export.partial/sensor.onnx").write_bytes(b"cut")
    series = [noise(3 * length).reshape(-1, 3) for length in (1, 40, 7)]
    expected = sensor_model.tokens(sensor=series).values
    assert modalign.export(sensor_model, tmp_path) == [tmp_path / "export.json", tmp_path / "sensor.onnx"]
    expect_close(run(tmp_path / "sensor.onnx", sensor_model, sensor=series)[0], expected)


def differs_when_traced(self, inputs, mask):
    return Tokens(self.projection(inputs) + float(torch.compiler.is_exporting()), mask)


def branches_on_values(self, inputs, mask):
    return Tokens(self.projection(inputs if inputs.sum() > 0 else -inputs), mask)


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("forward", differs_when_traced, "sensor.onnx: ONNX Runtime differs from torch"),
        ("forward", branches_on_values, "Cannot export sensor.onnx: .*data-dependent"),
        ("examples", Encoder.examples, "Give the sensor encoder a method `examples"),
    ],
)
def test_a_failed_export_leaves_nothing(sensor_model, tmp_path, monkeypatch, method, replacement, message):
    monkeypatch.setattr(Sensor, method, replacement)
    with pytest.raises(ModalignError, match=message):
        modalign.export(sensor_model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_out_that_holds_other_files_is_refused(sensor_model, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for out in (tmp_path, notes):
        with pytest.raises(ModalignError, match="Nothing was changed"):
            modalign.export(sensor_model, out)
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"


def test_a_missing_extra_gives_its_install_command(sensor_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModalignError, match=r'pip install "\.\[onnx\]"'):
        modalign.export(sensor_model, tmp_path)
