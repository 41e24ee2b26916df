from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from modalign.encoders.tokens import Tokens
from modalign.kernels import has_half_weight_kernels
from modalign.language import runner
from modalign.language.generation import top_k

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


def stop_early(model):
    """Make a fifth of the vocabulary stop tokens, so that beams finish at many lengths."""
    model.tokenizer.stops += range(10, 300, 5)
    model.model.generation_config.eos_token_id = model.tokenizer.stops
    return model


def transformers_captions(model, prefix, beams, max_new_tokens, length_penalty=1.0):
    search = {"num_beams": beams, "length_penalty": length_penalty} if beams > 1 else {}
    ids = model.model.generate(**model.embed_prompt(prefix, IMAGE), max_new_tokens=max_new_tokens, **search)
    return [model.tokenizer.decode(row) for row in ids.tolist()]


@pytest.mark.parametrize("kind", ["llama", "biased", "qk-normed", "gpt2", "capped"])
def test_our_search_equals_that_of_transformers(adapted_model, ragged_prefix, monkeypatch, kind, device):
    model = stop_early(adapted_model(kind, lora_targets="all-linear").to(device))
    prefix = ragged_prefix(model)
    requests = [(1, 9), (2, 1), (3, 9, 0.0), (3, 9), (4, 9, 2.0), (2, 9, -1.0)]
    expected = [transformers_captions(model, prefix, *request) for request in requests]
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    monkeypatch.setattr(model.model, "generate", None)
    assert [model.generate(prefix, IMAGE, None, *request) for request in requests] == expected
    assert expected[2] != expected[4]
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_threads_can_write_at_once(adapted_model, ragged_prefix, monkeypatch, device):
    model = stop_early(adapted_model("llama").to(device))
    prefix, requests = ragged_prefix(model), [(1, 9), (3, 9), (4, 7, 2.0), (2, 30)]
    expected = [transformers_captions(model, prefix, *request) for request in requests]
    monkeypatch.setattr(runner, "TransformersDecoder", None)
    assert [model.generate(prefix, IMAGE, None, *request) for request in requests] == expected
    with ThreadPoolExecutor(4) as threads:
        written = threads.map(lambda request: model.generate(prefix, IMAGE, None, *request), requests * 5)
        assert list(written) == expected * 5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_half_precision_takes_our_search_too(adapted_model, ragged_prefix, monkeypatch, kind, device):
    model = adapted_model(kind, torch.bfloat16, lora_rank=0).to(device)
    monkeypatch.setattr(model.model, "generate", None)
    assert len(model.generate(ragged_prefix(model), IMAGE, beams=2, max_new_tokens=3)) == 5


@pytest.mark.skipif(not has_half_weight_kernels(), reason="needs an x86 processor")
@pytest.mark.parametrize("rank", [0, 4])
def test_half_weights_only_round_what_is_written(adapted_model, ragged_prefix, captions, monkeypatch, rank):
    exact, rounded = (adapted_model("biased", lora_rank=rank, half_weights=each) for each in (False, True))
    prefix = ragged_prefix(exact)
    monkeypatch.setattr(runner, "TransformersDecoder", None)
    found = [[row[0] for row in each.candidates(prefix, IMAGE, None, 2, 5)] for each in (exact, rounded)]
    assert found[0] != found[1]
    for ours, reference in zip(*found, strict=True):
        assert ours.text == reference.text
        assert ours.log_probability == pytest.approx(reference.log_probability, rel=2e-3)
    assert torch.equal(*(each.caption_loss(prefix, IMAGE, captions)[0] for each in (exact, rounded)))


def test_a_search_longer_than_the_window_equals_that_of_transformers(language_model, ragged_prefix):
    model = language_model("windowed")
    prefix = ragged_prefix(model)
    assert model.generate(prefix, IMAGE, None, 2, 24) == transformers_captions(model, prefix, 2, 24)


def test_generation_follows_the_adapters_as_they_learn(adapted_model, ragged_prefix, captions, device):
    model = adapted_model("llama", lora_dropout=0.5).to(device).train()
    prefix = ragged_prefix(model)
    before = model.generate(prefix, IMAGE, max_new_tokens=5)
    model.caption_loss(prefix, IMAGE, captions)[0].sum().backward()
    torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=0.1, fused=True).step()
    after = model.generate(prefix, IMAGE, max_new_tokens=5)
    assert model.training and before != after == transformers_captions(model.eval(), prefix, 1, 5)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_candidates_carry_the_scores_of_transformers(adapted_model, ragged_prefix, kind):
    model = stop_early(adapted_model(kind))
    prefix = ragged_prefix(model)
    found = model.candidates(prefix, IMAGE, beams=3, max_new_tokens=6, length_penalty=1.5)
    theirs = model.model.generate(
        **model.embed_prompt(prefix, IMAGE),
        **{"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6, "length_penalty": 1.5},
        return_dict_in_generate=True,
        output_scores=True,
    )
    scores = [candidate.score(1.5) for row in found for candidate in row[:3]]
    assert scores == pytest.approx(theirs.sequences_scores.tolist(), rel=1e-4)
    assert [row[0].text for row in found] == model.generate(prefix, IMAGE, None, 3, 6, 1.5)
    if kind == "llama":
        unpenalised = [max(row, key=lambda candidate: candidate.score(0)).text for row in found]
        assert unpenalised == model.generate(prefix, IMAGE, None, 3, 6, 0.0)


@pytest.mark.parametrize("vocabulary", [7, 256, 1_000])
def test_top_k_equals_that_of_torch(vocabulary):
    logits = torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(top_k(logits, 5), tuple(logits.topk(5)))
    tied = logits.round()
    assert torch.equal(top_k(tied, 1)[1][:, 0], tied.argmax(1))
