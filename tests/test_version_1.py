"""What release 7644ce5 stored opens whole and keeps its outputs. Never write these files again.

The folders in `version_1/` are models with scratch encoders, and an index. `pretrained.tar.xz` holds what
that release's code wrote, on a CPU in float32, on tiny stand-ins for pretrained models:

- `hub/`, the stand-ins, laid out as a Hugging Face cache. They are random, apart from the language
  model, which was trained to write the captions. The DINOv2 and CLIP processors crop the centre.
- `pairs.csv` and `sounds.csv`, synthetic data. No picture is square, and each has content at its edges.
  Validation items are near copies of training items, so that a few steps beat the `cca` start.
- A folder for each of the `FINISHED` calls. All but `cca` kept a step after step 0, and depend on
  their fusion's weights. In `pool`, a placeholder stands for the absolute path of the local encoder.
- A folder for each of the `STOPPED` calls, interrupted just after a checkpoint about halfway through.
- Two indexes of `photos/`, one by the untrained CLIP and one by `converter`.

`pretrained.json` has what the functions below returned under that release; for a stopped run, once the
release had finished it. The tests use only the documented API, so they pass on that release too.
"""

import json
import shutil
import tarfile
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import modalign
from modalign.datasets import load_image, load_pairs
from modalign.encoders import Encoder, Tokens, register_encoder
from modalign.settings import resolve_settings
from modalign.training.experiment import Experiment

STORED = Path(__file__).parent / "version_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
PRETRAINED = json.loads((STORED / "pretrained.json").read_text())

EXACT = {"precision": "float32", "device": "cpu"}
SMALL = {
    "tokens": 5,
    "output_dim": 16,
    "embedding_dim": 4,
    "fusion_options": {"perceiver": {"width": 8, "layers": 1, "heads": 2}},
}
SHORT = {"epochs": 16, "batch_size": 16, "learning_rate": 0.05, "dropout": 0.0}
FINISHED = {
    "perceiver": {**SHORT, "fusion": "perceiver"},
    "converter": {**SHORT, "fusion": "converter", "rerank": True},
    "pool": {**SHORT, "fusion": "pool", "image_encoder": "local-dinov2"},
    "cca": {"fusion": "cca"},
    "aligned": {**SHORT, "image_encoder": "tiny/clip", "text_encoder": "tiny/clip"},
    "tuned": {**SHORT, "fusion": "converter", "tune_layers": 1},
    "10x20-converter": {**SHORT, "fusion": "converter", "image_encoder": "tiny/vit-10x20"},
    "10x20-perceiver": {**SHORT, "fusion": "perceiver", "image_encoder": "tiny/vit-10x20"},
    "sound-converter": {**SHORT, "fusion": "converter", "data": "sounds.csv"},
    "sound-perceiver": {**SHORT, "fusion": "perceiver", "data": "sounds.csv"},
    "own-encoder": {**SHORT, "fusion": "converter", "image_encoder": "patches", "start": "cca"},
    "caption": {**SHORT, "fusion": "converter", "objective": "caption", "prompt": "<image> the"},
}
# The first two leave the recipe to the defaults, which a resumed run must keep.
STOPPED = {
    "stopped-retrieval": {"fusion": "perceiver"},
    "stopped-caption": {"fusion": "perceiver", "objective": "caption"},
    "stopped-reranker": FINISHED["converter"],
    "stopped-compare": {**SHORT, "methods": ["converter", "perceiver"], "seeds": 1},
}
INDEXES = {"zero-shot.index": "tiny/clip", "converter.index": "converter"}
TEXTS = ["red left green and blue right", "yellow above red and red below"]
PICTURES = ["media/test-0.png", "media/test-1.png", "media/test-2.png"]
SOUNDS = ["media/test-0.wav", "media/test-1.wav", "media/test-2.wav"]


class Patches(Encoder):
    """A user's encoder that declares no layout: a class token, then a 4x4 grid."""

    modality, width = "image", 12

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Conv2d(3, self.width, 2, stride=2)

    def prepare(self, raw):
        return torch.tensor(np.array(load_image(raw).resize((8, 8)))).permute(2, 0, 1) / 255

    def forward(self, inputs, mask):
        patches = self.embed(inputs).flatten(2).mT.tanh()
        values = torch.cat([patches.amax(1, keepdim=True), patches], 1)
        return Tokens(values, torch.ones(values.shape[:2], dtype=torch.bool))


def run(name):
    """Make the call that wrote the folder `name`. Returns its result, and how many steps it trained."""
    settings = {"data": "pairs.csv", **EXACT, **SMALL, **(FINISHED | STOPPED)[name], "out": name}
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        result = (modalign.compare if "methods" in settings else modalign.train)(**settings)
    return result, len(steps)


def outputs(folder, settings):
    model = modalign.load(folder, **EXACT)
    data = settings.get("data", "pairs.csv")
    found = {"figures": modalign.evaluate(model, data)}
    if settings.get("fusion") != "cca":
        found["tokens"] = model.tokens(image=PICTURES[:2]).values
    if settings.get("objective") == "caption":
        inputs = model.prompt_inputs("the <image> of", image=PICTURES[:1])
        found |= {name: inputs[name].float() for name in ("inputs_embeds", "attention_mask")}
        return found | {"greedy": model.caption(PICTURES), "beams": model.caption(PICTURES, beams=3)}
    if data == "sounds.csv":
        found |= {"audio": model.encode_audio(SOUNDS), "joint": model.encode(image=PICTURES, audio=SOUNDS)}
    if settings.get("rerank"):
        index = modalign.index(model, "photos", f"{folder}-new.index")
        found["reranked"] = scores(index.search(TEXTS[0], rule="reranked"))
    return found | {"text": model.encode_text(TEXTS), "image": model.encode_image(PICTURES)}


def outputs_of_run(name, result):
    if "methods" not in STOPPED[name]:
        return outputs(name, STOPPED[name])
    return {
        method: {"figures": row, "model": outputs(f"{name}/{method}", {"fusion": method})}
        for method, row in result["methods"].items()
    }


def scores(hits):
    return {Path(hit.path).name: hit.score for hit in hits}


def searches(index):
    queries = {"by text": TEXTS[0], "by picture": PICTURES[0]}
    return {kind: scores(modalign.search(index, query, **EXACT)) for kind, query in queries.items()}


def update(index):
    shutil.copy(PICTURES[1], "photos/new.png")
    updated = modalign.index(INDEXES[index], "photos", index, **EXACT)
    rows = {Path(path).name: row for path, row in zip(updated.paths, updated.embeddings, strict=True)}
    return {"embeddings": rows, **searches(index)}


def dropout_sample():
    torch.manual_seed(0)
    return torch.nn.functional.dropout(torch.ones(32)).tolist()


def assert_same(actual, expected, tolerance=1e-4, where=""):
    """A dict may have gained keys since the release."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same(actual[key], value, tolerance, f"{where}/{key}")
    elif np.asarray(expected).dtype.kind == "U":
        assert actual == expected, where
    else:
        assert np.shape(actual) == np.shape(expected), where
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, err_msg=where)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    with tarfile.open(STORED / "pretrained.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    local = json.dumps(str((folder / "local-dinov2").resolve()))
    config = folder / "pool/config.json"
    config.write_text(config.read_text().replace('"LOCAL_DINOV2"', local))
    register_encoder("patches")(Patches)
    return folder


@pytest.fixture
def pretrained(unpacked, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(unpacked / "hub"))
    without_towers = shutil.ignore_patterns("hub", "local-dinov2")
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "copy", ignore=without_towers))


@pytest.mark.parametrize("name", ["perceiver", "converter"])
def test_a_model_gives_the_same_embeddings(scratch, name):
    model = modalign.load(name, precision="float32", device="cpu")
    for modality, raws in EXPECTED["inputs"].items():
        assert_close(
            model.encode(**{modality: raws}), torch.tensor(EXPECTED[name][modality]), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("rule", ["cosine", "corrected", "reranked"])
def test_an_index_gives_the_same_hits(scratch, rule):
    hits = modalign.search(
        "index", EXPECTED["inputs"]["text"][0], rule=rule, precision="float32", device="cpu"
    )
    assert {Path(hit.path).name: hit.score for hit in hits} == pytest.approx(EXPECTED["hits"][rule], abs=1e-3)


@pytest.mark.parametrize("name", FINISHED)
def test_a_model_on_pretrained_encoders_gives_the_same_outputs(pretrained, name):
    assert_same(outputs(name, FINISHED[name]), PRETRAINED[name])


def test_tuned_layers_open_under_the_names_of_an_earlier_transformers(pretrained):
    file = Path("tuned/model-image.safetensors")
    earlier = {
        name.replace("q_proj", "attention.query").replace("o_proj", "output.dense"): tensor
        for name, tensor in load(file.read_bytes()).items()
    }
    assert any("attention.attention.query" in name for name in earlier)
    save_file(earlier, file)
    assert_same(outputs("tuned", FINISHED["tuned"]), PRETRAINED["tuned"])


def test_a_finished_run_is_not_trained_again(pretrained):
    model, steps = run("perceiver")
    assert steps == 0
    assert_same(model.encode_image(PICTURES), PRETRAINED["perceiver"]["image"])


@pytest.mark.parametrize("index", INDEXES)
def test_an_index_keeps_its_crop_for_queries_and_for_new_files(pretrained, index):
    assert_same(searches(index), PRETRAINED[index]["before"])
    assert_same(update(index), PRETRAINED[index]["after"])


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_and_ends_with_the_same_result(pretrained, name):
    result, steps = run(name)
    assert steps == PRETRAINED[name]["steps_left"]
    if dropout_sample() != PRETRAINED["dropout_sample"]:
        pytest.skip("The run resumed, but this build of torch draws other dropout masks from the same seed.")
    assert_same(outputs_of_run(name, result), PRETRAINED[name]["outputs"], tolerance=2e-3)


def test_what_was_stored_stays_out_of_int8_where_that_is_now_the_default(pretrained, monkeypatch):
    monkeypatch.setattr("modalign.hardware.cpu_has_bfloat16", lambda: False)
    models = [modalign.load("perceiver", device="cpu"), modalign.Index("zero-shot.index", device="cpu").model]
    names = [spec.name for model in models for spec in model.spec.encoders.values()]
    monkeypatch.setattr("modalign.encoders.int8.INT8_BY_DEFAULT", names)
    assert {model.encoder(name).number_format for model in models for name in ("image", "text")} == {
        "float32"
    }


def test_a_stopped_run_of_the_tiny_preset_keeps_its_learning_rate(scenes):
    experiment = Experiment(resolve_settings(preset="tiny"), load_pairs(scenes), version_1=True)
    assert experiment.main_recipe().learning_rate == 3e-3
