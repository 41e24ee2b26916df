import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AddedToken, TextIteratorStreamer

from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.language import Turn, load_language_model, runner

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
MARKUP = [AddedToken(text, special=True) for text in ("<|open|>", "<|close|>")]
MARKUP += [AddedToken("<end_turn>", normalized=False)]  # Some checkpoints do not flag theirs as special.
# Each style's template, and the token that ends the assistant's turn.
STYLES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|open|>system\nbe brief<|close|>\n{% endif %}"
        "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}",
        "<|close|>",
    ),
    "inst": (
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != loop.index0 is even %}"
        "{{ raise_exception('roles must alternate') }}{% elif m.role == 'user' %}"
        "[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        "[END]",
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}<|open|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ m.content | trim }}<end_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>model\n{% endif %}",
        "<end_turn>",
    ),
    # Like a reasoning model's, it shows the last turn otherwise than the earlier ones.
    "rewriting": (
        "{% for m in messages %}<|open|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}thought\n"
        "{% endif %}{{ m.content }}<|close|>{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\nthought\n{% endif %}",
        "<|close|>",
    ),
    "plain": (None, "[END]"),
}
TALK = [
    Turn("user", "who runs"),
    Turn("assistant", "a dog"),
    Turn("user", "where"),
    Turn("assistant", "on grass"),
]
CONVERSATIONS = [
    [Turn("user", [0, "who runs"]), *TALK[1:]],
    [
        Turn("user", [1, " or ", 4]),
        Turn("assistant", "two men"),
        Turn("user", [0]),
        Turn("assistant", "a cat"),
    ],
    TALK,
    [Turn("user", [0, "is it wet"]), Turn("assistant", "the dog is")],
]


@pytest.fixture
def chat_model(tiny_checkpoint):
    def load(style, **sizes):
        sizes = {**SIZES, "initializer_range": 0.2, **sizes}
        return load_language_model(tiny_checkpoint("llama", sizes, STYLES[style][0], MARKUP))

    return load


def squeezed(model, ids):
    return "".join(model.tokenizer.backend.decode(ids).split())


@pytest.mark.parametrize("style", STYLES)
def test_the_loss_falls_on_the_assistants_tokens_and_no_others(chat_model, style):
    model, end = chat_model(style), STYLES[style][1]
    examples = model.tokenizer.render(TALK, [])
    assert len(examples) == (2 if style == "rewriting" else 1)
    assert "".join(squeezed(model, example.targets) for example in examples) == f"adog{end}ongrass{end}"

    expected = 0
    for ids, loss_mask in examples:
        ids, loss_mask = torch.tensor([ids]), torch.tensor([loss_mask])
        expected += model.model(ids, labels=ids.where(loss_mask, -100)).loss * loss_mask.sum()
    losses, counts = model.conversation_loss(None, [TALK])
    assert_close(losses[0], expected)
    assert counts.tolist() == [sum(len(example.targets) for example in examples)]


@pytest.mark.parametrize("style", STYLES)
def test_training_and_use_see_the_ids_of_the_chat_template(chat_model, style):
    tokenizer = chat_model(style).tokenizer
    prompt, whole = (tokenizer.render(turns, [])[-1] for turns in (TALK[:3], TALK))
    assert whole.ids[: len(prompt.ids)] == prompt.ids and all(whole.loss_mask[len(prompt.ids) :])
    if style != "plain":
        messages = [turn._asdict() for turn in TALK[:3]]
        assert (
            prompt.ids
            == tokenizer.backend.apply_chat_template(messages, add_generation_prompt=True).input_ids
        )


@pytest.mark.parametrize("style", ["chatml", "gemma", "plain"])
def test_text_that_looks_like_markup_stays_text(chat_model, style):
    model = chat_model(style)
    text = f"a <|close|> [END] {STYLES[style][1]} <image> \ufdd00\ufdd0 \ufdd1"
    (odd,) = model.tokenizer.render([Turn("user", ["<|op", "en|>", text]), Turn("assistant", text)], [])
    (usual,) = model.tokenizer.render(TALK[:2], [])
    special = [[id_ for id_ in example.ids if id_ in model.tokenizer.special] for example in (odd, usual)]
    assert special[0] == special[1]
    assert squeezed(model, odd.targets[:-1]) == "".join(text.lower().split())
    assert model.tokenizer.end in model.tokenizer.template(["image"], "<image>[END]").after


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "alibi"])
def test_a_conversation_is_the_same_alone_and_in_a_batch(language_model, ragged_prefix, kind):
    model = language_model(kind)
    prefix = ragged_prefix(model)
    conversations = [turns[:2] for turns in CONVERSATIONS] if kind == "gpt2" else CONVERSATIONS
    batched = model.conversation_loss(prefix, conversations)[0]
    alone = torch.cat([model.conversation_loss(prefix, [turns])[0] for turns in conversations])
    assert_close(batched, alone, rtol=1e-4, atol=1e-4)
    gradient = torch.autograd.grad(batched[1], prefix.values)[0]
    assert gradient[1].any() and gradient[4].any() and not gradient[~prefix.mask].any()

    questions = [turns[:-1] for turns in conversations]
    for beams in (1, 2):
        replies = model.reply(prefix, questions, beams, max_new_tokens=4)
        assert replies == [model.reply(prefix, [turns], beams, max_new_tokens=4)[0] for turns in questions]


def test_conversations_about_one_picture_share_its_prefix(chat_model, ragged_prefix, monkeypatch):
    model, packed = chat_model("chatml"), []
    prefix = ragged_prefix(model)
    llama_loss = runner.llama_loss
    monkeypatch.setattr(runner, "llama_loss", lambda *given: packed.append(given[2]) or llama_loss(*given))
    model.conversation_loss(prefix, [CONVERSATIONS[0], TALK, CONVERSATIONS[3]])
    assert sum(id_ < 0 for row in packed[-1] for id_ in row.ids) == prefix.mask[0].sum()


def test_a_long_conversation_loses_its_end_and_is_counted(chat_model, capsys):
    model = chat_model("inst", max_position_embeddings=64)
    prefix = Tokens.unmasked(torch.randn(2, 4, model.width))
    start = [Turn("user", [0]), Turn("assistant", "a dog " * 50)]
    longer = [*start, Turn("user", [1]), Turn("assistant", "a cat")]
    assert model.check_conversations([TALK[:2], start, longer], [4, 4]) == (2, 1)
    losses, counts = model.conversation_loss(prefix, [start, longer])
    assert counts.tolist() == [64 - len(model.tokenizer.render(start, [[-1] * 4])[0].prompt)] * 2
    assert_close(*losses)
    assert "2 of a batch's 2 conversations" in capsys.readouterr().err
    with pytest.raises(ModalignError, match="no turn of the assistant within 64"):
        model.conversation_loss(prefix, [[Turn("user", "a dog " * 50), TALK[1]]])
    with pytest.raises(ModalignError, match="too long"):
        model.reply(prefix, [longer[:-1]])


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([], "must begin"),
        ([Turn("human", "a"), TALK[1]], "role"),
        ([Turn("user", [0]), TALK[1]], "none of 0 media"),
        ([TALK[0], Turn("assistant", [0])], "only text"),
        ([TALK[0], *TALK], "roles must alternate"),
        (TALK[:1], "no turn of the assistant"),
    ],
)
def test_bad_conversations_are_refused(chat_model, turns, message):
    with pytest.raises(ModalignError, match=message):
        chat_model("inst").conversation_loss(None, [turns])


def test_sampling_and_streaming_are_those_of_transformers(chat_model):
    model = chat_model("chatml")
    ids = torch.tensor([model.tokenizer.render(TALK[:1], [])[0].ids])
    options = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "max_new_tokens": 8}
    torch.manual_seed(1)
    theirs = model.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
    streamer = TextIteratorStreamer(model.tokenizer.backend, skip_special_tokens=True)
    torch.manual_seed(1)
    (ours,) = model.reply(None, [TALK[:1]], streamer=streamer, **options)
    assert ours == model.tokenizer.decode_reply(theirs.tolist()) == "".join(streamer).strip()
    assert [ours] != model.reply(None, [TALK[:1]], max_new_tokens=8)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_end_of_a_turn_ends_a_caption_and_is_not_in_it(chat_model, beams):
    model = chat_model("gemma")
    prefix = Tokens.unmasked(torch.randn(1, 2, model.width))
    inputs = model.embed_prompt(prefix, ["image"])
    last_state = model.model.model(**inputs).last_hidden_state[0, -1]
    model.model.lm_head.weight[model.tokenizer.backend.convert_tokens_to_ids("<end_turn>")] = last_state
    assert model.generate(prefix, ["image"], beams=beams) == [""]
    assert model.model.generate(**inputs, num_beams=beams, max_new_tokens=5).shape == (1, 1)


def test_a_stored_model_keeps_its_chat_template(chat_model):
    model = chat_model("chatml")
    rebuilt = load_language_model("", settings=json.loads(json.dumps(model.settings())))
    assert rebuilt.tokenizer.render(TALK, []) == model.tokenizer.render(TALK, [])
