import pytest
import torch
import transformers

from modalign import ModalignError
from modalign.encoders import LstmEncoder, TextEncoder, load_encoder
from modalign.explanation.sentences import follow_word, read
from modalign.explanation.words import SentencePair, choose_sentences
from modalign.explanation.worked_example import work_through

PAIR = SentencePair("the river bank", "the bank, she said", "bank")


def test_cat_gets_two_vectors():
    long, short = work_through("The cat sat"), work_through("The cat")
    assert long.scores[1].tolist() == [0, 1, 1]
    torch.testing.assert_close(long.scores.softmax(-1), long.weights)
    assert long.outputs[1].tolist() == pytest.approx([0.5777, 0.8446] * 2, abs=5e-5)
    assert short.outputs[1].tolist() == pytest.approx([0.2689, 0.7311] * 2, abs=5e-5)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_weights_give_what_each_layer_computed(norm_first):
    encoder = TextEncoder(width=16, layers=2, heads=2, norm_first=norm_first).eval()
    calls = []
    for layer in encoder.stack.layers:
        layer.self_attn.register_forward_hook(lambda *call: calls.append(call))
    reading = read(encoder, PAIR.text, "bank")
    assert len(calls) == 2
    for weights, (layer, arguments, output) in zip(reading.attention, calls, strict=True):
        mixed = weights @ layer.project(arguments[0])[2]
        torch.testing.assert_close(layer.out_proj(mixed.transpose(1, 2).flatten(2)), output)
    assert "".join(reading.pieces[place] for place in reading.places) == "␣bank"


@torch.no_grad()
def test_pretrained_weights_are_those_of_transformers(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "river", "ba", "##nk"]
    transformers.BertTokenizer(vocab={word: one for one, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=9, initializer_range=0.5, attn_implementation="eager", **sizes
    )
    reference = transformers.BertModel(config).eval()
    reference.save_pretrained(tmp_path)
    encoder = load_encoder(tmp_path, precision="float32")

    reading = read(encoder, PAIR.text, "BANK")
    expected = reference(torch.tensor([[2, 5, 6, 7, 8, 3]]), output_attentions=True)
    assert reading.places == range(3, 5)
    torch.testing.assert_close(torch.stack(reading.attention), torch.cat(expected.attentions))
    torch.testing.assert_close(reading.contextual, expected.last_hidden_state[0, 3:5].mean(0))
    assert encoder.model.config._attn_implementation == "sdpa"


@torch.no_grad()
def test_an_lstm_has_context_but_no_attention():
    followed = follow_word(LstmEncoder.for_training([PAIR.text], width=16), PAIR)
    assert followed.recurrent and not followed.readings[0].attention
    assert followed.cosine("fixed") == pytest.approx(1)
    assert followed.cosine("contextual") < 0.999


def test_a_word_that_the_encoder_cuts_off():
    with pytest.raises(ModalignError, match="beyond the 8 tokens"):
        read(TextEncoder(width=16, layers=1, max_length=8), PAIR.text, "bank")


def test_what_is_not_given_is_filled_in():
    assert choose_sentences(None, None, None).word == "bank"
    assert choose_sentences("a green ring", None, None) == SentencePair("a green ring", "green", "green")
    assert choose_sentences("a green ring", "Ring a bell", None).word == "ring"
    assert choose_sentences("猫在睡觉", "我的猫", None).word == "猫"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("a bank", "a banker", "bank"), "'bank' is not in 'a banker'"),
        (("a bank", "the river", None), "share no word"),
        ((" ?", None, None), "with a word in it"),
    ],
)
def test_sentences_that_do_not_suit(given, message):
    with pytest.raises(ModalignError, match=message):
        choose_sentences(*given)
