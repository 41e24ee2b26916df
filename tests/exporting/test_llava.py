import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import modalign
from modalign import ModalignError
from modalign.cli import main
from modalign.exporting import llava
from modalign.language import Turn
from modalign.training.recipe import RECIPES
from tests.tiny_checkpoints import tiny_checkpoint

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} : {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant :{% endif %}"
)


def picture(number, size):
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (*size, 3), dtype=np.uint8))


@pytest.fixture(scope="module", params=["caption dinov2", "plain siglip", "chat clip"])
def exported(request, quick, tmp_path_factory):
    kind, tower = request.param.split()
    folder = tmp_path_factory.mktemp("llava")
    language_model = shutil.copytree(tiny_checkpoint("llama"), folder / "language model")
    if kind == "chat":
        (language_model / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    texts = [
        {"caption": f"a {word}"} if kind == "caption" else {"question": "the colour", "answer": word}
        for word in ("red", "dog")
    ]
    rows = [{"image": picture(number, (30, 40)), **texts[number % 2]} for number in range(20)]
    towers = {"image_encoder": str(tiny_checkpoint(tower)), "language_model": str(language_model)}
    settings = {**quick, **towers, "data": rows, "objective": "caption" if kind == "caption" else "answer"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RECIPES, "words", replace(RECIPES["words"], epochs=2, step_range=(1, 2)))
        model = modalign.train(**settings, fusion="llava", learning_rate=1e-2, out=folder / "model")
    assert main(["export", str(model.folder), "--format", "transformers", "--out", str(folder / "out")]) == 0
    return model, folder / "out"


def test_stock_transformers_gives_our_logits_and_our_text(exported):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, folder = exported
    stock, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    shown = picture(99, model.encoder("image").input_size)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": shown}, {"type": "text", "text": "a cat"}]}
    ]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    if model.spec.language.task == "answer":
        own = model.language_model.embed_conversations(
            model.tokens(image=shown), [[Turn("user", [0, "a cat"])]]
        )
        text = model.chat(messages)
    else:
        own, (text,) = model.prompt_inputs(image=shown), model.caption(shown)
    with torch.no_grad():
        expected = model.language_model.model(**own).logits
        assert_close(stock(**inputs).logits[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)
    written = stock.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(written, skip_special_tokens=True).strip() == text
    assert not list(folder.glob("*.py")) and not list(folder.glob("adapter*"))


def test_an_export_that_differs_from_us_leaves_nothing(exported, tmp_path, monkeypatch):
    fold = llava._folded_projection

    def shifted(model):
        first, second = fold(model)
        second.bias.data += 1
        return first, second

    monkeypatch.setattr(llava, "_folded_projection", shifted)
    with pytest.raises(ModalignError, match="logits differ"):
        modalign.export(exported[0], tmp_path / "out", format="transformers")
    assert not (tmp_path / "out").exists()


def test_what_no_stock_class_holds_is_refused_with_what_does(caption_model, retrieval_model, tmp_path):
    with pytest.raises(ModalignError, match="perceiver fusion.*ONNX.*peft"):
        modalign.export(caption_model, tmp_path / "out", format="transformers")
    with pytest.raises(ModalignError, match="retrieval model.*ONNX"):
        modalign.export(retrieval_model, tmp_path / "out", format="transformers")
    with pytest.raises(ModalignError, match="format must be onnx or transformers"):
        modalign.export(caption_model, tmp_path / "out", format="gguf")
