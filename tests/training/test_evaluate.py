from dataclasses import replace

import pytest

import modalign
from modalign import ModalignError
from modalign.cli import main
from modalign.datasets import load_pairs
from modalign.datasets.splits import carved_as_in_version_1
from modalign.settings import resolve_settings
from modalign.training.experiment import Experiment
from modalign.training.trial import open_trial, run_trial
from tests.training.experiments import pictures_of


def test_items_that_the_model_trained_on_never_count_as_test_items(retrieval_model, scenes, capsys):
    pairs = load_pairs(scenes)
    leaked = [replace(item, split="test") for item in pairs.split("train")[:5]]
    figures = modalign.evaluate(retrieval_model, replace(pairs, items=pairs.split("test") + leaked))
    assert figures == modalign.evaluate(retrieval_model, pairs)
    assert "Left out 5 items that the model was trained or validated on" in capsys.readouterr().err
    with pytest.raises(ModalignError, match="new to the model"):
        modalign.evaluate(retrieval_model, replace(pairs, items=leaked))
    counts = {
        split: modalign.evaluate(retrieval_model, pairs, split=split)["items"] for split in ("train", "all")
    }
    assert counts == {"train": 64, "all": 16}


def test_a_file_with_no_splits_is_scored_on_all_that_is_new(retrieval_model, scenes, tmp_path, capsys):
    items = load_pairs(scenes).items[-20:]  # The model was validated on four of them.
    rows = [f"{item.media['image'].open()},{item.captions[0]}" for item in items]
    (tmp_path / "new.csv").write_text("\n".join(["image,caption", *rows]))
    figures = modalign.evaluate(retrieval_model, tmp_path / "new.csv")
    assert figures["items"] == 16
    assert main(["evaluate", str(retrieval_model), "--data", str(tmp_path / "new.csv")]) == 0
    printed = capsys.readouterr()
    assert (
        f"Mean recall {figures['mean_recall']:.1f} on 16 items" in printed.out and "carved" not in printed.err
    )


def test_a_model_of_two_media_scores_data_with_one(retrieval_model, scenes):
    pairs = load_pairs(scenes)
    sounds = replace(
        pairs, items=[replace(item, media={"audio": item.media["audio"]}) for item in pairs.items]
    )
    figures = modalign.evaluate(retrieval_model, sounds)
    assert "image_to_text" not in figures
    assert figures["audio_to_text"] == modalign.evaluate(retrieval_model, pairs)["audio_to_text"]


def test_a_start_that_has_seen_the_test_split_is_refused(quick, retrieval_model, scenes, tmp_path):
    pairs, turned = load_pairs(scenes), {"train": "train", "val": "test", "test": "val"}
    swapped = replace(pairs, items=[replace(item, split=turned[item.split]) for item in pairs.items])
    with pytest.raises(ModalignError, match="has seen 16 items of the test split"):
        modalign.train(**{**quick, "data": swapped}, init_from=retrieval_model, out=tmp_path)


def test_a_picture_that_two_items_share_counts_once(retrieval_model, scenes):
    items = load_pairs(scenes).split("test")
    shared = [
        {"image": items[place // 2].media["image"].open(), "caption": item.captions[0], "split": "test"}
        for place, item in enumerate(items)
    ]
    with_sounds = [
        row | {"audio": item.media["audio"].open()} for row, item in zip(shared, items, strict=True)
    ]
    alone, beside = (modalign.evaluate(retrieval_model, rows) for rows in (shared, with_sounds))
    for direction in ("image_to_text", "text_to_image"):
        assert beside[direction] == alone[direction]


def test_with_train_and_val_alone_each_model_is_scored_on_what_it_held_out(quick, scenes, tmp_path):
    rows = [row for row in pictures_of(scenes) if row["split"] != "test"]
    today = modalign.train(**{**quick, "data": rows}, out=tmp_path / "today")
    assert modalign.evaluate(today, rows)["items"] == 16  # The user's val rows.

    # Version 1 validated on those rows, and carved a test split out of train.
    stored = carved_as_in_version_1(load_pairs(rows))
    experiment = Experiment(resolve_settings(**quick), stored, version_1=True)
    run_trial(experiment, experiment.spec("pool", 4), 0, tmp_path / "old", None)
    old = open_trial(experiment, tmp_path / "old").model
    assert modalign.evaluate(old, rows)["items"] == len(stored.split("test")) == 6
