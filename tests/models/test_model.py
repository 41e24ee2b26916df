import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import modalign
from modalign import ModalignError
from modalign.encoders import hub
from modalign.models import folder as model_folder
from tests.training.experiments import experiment_for, frozen_towers


@pytest.fixture(scope="module")
def model(retrieval_model):
    return modalign.load(retrieval_model, precision="float32")


def test_reloaded_equals_in_memory(quick, scenes, tmp_path):
    experiment = experiment_for(quick, audio_encoder=frozen_towers()["audio_encoder"])
    made = experiment.new_model(experiment.spec("perceiver", 4), seed=3)
    model_folder.write_model(made, tmp_path)
    reloaded = modalign.load(tmp_path, precision="float32")
    inputs = {
        "text": ["a red ring"],
        "image": next(scenes.rglob("*.png")),
        "audio": next(scenes.rglob("*.wav")),
    }
    for modality, raw in inputs.items():
        assert torch.equal(reloaded.encode(**{modality: raw}), made.encode(**{modality: raw}))
    assert not (tmp_path / "model-audio.safetensors").exists()  # A frozen encoder is named, not copied.


def test_a_tower_loads_only_when_it_is_used(retrieval_model, tmp_path):
    folder = shutil.copytree(retrieval_model, tmp_path / "model")
    (folder / "model-image.safetensors").unlink()
    model = modalign.load(folder)
    assert model.encode_text("a ring").shape == (1, 64) and list(model.towers) == ["text"]
    with pytest.raises(ModalignError, match="model-image.safetensors is missing"):
        model.encode_image(Image.new("RGB", (4, 4)))


def test_every_form_of_a_picture_gives_one_embedding(model, scenes):
    file = next(scenes.rglob("*.png"))
    array = np.array(Image.open(file))
    forms = [
        file,
        str(file),
        file.read_bytes(),
        Image.open(file),
        array,
        torch.tensor(array).permute(2, 0, 1) / 255,
    ]
    embeddings = model.encode_image(forms)
    assert_close(embeddings, embeddings[:1].expand(6, -1))
    assert_close(embeddings.norm(dim=1), torch.ones(6))
    for form in forms:
        assert_close(model.encode_image(form), embeddings[:1])
    assert_close(model.encode_image(np.stack([array, array])), embeddings[:2])


def test_nothing_in_gives_nothing_out(model):
    for encode in (model.encode_text, model.encode_image, model.encode_audio):
        assert encode([]).shape == (0, 64)


@given(st.lists(st.text(max_size=40), min_size=1, max_size=5))
def test_a_text_is_the_same_alone_and_in_any_batch(model, texts):
    alone = torch.cat([model.encode_text(text) for text in texts])
    assert_close(model.encode_text(texts[::-1]).flip(0), alone, atol=1e-5, rtol=0)


@given(st.lists(st.integers(1, 20_000), min_size=1, max_size=4))
def test_a_sound_is_the_same_alone_and_in_any_batch(model, lengths):
    sounds = [(np.random.default_rng(length).uniform(-1, 1, length), 16_000) for length in lengths]
    alone = torch.cat([model.encode_audio(sound) for sound in sounds])
    assert_close(model.encode_audio(sounds[::-1]).flip(0), alone, atol=1e-5, rtol=0)


def test_classify_picks_the_nearest_label_for_pictures_and_sounds_mixed(model, scenes):
    picture, sound, labels = (
        next(scenes.rglob("*.png")),
        next(scenes.rglob("*.wav")),
        ["red", "blue", "green"],
    )
    media = torch.cat([model.encode_audio(sound), model.encode_image(picture)])
    nearest = model.similarity(media, model.encode_text([f"a {label} ring" for label in labels])).argmax(1)
    assert model.classify([sound, picture], labels, "a {} ring") == [labels[index] for index in nearest]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "upgrade modalign"),
        ({"embedding_dim": 32}, "do not fit the config"),
        ({"fusion": "os.system"}, "No fusion is named"),
        ({"encoders": 3}, "encoders"),
        ({"encoders": {}}, "encoders"),
        ({"reranker": None}, "is not expected"),
    ],
)
def test_a_folder_loads_strictly(retrieval_model, tmp_path, change, cause):
    config = shutil.copytree(retrieval_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **change}))
    with pytest.raises(ModalignError, match=cause):
        modalign.load(config.parent)


def test_a_hub_id_opens_like_a_folder(retrieval_model, model, monkeypatch):
    monkeypatch.setattr(model_folder, "download", lambda name, *_: {"someone/model": retrieval_model}[name])
    assert torch.equal(modalign.load("someone/model").encode_text("a"), model.encode_text("a"))
    fetched = {file for pattern in hub.MODEL_FOLDER_PATTERNS for file in retrieval_model.glob(pattern)}
    assert fetched >= set(retrieval_model.glob("*.safetensors"))


def test_the_wrong_kind_of_request_says_what_the_model_does(model, caption_model):
    with pytest.raises(ModalignError, match="the objective caption"):
        model.caption("a.png")
    with pytest.raises(ModalignError, match="gives no embeddings"):
        modalign.load(caption_model).encode_text("a")
    with pytest.raises(ModalignError, match="equally many"):
        model.encode(image=["a.png"], audio=[])


def test_classify_can_give_every_labels_score(model, scenes):
    picture, labels = next(scenes.rglob("*.png")), ["red", "blue", "green"]
    (scores,) = model.classify(picture, labels, scores=True)
    cosines = model.similarity(model.encode_image(picture), model.encode_text(labels))[0].tolist()
    assert scores == pytest.approx(dict(zip(labels, cosines, strict=True)))
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
