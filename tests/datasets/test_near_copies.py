from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy.signal import resample_poly

from modalign.datasets import checking, generate_scenes, load_pairs
from modalign.datasets.near_copies import similar_pairs
from modalign.datasets.splits import carved_as_in_version_1, folds
from tests.datasets.sample_files import encoded, sound, tone


def photo(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), "uint8")
    return Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC)


def picture_copies(seed):
    original = photo(seed)
    return [
        encoded(original),
        encoded(original.resize((53, 53)), "JPEG", quality=40),
        encoded(original.resize((201, 150)), "WEBP"),
    ]


def sound_copies(seed):
    melody = np.concatenate(
        [tone(hertz, seconds=0.1) for hertz in np.random.default_rng(seed).uniform(200, 3_000, 6)]
    )
    return [
        sound(melody),
        sound(melody, format="OGG"),
        sound(resample_poly(melody, 3, 2) / 2, 24_000, "FLAC"),
    ]


def homes(pairs):
    return {(item.captions, item.split) for item in pairs.items}


@pytest.mark.parametrize("copies", [picture_copies, sound_copies])
def test_copies_move_together_and_are_never_merged(copies):
    rows = [(copy, f"original {seed}") for seed in range(20) for copy in copies(seed)]
    pairs = load_pairs(rows)
    assert len(pairs) == 60 and len({item.groups for item in pairs.items}) == 20
    assert [len(pairs.split(name)) for name in ("val", "test")] == [6, 6]
    assert [len(homes(part)) for part in [pairs, *folds(pairs)]] == [20] * 6
    assert homes(load_pairs(rows[::-1])) == homes(pairs)
    assert len(homes(carved_as_in_version_1(pairs))) > 20


def test_mirror_images_move_together():
    rows = [
        (encoded(picture, "JPEG"), f"original {seed}")
        for seed in range(20)
        for picture in (photo(seed), photo(seed).transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    ]
    pairs = load_pairs(rows)
    assert len(pairs) == 40 and len({item.groups for item in pairs.items}) == len(homes(pairs)) == 20


def test_one_picture_in_half_of_the_rows_stays_in_train():
    rows = [(encoded(photo(0), "JPEG", quality=50 + n), "copy") for n in range(30)]
    pairs = load_pairs(rows + [(photo(seed), "other") for seed in range(1, 31)])
    assert {item.split for item in pairs.items if item.captions == ("copy",)} == {"train"}


def test_different_pictures_are_carved_as_in_version_1():
    pairs = load_pairs([(encoded(photo(seed)), "x") for seed in range(60)])
    assert pairs.fingerprint == carved_as_in_version_1(pairs).fingerprint
    assert not any(item.groups for item in pairs.items)


def test_no_signature_is_taken_where_nothing_is_carved(monkeypatch):
    monkeypatch.delattr(checking, "picture_signature")
    assert (
        load_pairs([(photo(n), "x", split) for n, split in enumerate(["train", "val", "test"])]).carved == ()
    )


@pytest.mark.parametrize("task", ["scenes", "scenes-joint"])
def test_scenes_do_not_fall_into_a_few_large_groups(tmp_path, task):
    pairs = load_pairs(generate_scenes(tmp_path, task, train=320, val=0, test=0), split_column="none")
    assert max(Counter(item.groups for item in pairs.items if item.groups).values()) <= 16
    assert 32 <= len(pairs.split("test")) <= 48


def test_a_slow_pan_does_not_chain_into_one_group():
    wide = photo(0).resize((400, 64), Image.Resampling.BICUBIC)
    pairs = load_pairs([(wide.crop((x, 0, x + 300, 64)), "x") for x in range(60)])
    assert any(item.groups for item in pairs.items) and pairs.split("val") and pairs.split("test")


def test_the_search_finds_what_brute_force_finds():
    random = np.random.default_rng(0)
    originals = random.normal(0, 10, (1_000, 150))
    vectors = np.concatenate([originals, originals + random.normal(0, 3, originals.shape)]).round()
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = set(map(tuple, np.argwhere(np.triu(unit @ unit.T, 1) >= 0.93).tolist()))
    found = similar_pairs([vector.tobytes() for vector in vectors.astype("int8")], 0.93)
    assert len(expected) > 990 and {(first, second) for _, first, second in found} == expected
