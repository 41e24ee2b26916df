import pytest
import torch

from modalign.encoders.tokens import Tokens

IMAGE = ["image"]


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "alibi", "scratch"])
def test_a_caption_is_the_same_alone_and_in_a_padded_batch(language_model, ragged_prefix, kind, beams):
    model = language_model(kind)
    prefix = ragged_prefix(model)
    batched = model.generate(prefix, IMAGE, beams=beams, max_new_tokens=5)
    for item in range(3):
        alone = Tokens(
            prefix.values[item][prefix.mask[item]][None], prefix.mask[item][prefix.mask[item]][None]
        )
        assert model.generate(alone, IMAGE, beams=beams, max_new_tokens=5) == [batched[item]]
    assert all(len(line.splitlines()) <= 1 for line in batched)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_embedded_prompts_suit_the_models_own_generate(language_model, ragged_prefix, kind):
    model = language_model(kind)
    prefix = ragged_prefix(model)
    ids = model.model.generate(**model.embed_prompt(prefix, IMAGE, "a <image> is"), max_new_tokens=4)
    expected = model.generate(prefix, IMAGE, "a <image> is", max_new_tokens=4)
    assert [model.tokenizer.decode(row) for row in ids.tolist()] == expected


def test_a_words_embedding_is_nearest_to_that_word(language_model):
    model = language_model("llama")
    word = model.tokenizer.encode(["dog"], joiner=" ")[0]
    (nearest,) = model.nearest_words(7 * model.model.get_input_embeddings()(torch.tensor(word)))
    assert nearest[0] == "dog" and len(set(nearest)) == 3
