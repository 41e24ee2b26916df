import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from modalign.encoders.tokens import Tokens
from modalign.errors import ModalignError
from modalign.language.prompts import PromptTokenizer


@pytest.mark.parametrize(
    ("modalities", "prompt"),
    [
        (["image"], "A photo of"),
        (["image"], "<audio>"),
        (["image"], "<image><image>"),
        (["image"], "<image> <audio>"),
        (["image", "audio"], "<image>"),
        (["depth"], "<image>"),
    ],
)
def test_placeholders_must_match_the_inputs(language_model, modalities, prompt):
    with pytest.raises(ModalignError, match=f"must hold <{modalities[0]}>"):
        language_model("llama").check_prompt(modalities, prompt, prefix_tokens=4)


def test_what_is_too_long_is_refused(language_model, ragged_prefix):
    model = language_model("gpt2")
    model.check_prompt(["image"], None, prefix_tokens=16)
    with pytest.raises(ModalignError, match="at most 64 tokens"):
        model.check_prompt(["image"], None, prefix_tokens=40)
    with pytest.raises(ModalignError, match="too long"):
        model.embed_prompt(ragged_prefix(model), ["image"], "<image>" + " dog" * 70)
    with pytest.raises(ModalignError, match="too long"):
        model.generate(ragged_prefix(model), ["image"], max_new_tokens=60)


def test_a_prefix_of_another_width_is_refused(language_model):
    with pytest.raises(ModalignError, match="output_dim=32"):
        language_model("llama").embed_prompt(Tokens(torch.ones(1, 2, 5), torch.ones(1, 2).bool()), ["image"])


def test_the_prefix_goes_in_at_the_first_placeholder_and_rows_are_left_padded(language_model, ragged_prefix):
    model = language_model("llama")
    prefix = ragged_prefix(model)
    inputs = model.embed_prompt(prefix, ["image", "audio"], "a<audio> dog<image> runs")
    before, after = (
        model.model.get_input_embeddings()(
            torch.tensor(model.tokenizer.backend(text, add_special_tokens=False).input_ids)
        )
        for text in (model.tokenizer.backend.bos_token + "a", " dog runs")
    )
    expected = torch.cat([before, prefix.values[1, [0, 2]], after])
    assert inputs["attention_mask"][1].tolist() == [0, 0] + [1] * len(expected)
    torch.testing.assert_close(inputs["inputs_embeds"][1, 2:], expected)


@pytest.mark.parametrize("kind", ["llama", "scratch"])
def test_captions_stay_text(language_model, kind):
    tokenizer = language_model(kind).tokenizer
    caption = f"a <image> {tokenizer.backend.eos_token} dog"
    (ids,) = tokenizer.encode([caption])
    assert not tokenizer.special & set(ids)
    assert tokenizer.decode(ids).lower() == caption.lower()


def test_an_end_token_that_is_also_a_piece_stays_text():
    pieces = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", "</s>", *"a</s>"]], unk_id=0))
    pieces.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", unk_token="<unk>")
    assert PromptTokenizer(backend, encoder_decoder=True).encode(["a </s>"]) == [[2, 3, 4, 5, 6]]


def test_the_length_to_write_follows_the_captions_and_the_context(language_model):
    model = language_model("gpt2")
    short, middle, long = (
        model.length_to_write(["image"], None, 4, ["a", " ".join(["dog"] * words)]) for words in (1, 40, 500)
    )
    assert short == 32 < middle <= long < 64
    model.check_prompt(["image"], None, 4, long)


def test_content_words_tell_items_apart(language_model):
    model = language_model("llama")
    ids, places = model.content_words([["A dog runs.", "a Dog"], ["a girl"], ["a dog, a girl"]])
    words = [[model.tokenizer.decode([ids[place]]) for place in item] for item in places]
    assert words == [["dog", "runs", "dog"], ["girl"], ["dog", "girl"]]
    assert ids[places[1][0]] == model.tokenizer.encode(["a girl"])[0][1]
    assert torch.equal(model.word_embeddings(ids), model.model.get_input_embeddings()(ids))


def test_content_words_need_no_spaces_and_no_second_item(language_model):
    model = language_model("llama")
    _, (dog, cat) = model.content_words([["一只狗在跑"], ["一只猫在跑"]])
    assert dog and cat and not set(dog) & set(cat)
    assert len(model.content_words([["a dog"]])[0]) == 2
