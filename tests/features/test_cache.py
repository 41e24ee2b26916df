import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from modalign import ModalignError
from modalign.datasets import as_media
from modalign.encoders import Encoder, Tokens, load_encoder
from modalign.features.cache import cached_features, open_store
from modalign.features.cache_folders import clear_cache, features_root, list_cache
from tests.tiny_checkpoints import tiny_checkpoint

WORDS = [f"word {'x' * (number % 7)} {number}" for number in range(20)]


class Letters(Encoder):
    modality, width, chunk_size = "text", 2, 4

    def __init__(self):
        super().__init__()
        self.seen = []

    def cache_identity(self):
        return {"encoder": "letters"}

    def prepare(self, raw):
        self.seen.append(raw)
        return torch.tensor([[ord(letter), place] for place, letter in enumerate(raw)]).float()

    def forward(self, inputs, mask):
        return Tokens(inputs, mask)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODALIGN_CACHE", str(tmp_path / "cache"))


def rows(features):
    return [row.float() for row in features.take(torch.arange(len(features)), torch.device("cpu")).rows()]


def test_cached_equals_live_and_each_input_is_encoded_once(capsys):
    encoder = Letters()
    cached_features(encoder, WORDS[:5] + WORDS[:5])
    assert "Caching 5 text inputs takes about" in capsys.readouterr().err
    features = cached_features(encoder, WORDS[::-1])
    assert sorted(encoder.seen) == sorted(WORDS)
    assert_close(rows(features), encoder.encode(WORDS[::-1]).rows())


def test_the_whole_grid_is_kept_and_any_change_misses(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("dinov2"), tmp_path / "encoder")
    encoder, file = load_encoder(folder, precision="float32"), tmp_path / "a.png"
    for seed in range(2):  # The same name, with other content.
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 40, 3), "uint8")).save(file)
        features = cached_features(encoder, [as_media(file)])
        assert features.table.dtype == torch.half
        assert_close(rows(features), encoder.encode(file).rows(), atol=2e-3, rtol=2e-3)
    cached_features(load_encoder(folder, precision="bfloat16"), [as_media(file)])
    processor = folder / "preprocessor_config.json"
    processor.write_text(processor.read_text() + "\n")
    cached_features(load_encoder(folder, precision="float32"), [as_media(file)])
    assert len(list_cache()) == 3


@pytest.mark.parametrize("lost_bytes", [1, 40, 41, 150, 170])
def test_a_torn_write_loses_only_its_own_chunks(lost_bytes):
    expected = rows(cached_features(Letters(), WORDS))
    index = open_store(Letters().cache_identity()).folder / "index.bin"
    whole = index.read_bytes()
    index.write_bytes(whole[:-lost_bytes])
    encoder = Letters()
    assert_close(rows(cached_features(encoder, WORDS)), expected)
    assert len(encoder.seen) == (4 if lost_bytes <= 160 else 8)
    assert index.read_bytes() == whole


def test_two_runs_share_one_cache():
    orders = [WORDS, WORDS[::-1], WORDS[5:] + WORDS[:5]]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda words: rows(cached_features(Letters(), words)), orders))
    for words, result in zip(orders, results, strict=True):
        assert_close(result, Letters().encode(words).rows())


def test_a_shortened_table_is_an_error_not_a_wrong_number():
    cached_features(Letters(), WORDS)
    (open_store(Letters().cache_identity()).folder / "rows.bin").write_bytes(b"1234")
    for words in (WORDS, ["new"]):
        with pytest.raises(ModalignError, match="damaged"):
            cached_features(Letters(), words)


def test_a_cache_that_will_not_fit_is_refused_before_it_is_written(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(ModalignError, match="MODALIGN_CACHE"):
        cached_features(Letters(), WORDS)
    assert not list_cache()


def test_clearing_removes_only_the_cache():
    cached_features(Letters(), WORDS)
    (features_root() / "notes").mkdir()
    assert [entry["encoder"] for entry in list_cache()] == ["letters"]
    clear_cache()
    assert [entry.name for entry in features_root().iterdir()] == ["notes"]
