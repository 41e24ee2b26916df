import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from modalign import ModalignError
from modalign.datasets import as_media, media
from modalign.datasets.audio import Segment
from modalign.encoders import Encoder, Tokens, load_encoder
from modalign.features.cache import cached_features, open_store
from modalign.features.store import FeatureStore, clear_cache, features_root, list_cache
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


class Files(Letters):
    """Encodes the text in a file. `meanwhile` runs just before it reads one."""

    def __init__(self, meanwhile=lambda: None):
        super().__init__()
        self.meanwhile = meanwhile

    def prepare(self, raw):
        self.meanwhile()
        raw = raw.recording.open() if isinstance(raw, Segment) else raw
        return super().prepare(raw.read_text() if isinstance(raw, Path) else bytes(raw).decode())


def rewrite(file, text):
    before = file.stat()
    file.write_text(text)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("wrap", [as_media, lambda file: Segment(file, 0, 1)])
@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("clock_ticks", [False, True])
def test_a_changed_file_is_never_cached_under_its_old_hash(tmp_path, monkeypatch, wrap, during, clock_ticks):
    file = tmp_path / "a"
    file.write_text("old")
    if clock_ticks:
        monkeypatch.setattr(media, "COARSEST_FILE_CLOCK_SECONDS", -1)
    new = "newer" if clock_ticks else "new"
    if not clock_ticks:
        frozen = media.file_status(file)
        monkeypatch.setattr(media, "file_status", lambda path: frozen)
        monkeypatch.setattr(media, "COARSEST_FILE_CLOCK_SECONDS", 1e6)
    listed = wrap(file)
    assert listed.digest
    if not during:
        rewrite(file, new)
    for _ in range(2):
        with pytest.raises(ModalignError, match="changed after it was listed"):
            cached_features(Files(lambda: rewrite(file, new)), [listed])
    file.write_text("old")
    assert_close(rows(cached_features(Files(), [wrap(file)])), Letters().encode("old").rows())


def test_a_touched_file_is_cached_and_a_changed_array_is_not(tmp_path):
    file, array = tmp_path / "a", np.frombuffer(b"old", "uint8").copy()
    file.write_text("old")
    listed = [as_media(file), as_media(array)]
    assert all(entry.digest for entry in listed)
    os.utime(file, (0, 0))
    array[0] += 1
    assert_close(rows(cached_features(Files(), listed[:1])), Letters().encode("old").rows())
    with pytest.raises(ModalignError, match="changed after it was listed"):
        cached_features(Files(), listed)


def test_a_fill_outlives_a_clear(monkeypatch):
    append, calls = FeatureStore.append, []

    def append_then_clear(*arguments):
        append(*arguments)
        calls.append(None)
        if len(calls) in (2, 5):
            clear_cache()

    monkeypatch.setattr(FeatureStore, "append", append_then_clear)
    features = cached_features(Letters(), WORDS)
    clear_cache()
    assert_close(rows(features), Letters().encode(WORDS).rows())


def test_clearing_copes_with_odd_files(tmp_path):
    cached_features(Letters(), WORDS)
    folder = open_store(Letters().cache_identity()).folder
    linked, damaged, file, dangling = (features_root() / (digit * 24) for digit in "0123")
    linked.symlink_to(shutil.copytree(folder, tmp_path / "other disk"))
    (shutil.copytree(folder, damaged) / "features.json").write_text("{")
    file.write_text("mine")
    dangling.symlink_to("nowhere")
    (folder / "mine.txt").write_text("mine")
    assert sorted(entry["encoder"] for entry in list_cache()) == ["(unreadable)", "letters", "letters"]
    clear_cache()
    assert not list_cache() and not list(linked.iterdir()) and not damaged.exists()
    assert file.read_text() == (folder / "mine.txt").read_text() == "mine"


def test_rows_that_windows_will_not_delete_stay_usable(monkeypatch):
    expected, unlink = rows(cached_features(Letters(), WORDS)), Path.unlink

    def unlink_unless_open(path, **options):
        if path.name in ("rows.bin", "lock"):
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_open)
    with pytest.raises(ModalignError, match="(?s)in use.*another process"):
        clear_cache()
    encoder = Letters()
    assert_close(rows(cached_features(encoder, WORDS)), expected)
    assert not encoder.seen
