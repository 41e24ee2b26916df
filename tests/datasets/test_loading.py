import json
import subprocess
import sys

import pytest

from modalign.datasets import describe, inspect_data, load_pairs
from modalign.errors import ModalignError
from tests.datasets.sample_files import (
    captions_of,
    number_of,
    picture,
    pictures_in,
    sound,
    splits_of,
    tone,
    write,
    write_pictures,
)


@pytest.fixture
def faulty(tmp_path):
    write_pictures(tmp_path, 2)
    write(tmp_path / "cut.png", picture(5)[:45])
    write(tmp_path / "empty.wav", b"")
    rows = ["0.png,good\x1b[2J", "gone\x07.png,a", "gone\x07.png,b", "cut.png,c", "1.png, ", "empty.wav,d"]
    return write(tmp_path / "pairs.csv", "\n".join(["file,caption", *rows]))


def test_all_bad_rows_are_named_together(faulty):
    with pytest.raises(ModalignError) as error:
        load_pairs(faulty)
    for part in [
        *(f"line {n}" for n in range(3, 8)),
        "gone",
        "cut.png",
        "1.png is empty",
        "empty.wav",
        "`skip_bad`",
    ]:
        assert part in str(error.value)


def test_skip_bad_drops_and_counts(faulty):
    pairs = load_pairs(faulty, skip_bad=True)
    assert (len(pairs), pairs.skipped) == (1, 5) and "Skipped 5 bad rows" in pairs.notes[-1]


def test_inspection_reports_instead_of_raising_and_prints_no_control_characters(faulty):
    report = json.loads(json.dumps(inspect_data(faulty)))
    assert (report["items"], report["captions"], report["bad_rows"], len(report["problems"])) == (1, 1, 5, 4)
    assert describe(report).replace("\n", "").isprintable()


def test_inspection_groups_faults_by_cause(tmp_path):
    write_pictures(tmp_path, 9)
    rows = [f"my photo {n}.png,x" for n in range(20)] + [f"{n}.png," for n in range(7)] + ["8.png,x"]
    report = inspect_data(write(tmp_path / "p.csv", "\n".join(["image,caption", *rows])))
    assert [(entry["cause"], entry["rows"], len(entry["examples"])) for entry in report["causes"]] == [
        ("the file does not exist.", 20, 3),
        ("the caption of the file is empty.", 7, 3),
    ]
    assert len(report["problems"]) == 27 and describe(report).count(" line ") == 6


def test_rows_of_one_group_are_carved_together(tmp_path):
    rows = [{"image": picture(n), "Text": f"speaker {n % 10}", "Speaker ID": n % 10} for n in range(50)]
    pairs = load_pairs(rows, group_column="speaker_id")
    assert len({(item.captions, item.split) for item in pairs.items}) == 10 and len(pairs.split("test")) == 5
    assert pairs.caption_column == "Text"
    with pytest.raises(ModalignError, match="no column 'patient'.*`group_column`"):
        load_pairs(rows, group_column="patient")
    with pytest.raises(ModalignError, match="`group_column` needs a table"):
        load_pairs(pictures_in(tmp_path, ["a"], sidecars=True), group_column="patient")


def test_inspection_does_not_import_torch(faulty):
    script = (
        "import sys, modalign.datasets as d; d.inspect_data(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, faulty], check=True)


def test_names_for_validation_mean_one_split():
    pairs = load_pairs([(picture(n), "x", name) for n, name in enumerate(["val", "Dev", " validation"])])
    assert len(pairs.split("dev")) == 3 and pairs.carved == ()


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (3, 1), (50, 5)])
def test_missing_splits_are_carved_by_item_whatever_the_order(count, held_out):
    rows = [(picture(n), text) for text in "ab" for n in range(count)]
    pairs = load_pairs(rows)
    assert [len(pairs.split(name)) for name in ("val", "test")] == [held_out] * 2
    assert pairs.carved == ("val", "test") and pairs.notes
    assert all(item.captions == ("a", "b") for item in pairs.items)
    assert splits_of(load_pairs(rows[::-1])) == splits_of(pairs)


def test_a_given_test_split_is_left_alone():
    pairs = load_pairs([(picture(n), "x", "test" if n < 2 else "train") for n in range(12)])
    assert [number_of(item) for item in pairs.split("test")] == [0, 1]
    assert pairs.carved == ("val",) and len(pairs.split("val")) == 1


def test_items_that_share_a_sound_are_carved_together():
    pairs = load_pairs(
        [{"image": picture(n), "audio": sound(tone(200 + n % 4)), "text": "x"} for n in range(12)]
    )
    assert len({(item.media["audio"].digest, item.split) for item in pairs.items}) == 4
    assert pairs.split("val") and pairs.split("test")


def test_content_in_two_splits_is_kept_out_of_the_earlier(tmp_path):
    write_pictures(tmp_path, 4)
    write(tmp_path / "copy.png", picture(1))
    rows = [
        "0.png,train",
        "copy.png,train",
        "2.png,train",
        "2.png,val",
        "3.png,val",
        "1.png,test",
        "3.png,test",
    ]
    pairs = load_pairs(
        write(tmp_path / "p.csv", "\n".join(["image,split,text", *(f"{row},x" for row in rows)]))
    )
    assert splits_of(pairs) == {0: "train", 1: "test", 2: "val", 3: "test"} and len(pairs) == 4
    assert len(pairs.notes) == 3 and "copy.png" in pairs.notes[0]


def test_copies_merge_and_the_fingerprint_ignores_names(tmp_path):
    first, second = write(tmp_path / "a.png", picture(0)), write(tmp_path / "b.png", picture(0))
    pairs = load_pairs([(first, "x"), (second, "y")])
    assert captions_of(pairs) == {0: ["x", "y"]}
    assert pairs.fingerprint == load_pairs([(picture(0), ["x", "y"])]).fingerprint
    assert pairs.fingerprint != load_pairs([(picture(0), ["x", "z"])]).fingerprint


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.csv", {}, "does not exist"),
        ([], {}, "holds no"),
        (3, {}, "Give a path"),
        ([], {"x": 1}, "Unknown"),
    ],
)
def test_wrong_arguments(source, options, message):
    with pytest.raises(ModalignError, match=message):
        load_pairs(source, **options)


@pytest.mark.parametrize("sidecars", [False, True])
@pytest.mark.parametrize("pattern", ["{}", "images/{}", "{}2017", "{}/train", "cars/{}/red"])
def test_media_folders_name_the_splits(tmp_path, pattern, sidecars):
    splits = ["train", "train", "val", "test"]
    pairs = load_pairs(pictures_in(tmp_path / "test", [pattern.format(split) for split in splits], sidecars))
    assert splits_of(pairs) == dict(enumerate(splits))


@pytest.mark.parametrize(
    "folders", [["test"] * 3, ["train", "car", "bus"], ["train_station", "test_tube"] * 2]
)
def test_other_folders_name_no_split(tmp_path, folders):
    assert load_pairs(pictures_in(tmp_path, folders)).carved == ("val", "test")


def test_a_test_folder_among_others_is_not_trained_on(tmp_path):
    with pytest.raises(ModalignError, match="folder named after a split"):
        load_pairs(pictures_in(tmp_path, ["images", "images", "images/test"]))


def test_a_split_in_a_folder_of_its_own_is_read(tmp_path):
    write_pictures(tmp_path, 4)
    write(tmp_path / "train.csv", "image,caption\n0.png,a\n1.png,b\n2.png,c")
    write(tmp_path / "test" / "captions.csv", "image,caption\n../3.png,d")
    assert [number_of(item) for item in load_pairs(tmp_path).split("test")] == [3]
