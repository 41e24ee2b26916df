import shutil
from dataclasses import replace

import pytest
import torch

import modalign
from modalign import ModalignError, explain
from modalign.encoders import TextEncoder
from modalign.explanation import subjects
from modalign.models.model import build_model
from scripts import compare_lstm


@pytest.fixture
def page(tmp_path):
    return lambda *models, **options: explain(*models, **options, out=tmp_path / "page.html").read_text(
        "utf-8"
    )


@pytest.fixture
def picture(scenes):
    return scenes / "images/train-0000.png"


def test_with_nothing_downloaded_the_page_says_untrained(page, monkeypatch):
    monkeypatch.setattr(subjects, "DEFAULT_TEXT_ENCODER", "nobody/not-downloaded")
    html = page()
    assert "[0.5777, 0.8446, 0.5777, 0.8446]" in html and "[0.2689, 0.7311, 0.2689, 0.7311]" in html
    assert "could not be fetched" in html and "untrained" in html and "cosine 1.000" in html
    assert html.count("<figcaption>Head ") == 6 * 4


def test_an_lstm_says_that_it_has_no_attention(page):
    assert "An LSTM has no attention" in page(text_encoder="lstm")


def test_an_encoder_in_training_is_read_without_dropout_and_left_so(page):
    encoder = TextEncoder(width=16, layers=1, dropout=0.5)
    first = page(text_encoder=encoder)
    assert encoder.training
    assert page(text_encoder=encoder.eval()) == first


def test_a_comparison_shows_both_and_text_stays_text(
    page, tmp_path, scenes, retrieval_model, converter_model
):
    shutil.copytree(retrieval_model, tmp_path / "run/perceiver")
    shutil.copytree(converter_model, tmp_path / "run/converter")
    picture = shutil.copy(scenes / "images/train-0000.png", tmp_path / '"><marquee>.png')
    media = [picture, scenes / "audio/train-0000.wav"]
    html = page(tmp_path / "run", media=media, text="<script>green</script> {{ 7 * 7 }}")
    assert "<script" not in html and "<marquee" not in html
    assert "&lt;script&gt;green&lt;/script&gt; {{ 7 * 7 }}" in html
    assert "Latent 4" in html and "Late interaction" in html and "<b>green</b>" in html


def test_a_long_sound_is_cut_and_a_converter_asks_for_text(page, converter_model):
    html = page(converter_model, media=(torch.randn(11 * 16_000) / 10, 16_000))
    assert "(first 10 s)" in html and "in 250 steps" in html and "Give a caption" in html


def test_a_caption_model_shows_its_nearest_words(page, caption_model, picture):
    model = modalign.load(caption_model)
    html = page(model, media=picture, text_encoder="lstm")
    assert html.count('class="word"') == 3 * model.spec.num_tokens


def test_cca_has_nothing_to_draw(page, converter_model, picture):
    spec = replace(modalign.load(converter_model).spec, fusion="cca", start="cca", reranker=None)
    assert "A cca model has no fusion module" in page(build_model(spec, torch.device("cpu")), media=picture)


def test_mistakes(page, tmp_path, picture, retrieval_model):
    with pytest.raises(ModalignError, match="need a trained model"):
        page(media=picture)
    with pytest.raises(ModalignError, match="gone.png does not exist"):
        page(retrieval_model, media=tmp_path / "gone.png")
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(ModalignError, match="not an HTML file"):
        explain(out=notes)
    assert notes.read_text() == "mine"


def test_the_lstm_script_shows_that_order_needs_positions(capsys):
    compare_lstm.main(["--distances", "2", "--steps", "40", "--seeds", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    order = {row[0]: int(row[-1].split()[0]) for row in rows}
    assert min(order["LSTM"], order["transformer"]) > 80 > 60 > order["transformer, no positions"]
