import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import modalign
from modalign import ModalignError
from modalign.cli import main
from modalign.datasets import load_pairs
from modalign.training import captioning
from modalign.training.recipe import RECIPES
from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import before_stage, experiment_for, frozen_towers, one_step

COLOURS = ["red", "green", "blue", "yellow"]


def picture(number):
    shade = Image.new("RGB", (32, 32), COLOURS[number % 4])
    shade.putpixel((number % 32, number // 32), (1, 2, 3))
    return shade


def message(role, *parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("questions"), ["image,question,answer,split"]
    for number in range(96):
        picture(number).save(folder / f"{number}.png")
        split = "train" if number < 64 else "val" if number < 76 else "test"
        lines.append(f"{number}.png,What colour is it?,{COLOURS[number % 4]},{split}")
        lines.append(f"{number}.png,Is it red?,{'no' if number % 4 else 'yes'},{split}")
    (folder / "questions.csv").write_text("\n".join(lines))
    return folder / "questions.csv"


@pytest.fixture(scope="module")
def comparison(quick, questions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    settings = {**quick, "data": questions, "epochs": 20, "batch_size": 16}
    return folder, modalign.compare(**settings, methods="converter", seeds=1, out=folder)


def test_questions_select_the_objective_and_sight_beats_the_blind_control(comparison):
    folder, results = comparison
    assert (results["objective"], list(results["methods"])) == ("answer", ["converter", "blind"])
    assert results["methods"]["converter"]["accuracy"] > 90 and results["methods"]["blind"]["accuracy"] <= 50
    assert (
        results["differences"]["converter-blind"]["measurable"] and results["recommendation"] == "converter"
    )
    assert "What colour is it?" in (folder / "report.html").read_text()


def test_ask_chat_evaluate_and_the_command_agree(comparison, questions, capsys):
    folder, results = comparison
    model = modalign.load(folder / "converter", precision="float32")
    files = [questions.parent / f"{number}.png" for number in range(80, 84)]
    assert [model.ask("What colour is it?", image=file) for file in files] == COLOURS
    assert model.chat([message("user", files[1], "What colour is it?")]) == "green"
    assert modalign.evaluate(model, questions)["accuracy"] == results["methods"]["converter"]["accuracy"]
    capsys.readouterr()
    assert main(["ask", str(model.folder), str(files[2]), "--question", "What colour is it?"]) == 0
    assert capsys.readouterr().out == "blue\n"


def test_an_answer_is_the_same_alone_and_in_a_batch(comparison):
    model = modalign.load(comparison[0] / "converter", precision="float32")
    chats = [
        [message("user", picture(0), "Is it red?")],
        [message("user", "What colour is it?")],
        [message("user", picture(1), "or", picture(2), "What colour is it?")],
        [
            message("user", picture(3), "Is it red?"),
            message("assistant", "no"),
            message("user", "What colour is it?"),
        ],
    ]
    assert model.chat(chats) == [model.chat(chat) for chat in chats]


def test_a_reply_can_be_sampled_and_streamed(comparison):
    from transformers import TextIteratorStreamer

    model = modalign.load(comparison[0] / "converter", precision="float32")
    streamer = TextIteratorStreamer(model.language_model.tokenizer.backend, skip_special_tokens=True)
    reply = model.ask("What colour is it?", image=picture(1), streamer=streamer)
    assert "".join(streamer).strip() == reply == "green"
    assert (
        len(
            {
                model.ask("What colour is it?", image=picture(1), do_sample=True, temperature=9.0)
                for _ in range(3)
            }
        )
        > 1
    )


def test_a_saved_copy_answers_alike_and_remembers_its_training_data(comparison, questions, tmp_path):
    model = modalign.load(comparison[0] / "converter", precision="float32")
    copy = modalign.load(model.save(tmp_path / "copy"), precision="float32")
    assert copy.ask("What colour is it?", image=picture(3)) == "yellow"
    assert modalign.evaluate(copy, questions, split="all")["items"] == 20
    with pytest.raises(ModalignError, match="Nothing was changed"):
        model.save(questions.parent)


@pytest.fixture
def conversations():
    rows = []
    for number in range(12):
        first, second = picture(2 * number), picture(2 * number + 1)
        turns = [message("user", first, "and", second, "Which?"), message("assistant", "the first")]
        turns += [message("user", "Why?"), message("assistant", "it is " + COLOURS[number % 4])]
        split = "train" if number < 8 else "val" if number < 10 else "test"
        alone = [message("user", f"Count to {number}"), message("assistant", "no")]
        rows += [{"messages": turns, "split": split}, {"messages": alone, "split": split}]
    return rows


def test_several_pictures_several_turns_and_text_alone_train_with_adapters(
    quick, conversations, tmp_path, monkeypatch
):
    monkeypatch.setitem(RECIPES, "words", replace(RECIPES["words"], epochs=2, step_range=(1, 2)))
    settings = {
        **quick,
        **frozen_towers(),
        "data": conversations,
        "language_model": str(tiny_checkpoint("llama")),
    }
    model = modalign.train(**settings, out=tmp_path)
    assert model.spec.language.settings["lora_targets"] == "all-linear"
    assert modalign.evaluate(model, conversations)["questions"] == 6


def test_a_large_model_takes_conversations_in_several_passes(quick, conversations, monkeypatch):
    model, stage = before_stage(experiment_for(quick, data=conversations, objective="answer"))
    whole = one_step(model, stage, torch.arange(12))
    model.language_model.runner.is_large = True
    monkeypatch.setattr(captioning, "LARGE_MODEL_PASS_TOKENS", 40)
    assert len(list(stage.batches(torch.arange(12), 0))) > 2
    assert_close(one_step(model, stage, torch.arange(12)), whole, atol=1e-5, rtol=1e-3)


def test_a_step_of_text_alone_leaves_the_fusion_alone(quick, conversations):
    model, stage = before_stage(experiment_for(quick, data=conversations, objective="answer"))
    for items, reaches_fusion in (([1, 3], False), ([0, 1], True)):
        _, gradients = one_step(model, stage, torch.tensor(items))
        assert (
            any(value.any() for name, value in gradients.items() if name.startswith("fusion"))
            == reaches_fusion
        )


def test_a_split_by_question_is_scored_on_known_pictures(quick, tmp_path):
    rows = [
        {"image": picture(number), "question": f"{split} question", "answer": "yes", "split": split}
        for number in range(6)
        for split in ("train", "val", "test")
    ]
    model = modalign.train(**{**quick, "data": rows}, out=tmp_path)
    assert [modalign.evaluate(model, rows, split=split)["items"] for split in ("test", "all")] == [6, 6]


def test_a_caption_model_can_be_the_start_of_a_question_model(quick, questions, tmp_path):
    rows = [
        {"image": picture(number), "caption": f"a {COLOURS[number % 4]} one"} for number in range(100, 130)
    ]
    rows = [
        row | {"split": "train" if place > 3 else "val" if place > 1 else "test"}
        for place, row in enumerate(rows)
    ]
    source = modalign.train(**{**quick, "data": rows}, objective="caption", out=tmp_path / "captions")
    settings = {**quick, "data": questions, "init_from": source.folder, "learning_rate": 1e-12}
    model = modalign.train(**settings, out=tmp_path / "answers")
    assert_close(*(each.tokens(image=picture(0)).values for each in (model, source)))
    assert json.loads((tmp_path / "answers" / "config.json").read_text())["language"]["task"] == "answer"


def test_an_objective_that_does_not_suit_the_data_is_refused(quick, questions, tmp_path):
    with pytest.raises(ModalignError, match="holds questions or conversations"):
        modalign.train(**{**quick, "data": questions}, objective="retrieval", out=tmp_path)
    with pytest.raises(ModalignError, match="question"):
        modalign.train(**quick, objective="answer", out=tmp_path)


def talk(split, *texts, number=None):
    turns = [message(("user", "assistant")[place % 2], text) for place, text in enumerate(texts)]
    if number is not None:
        turns[0] = message("user", picture(number), texts[0])
    return {"messages": turns, "split": split}


def test_held_out_splits_of_text_alone_and_a_frozen_model_make_a_report(quick, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(RECIPES, "words", replace(RECIPES["words"], epochs=1, step_range=(1, 1)))
    rows = [talk("train", f"a {n}", "red", number=n if n % 2 else None) for n in range(4)]
    rows += [talk(split, f"{split} {n}", "red") for split in ("val", "test") for n in range(2)]
    rows.append(talk("test", "a dog", "red", "a cat " * 200, "dog"))
    towers = {**frozen_towers(), "language_model": str(tiny_checkpoint("llama")), "lora_rank": 0}
    settings = {**quick, **towers, "data": rows, "batch_size": 1, "epochs": 1, "beams": 3}
    results = modalign.compare(**settings, methods="converter", seeds=1, out=tmp_path)
    assert (results["methods"]["converter"]["questions"], results["methods"]["converter"]["too_long"]) == (
        4,
        1,
    )
    assert "1 of 4 questions do not fit" in capsys.readouterr().err and "--beams 3" in results["command"]


def test_a_conversation_in_two_splits_is_not_trained_on():
    rows = [talk("train", "same", "red", number=0), talk("train", "other", "red", number=0)]
    rows += [talk("val", "one", "red", number=1), talk("test", "same", "red", number=0)]
    (trained,) = load_pairs(rows).split("train")
    assert [each.turns[0].text for each in trained.conversations] == ["other"]


def test_wrong_arguments_are_named_as_python_spells_them(comparison, questions):
    model = modalign.load(comparison[0] / "converter")
    with pytest.raises(ModalignError, match="images is no option of a reply; did you mean image"):
        model.ask("What?", images=[picture(0)])
    assert model.ask("Is it red?", image=None) == model.chat([{"role": "user", "content": "Is it red?"}])
    with pytest.raises(ModalignError, match="`answer_column`") as refusal:
        modalign.train(questions, answer_column="reply")
    assert "--" not in str(refusal.value)
