import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from modalign.encoders import TextEncoder
from modalign.encoders.batching import MAX_MEAN_ELEMENTS, QUEUED_PER_THREAD, as_list, prefetch_chunks
from modalign.errors import ModalignError
from tests.encoders.samples import RATE, SAMPLES, kinds_of, new_encoder, noise, tiny_encoder

WINDOW_SECONDS = {"scratch-audio": 2, "whisper": 2, "wav2vec2": 20, "ast": 1, "clap": 2}


@pytest.mark.parametrize("kind", kinds_of("audio"))
def test_a_clip_shorter_than_one_analysis_window(kind):
    encoder = tiny_encoder(kind, "audio")
    tokens = encoder.encode([(noise(1), RATE), (noise(50), RATE), (noise(2 * RATE), RATE)])
    counts = tokens.mask.sum(1)
    assert tokens.values.isfinite().all() and 0 < counts[0] == counts[1] <= counts[2] / 2
    with pytest.raises(ModalignError, match="empty|no sound|no samples"):
        encoder.encode((np.zeros(0, np.float32), RATE))


@pytest.mark.parametrize("kind", kinds_of("audio"))
def test_silence_gives_finite_tokens(kind):
    tokens = tiny_encoder(kind, "audio").encode((np.zeros(RATE // 2, np.float32), RATE))
    assert tokens.mask.any() and tokens.values.isfinite().all()


@pytest.mark.parametrize("kind", kinds_of("audio"))
def test_a_long_clip_is_covered_whole_by_fixed_windows(kind):
    encoder, window = tiny_encoder(kind, "audio"), WINDOW_SECONDS[kind] * RATE
    clip = noise(2 * window + RATE // 2)
    other_ending = np.concatenate([clip[: -RATE // 4], clip[-RATE // 4 :][::-1]])
    one, whole, changed = encoder.encode(
        [(part, RATE) for part in (clip[:window], clip, other_ending)]
    ).rows()
    assert 2 * len(one) < len(whole) < 3 * len(one)
    first = slice(encoder.layout.leading, len(one))  # Class tokens stand for the whole clip.
    assert_close(changed[first], whole[first], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(changed[2 * len(one) :], whole[2 * len(one) :], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("scratch-text", 64), ("bert", 64), ("roberta", 64), ("sentence-transformers", 48)]
    + [("siglip", 64), ("clip", 64)],
)
def test_long_texts_are_cut_with_the_end_token_kept_and_counted(kind, limit, capsys):
    encoder, long = tiny_encoder(kind, "text"), "the dog " * 100
    whole = encoder.tokenize([long])[0]
    assert encoder.prepare(long).tolist() == whole[: limit - 1] + [encoder.prepare("a")[-1]]
    capsys.readouterr()
    tokens = encoder.encode([long, "a cat", long])
    assert tokens.mask[0].sum() == limit + encoder.aligned
    assert capsys.readouterr().err == f"2 of 3 texts were cut to the encoder's {limit} tokens.\n"


def test_a_text_with_no_end_token_is_cut_plainly():
    encoder, long = tiny_encoder("llama", "text"), "dog " * 300 + "cat"
    assert encoder.prepare(long).tolist() == encoder.tokenize([long])[0][:256]


@pytest.mark.parametrize("kind", kinds_of("text"))
def test_no_text_a_bare_string_and_an_empty_string(kind):
    encoder = tiny_encoder(kind, "text")
    assert encoder.encode([]).mean().shape == (0, encoder.width)
    assert_close(tuple(encoder.encode("a dog")), tuple(encoder.encode(["a dog"])))
    empty = encoder.encode("")
    assert empty.mask.any() and empty.values.isfinite().all()
    with pytest.raises(ModalignError, match="must be a string, not NoneType"):
        encoder.encode(["a dog", None])


def test_an_empty_string_has_a_token_where_the_tokenizer_adds_none():
    encoder = new_encoder("llama", "text")
    encoder.tokenizer.backend_tokenizer.post_processor = None
    assert encoder.encode(["", "dog"]).mask.tolist() == [[True], [True]]


def test_a_learned_vocabulary_writes_any_script_and_travels_in_the_settings():
    encoder = TextEncoder.for_training(["a red circle"] * 3, width=16, layers=1)
    assert len(encoder.prepare("A red circle")) == 5
    text = "雪の中の犬 [end]"
    ids = TextEncoder(**encoder.settings()).prepare(text.upper()).tolist()
    assert encoder.tokenizer.decode(ids).strip() == text


@pytest.mark.parametrize("kind", kinds_of("image"))
def test_tiny_and_narrow_pictures_look_like_any_other_of_their_colour(kind):
    sizes = [(40, 40), (1, 1), (3, 1), (1, 3), (20_000, 1), (2, 5_000)]
    tokens = tiny_encoder(kind, "image").encode([Image.new("RGB", size, (200, 30, 90)) for size in sizes])
    assert_close(tokens.values, tokens.values[:1].expand_as(tokens.values), atol=1e-5, rtol=1e-5)


def test_more_inputs_than_a_chunk_keep_their_order():
    encoder = new_encoder("scratch-audio", "audio")
    encoder.chunk_size = 2
    alone = [encoder.encode(clip).rows()[0] for clip in SAMPLES["audio"]]
    assert_close(encoder.encode(iter(SAMPLES["audio"])).rows(), alone, atol=1e-5, rtol=1e-5)


def test_large_inputs_make_smaller_chunks_and_few_are_prepared_ahead():
    started = []

    def prepare(length):
        started.append(length)
        return torch.zeros(1).expand(length)

    chunks = prefetch_chunks(prepare, [1] * 64 + [32 * MAX_MEAN_ELEMENTS] * 1000, 64)
    assert [len(next(chunks)) for _ in range(3)] == [64, 2, 2]
    chunks.close()
    assert len(started) <= 70 + QUEUED_PER_THREAD * torch.get_num_threads()


def test_the_chunks_before_a_bad_input_are_still_given():
    chunks = prefetch_chunks(torch.zeros, [1, 1, -1, 1], 2)
    assert len(next(chunks)) == 2
    with pytest.raises(RuntimeError):
        next(chunks)


@pytest.mark.parametrize(
    ("raws", "modality", "count"),
    [
        (b"bytes", "image", 1),
        (io.BytesIO(b"an open\nfile"), "image", 1),
        (memoryview(b"bytes"), "image", 1),
        ((RATE, np.zeros(100)), "audio", 1),
        (np.zeros((8, 8, 3)), "image", 1),
        (torch.zeros(5, 3, 8, 8), "image", 5),
        ((np.zeros(100), RATE), "audio", 1),
        (np.zeros((2, 100)), "audio", 1),
        (np.zeros((12, 100)), "audio", 12),
        ({"array": [0.0], "sampling_rate": RATE}, "audio", 1),
        (("a", "b"), "text", 2),
        (np.array(["a", "b", "c"]), "text", 3),
    ],
)
def test_one_input_is_told_from_many(raws, modality, count):
    assert len(as_list(raws, modality)) == count
