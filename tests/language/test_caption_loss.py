import pytest
import torch

from modalign.encoders.tokens import Tokens
from modalign.language import runner
from modalign.language.loss import cross_entropy, pack
from modalign.language.prompts import Example

FAST = ["llama", "gpt2", "t5", "capped", "scratch"]
PLAIN = ["alibi", "windowed", "convolutional"]
IMAGE = ["image"]


def loss_and_gradient(loss_function, prefix, captions, prompt=None):
    losses, counts = loss_function(prefix, IMAGE, captions, prompt)
    weights = torch.arange(1.0, len(losses) + 1)
    return losses, counts, torch.autograd.grad(losses @ weights, prefix.values)[0]


@pytest.mark.parametrize("prompt", [None, "the <image> is"])
@pytest.mark.parametrize("kind", FAST + PLAIN)
def test_loss_and_gradient_equal_the_plain_ones(language_model, ragged_prefix, captions, kind, prompt):
    model = language_model(kind)
    prefix = ragged_prefix(model)
    captions = [[*captions[0], "a dog " * 10], *captions[1:]]
    fast = loss_and_gradient(model.caption_loss, prefix, captions, prompt)
    plain = loss_and_gradient(model.plain_caption_loss, prefix, captions, prompt)
    torch.testing.assert_close(fast, plain, rtol=1e-3, atol=1e-3)
    assert fast[2][prefix.mask].any() and not fast[2][~prefix.mask].any()


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in FAST), ("llama", torch.bfloat16)]
)
def test_usual_models_take_the_fast_path(language_model, ragged_prefix, captions, monkeypatch, kind, dtype):
    model = language_model(kind) if dtype == torch.float32 else language_model(kind, dtype)
    monkeypatch.delattr(runner, "plain_loss")
    with torch.inference_mode():
        losses, _ = model.caption_loss(ragged_prefix(model), IMAGE, captions)
    assert losses.dtype == torch.float32 and losses.isfinite().all()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "alibi", "scratch"])
def test_plain_loss_equals_that_of_transformers(language_model, ragged_prefix, captions, kind):
    model = language_model(kind)
    prefix = ragged_prefix(model)
    losses, counts = model.plain_caption_loss(prefix, IMAGE, captions)

    inputs = model.embed_prompt(Tokens(prefix.values[1:2], prefix.mask[1:2]), IMAGE)
    embeddings = inputs["inputs_embeds"]
    words = model.tokenizer.backend(captions[1][0], add_special_tokens=False)["input_ids"]
    labels = torch.tensor([[*words, model.tokenizer.end]])
    assert counts[1] == labels.numel()
    if not model.encoder_decoder:
        ignored = torch.full(embeddings.shape[:2], -100)
        embeddings = torch.cat([embeddings, model.model.get_input_embeddings()(labels)], dim=1)
        labels = torch.cat([ignored, labels], dim=1)
    torch.testing.assert_close(
        losses[1] / counts[1], model.model(inputs_embeds=embeddings, labels=labels).loss
    )


def test_long_captions_are_cut_to_the_context_with_one_note(language_model, capsys):
    model = language_model("gpt2")
    prefix = Tokens(torch.randn(1, 4, model.width), torch.ones(1, 4, dtype=torch.bool))
    room = 64 - model.embed_prompt(prefix, IMAGE)["attention_mask"].sum()
    long = model.caption_loss(prefix, IMAGE, [["a dog " * 100]])
    model.caption_loss(prefix, IMAGE, [["a dog " * 100]])
    fitting = model.tokenizer.decode(model.tokenizer.encode(["a dog " * 100])[0][: room - 1])
    assert long[1] == room
    torch.testing.assert_close(long, model.caption_loss(prefix, IMAGE, [[fitting]]))
    assert capsys.readouterr().err.count("Cut 1 of") == 1


def test_packing_shares_prefixes_and_leading_words():
    examples = [
        [Example.of([1, -1, -2], [5, 6, 2]), Example.of([1, -1, -2], [5, 7, 2])],
        [Example.of([1, -3], [5, 2])],
        [Example.of([1, -4], [5, 2])],
    ]
    rows = pack(examples, width=576, max_length=100)
    assert sum(len(row.ids) for row in rows) <= 11
    assert sum(len(row.targets) for row in rows) == 10
    assert pack(examples, width=576, max_length=5) is None


def test_a_group_too_long_for_a_row_is_split():
    group = [Example.of([1, -1], [id_, 3, 4, 2]) for id_ in range(10, 30)]
    rows = pack([group], width=576, max_length=20)
    assert max(len(row.ids) for row in rows) <= 20
    assert sorted(index for row in rows for _, _, index in row.targets) == sorted([*range(20)] * 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunked_cross_entropy_equals_torch(dtype):
    logits = (5 * torch.randn(7, 100_000)).to(dtype).requires_grad_()
    rows, words, weights = torch.tensor([0, 0, 3, 6]), torch.tensor([4, 9, 4, 0]), torch.rand(4)
    ours = cross_entropy(logits, rows, words)
    reference = torch.nn.functional.cross_entropy(logits.float()[rows], words, reduction="none")
    torch.testing.assert_close(ours, reference, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(losses @ weights, logits)[0] for losses in (ours, reference)]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-6)
