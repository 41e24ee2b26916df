import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from modalign import kernels
from tests.encoders.samples import PRETRAINED, RATE, SAMPLES, new_encoder, noise, tiny_encoder
from tests.tiny_checkpoints import tiny_checkpoint

TEXTS, PICTURES = SAMPLES["text"], SAMPLES["image"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def theirs(kind, preprocessor):
    folder = tiny_checkpoint(kind)
    return transformers.AutoModel.from_pretrained(folder).eval(), preprocessor.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["bert", "sentence-transformers", "roberta", "t5", "llama"])
def test_text_tokens(kind):
    model, tokenizer = theirs(kind, transformers.AutoTokenizer)
    model = model.encoder if kind == "t5" else model
    expected = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    assert_close(tiny_encoder(kind, "text").encode(TEXTS).rows(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet", "timm", "timm-vit"])
def test_picture_tokens(kind):
    model, processor = theirs(kind, transformers.AutoImageProcessor)
    hidden = model(**processor(PICTURES, return_tensors="pt")).last_hidden_state
    expected = hidden if hidden.dim() == 3 else hidden.permute(0, 2, 3, 1).flatten(1, 2)
    assert_close(
        tiny_encoder(kind, "image", crop=True).encode(PICTURES).values, expected, atol=1e-5, rtol=1e-5
    )


def test_a_masked_autoencoder_keeps_every_patch():
    assert tiny_encoder("mae", "image").encode(PICTURES).values.shape == (3, 17, 32)


@pytest.mark.parametrize(("kind", "padding"), [("siglip", "max_length"), ("clip", "longest")])
def test_an_aligned_towers_first_token_is_its_embedding(kind, padding):
    model, tokenizer = theirs(kind, transformers.AutoTokenizer)
    processor = transformers.AutoImageProcessor.from_pretrained(tiny_checkpoint(kind))
    ids = tokenizer(TEXTS, padding=padding, truncation=True, max_length=64, return_tensors="pt").input_ids
    expected = {
        "text": model.get_text_features(input_ids=ids),
        "image": model.get_image_features(**processor(PICTURES, return_tensors="pt")),
    }
    for modality, features in expected.items():
        encoder = tiny_encoder(kind, modality, **({"crop": True} if modality == "image" else {}))
        assert encoder.aligned
        first = encoder.encode(SAMPLES[modality]).values[:, 0]
        assert_close(first, features.pooler_output, atol=1e-5, rtol=1e-5)


def test_whisper_at_its_full_window():
    model, extractor = theirs("whisper", transformers.AutoFeatureExtractor)
    encoder, clip = tiny_encoder("whisper", "audio"), noise(extractor.n_samples)
    clip[: RATE // 2] = 0  # Silence meets the floor of the dynamic range.
    features = extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
    assert_close(encoder.prepare((clip, RATE)), features[0].T, atol=1e-5, rtol=1e-5)
    expected = model.encoder(features).last_hidden_state
    assert_close(encoder.encode((clip, RATE)).values, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("samples", [400, 9_000])
def test_wav2vec2(samples):
    model, extractor = theirs("wav2vec2", transformers.AutoFeatureExtractor)
    expected = model(**extractor(noise(samples), sampling_rate=RATE, return_tensors="pt")).last_hidden_state
    tokens = tiny_encoder("wav2vec2", "audio").encode((noise(samples), RATE))
    assert_close(tokens.values, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("samples", "columns"), [(RATE, 9), (RATE // 4, 3)])
def test_ast_gives_the_patches_that_hold_sound_in_time_order(samples, columns):
    model, extractor = theirs("ast", transformers.AutoFeatureExtractor)
    hidden = model(**extractor(noise(samples), sampling_rate=RATE, return_tensors="pt")).last_hidden_state[0]
    places = [0, 1] + [2 + 9 * row + column for column in range(columns) for row in range(3)]
    assert_close(tiny_encoder("ast", "audio").encode((noise(samples), RATE)).values[0], hidden[places])


@pytest.mark.parametrize(("kind", "modality"), PRETRAINED)
def test_batched_products_equal_the_fused_kernel_and_bfloat16_stays_close(kind, modality, monkeypatch):
    expected = torch.cat(tiny_encoder(kind, modality).encode(SAMPLES[modality]).rows())
    monkeypatch.setattr(kernels, "_fused_attention_is_slow", lambda dtype: True)
    exact = new_encoder(kind, modality).encode(SAMPLES[modality])
    assert_close(torch.cat(exact.rows()), expected, atol=1e-5, rtol=1e-5)

    rounded = new_encoder(kind, modality, precision="bfloat16").encode(SAMPLES[modality])
    assert rounded.values.dtype == torch.float32
    assert F.cosine_similarity(rounded.mean(), exact.mean()).min() > 0.995


def test_claps_first_tokens_are_its_embeddings():
    model, extractor = theirs("clap", transformers.AutoFeatureExtractor)
    tokenizer, rate = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint("clap")), 48_000
    expected = model.get_text_features(**tokenizer(TEXTS, padding=True, return_tensors="pt")).pooler_output
    assert_close(F.normalize(tiny_encoder("clap", "text").sentence_embedding(TEXTS)), expected)
    for samples in (rate // 3, 2 * rate):
        features = extractor(noise(samples), sampling_rate=rate, return_tensors="pt")
        first = tiny_encoder("clap", "audio").encode((noise(samples), rate)).values[:, 0]
        assert_close(F.normalize(first), model.get_audio_features(**features).pooler_output)
