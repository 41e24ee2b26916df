import functools
from collections import Counter

import numpy as np
import pytest

from modalign.datasets import generate_scenes, load_audio, load_image, load_pairs, scenes
from modalign.errors import ModalignError


@pytest.mark.parametrize("task", ["scenes", "scenes-joint"])
def test_held_out_combinations_are_new_but_their_words_are_not(tmp_path, task):
    pairs = load_pairs(generate_scenes(tmp_path, task, train=32, val=16, test=64))
    train, val, test = ({item.captions[0] for item in pairs.split(name)} for name in ("train", "val", "test"))
    assert pairs.synthetic and pairs.modalities == ("image", "audio") and not pairs.notes
    assert len(train | val | test) == 32 + 16 + 64
    assert set(" ".join(train).split()) == set(" ".join(val | test).split())
    media = pairs.items[0].media
    assert load_image(media["image"]).size == (32, 32) and 4_800 <= len(load_audio(media["audio"])) <= 8_000
    if task == "scenes-joint":
        assert set(Counter(half for caption in test for half in caption.split(" with ")).values()) == {4}


def test_a_question_alone_gives_little_away(tmp_path):
    pairs = load_pairs(generate_scenes(tmp_path, "scenes-questions", train=16, val=8, test=64))
    assert pairs.synthetic and pairs.modalities == ("image",) and not pairs.notes
    assert Counter(len(item.attachments) for item in pairs.split("test")) == {1: 64, 2: 16}
    answers = {}
    for item in pairs.split("test"):
        for question, answer in (conversation.turns for conversation in item.conversations):
            answers.setdefault(question.text, Counter())[answer.text] += 1
            if "colour" in question.text:
                colours = [colour_of(one.media) for one in item.attachments]
                meant = {"first": colours[:1], "second": colours[1:]}.get(question.text.split()[-1], colours)
                assert answer.text.split() == meant
    assert sum(max(counts.values()) for counts in answers.values()) / (3 * 80) < 0.25


def colour_of(media):
    pixels = np.asarray(load_image(media), float).reshape(-1, 3)
    lit = pixels[pixels.max(axis=1) > 100].mean(axis=0)
    return min(scenes.COLOURS, key=lambda name: np.abs(lit - scenes.COLOURS[name]).sum())


def test_named_scenes_are_seeded_and_generated_once(tmp_path, monkeypatch):
    small = functools.partial(generate_scenes, train=2, val=1, test=1)
    monkeypatch.setenv("MODALIGN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(scenes, "generate_scenes", small)
    first = load_pairs("scenes")
    monkeypatch.setattr(scenes, "generate_scenes", None)
    assert (
        load_pairs("scenes").fingerprint == first.fingerprint == load_pairs(small(tmp_path / "a")).fingerprint
    )
    assert load_pairs(small(tmp_path / "b", seed=1)).fingerprint != first.fingerprint


def test_a_users_folder_is_not_overwritten(tmp_path):
    (tmp_path / "pairs.csv").write_text("mine")
    with pytest.raises(ModalignError, match="holds other files"):
        generate_scenes(tmp_path)


def test_binding_scenes_differ_only_in_what_goes_with_what(tmp_path):
    pairs = load_pairs(generate_scenes(tmp_path, "scenes-binding", train=300, val=96, test=224))
    by_split = [{item.captions[0] for item in pairs.split(split)} for split in ("train", "val", "test")]
    assert [len(captions) for captions in by_split] == [256, 96, 224] and len(set().union(*by_split)) == 576
    assert len({tuple(sorted(caption.split())) for caption in set().union(*by_split)}) == 1
