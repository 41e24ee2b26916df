"""The user's own splits are kept under every usual spelling, and never carved over."""

import json

import pytest

from modalign.datasets import describe, inspect_data, load_pairs
from modalign.datasets.splits import carved_as_in_version_1
from modalign.errors import ModalignError
from tests.datasets.sample_files import picture, pictures_in, splits_of, write, write_pictures, write_tar

SPELLINGS = [
    {"train": "train", "val": "val", "test": "test"},
    {"Training": "train", "Validation": "val", "TESTING": "test"},
    {"development": "train", "validation": "val", "evaluation": "test"},
    {"train": "train", "development": "val", "test": "test"},
    {"train": "train", "eval": "val", "test": "test"},
    {"train": "train", "dev": "val", "eval": "test"},
    {"train": "train", "valid": "val", "hold-out": "test"},
    {"train-clean-100": "train", "dev-other": "val", "test_unseen": "test"},
    {"train_images": "train", "valset": "val", "TestData": "test"},
    {"birds_train": "train", "birds_val": "val", "birds_test": "test"},
    {"train": "train", "eval": "test"},
    {"development": "train", "evaluation": "test"},
    {"dev": "train", "eval": "test"},
    {"trainval": "train", "test": "test"},
]


def table(folder, column, values, name="pairs.csv"):
    write_pictures(folder, len(values))
    rows = (f"{n}.png,photo {n},{value}" for n, value in enumerate(values))
    return write(folder / name, "\n".join([f"image,caption,{column}", *rows]))


def in_a_column(column):
    return lambda folder, names: table(folder, column, names)


def in_tables(folder, names):
    write_pictures(folder, len(names))
    for n, name in enumerate(names):
        write(folder / f"{name}.csv", f"image,caption\n{n}.png,x")
    return folder


def in_shards(folder, names):
    for n, name in enumerate(names):
        write_tar(folder / f"{name}-000.tar", [("a.png", picture(n)), ("a.txt", b"x")])
    return folder


def in_lists(folder, names):
    for n, name in enumerate(names):
        write(folder / f"{name}.txt", f"{n}\n")
    return table(folder, "note", [""] * len(names))


def in_a_dict(folder, names):
    return {name: [(picture(n), "x")] for n, name in enumerate(names)}


PLACES = [*map(in_a_column, ["split", "Subset", "set", "partition", "data_split", "usage", "whatever"])]
PLACES += [pictures_in, in_tables, in_shards, in_lists, in_a_dict]


@pytest.mark.parametrize("place", PLACES)
def test_every_spelling_in_every_place(tmp_path_factory, place):
    for spelling in SPELLINGS:
        pairs = load_pairs(place(tmp_path_factory.mktemp("data"), list(spelling)))
        assert splits_of(pairs) == dict(enumerate(spelling.values())) and pairs.names_splits, spelling


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("is_test", ["0", "1"]),
        ("is_training_image", ["True", "False"]),
        ("is_audioset_eval", ["false", "true"]),
    ],
)
def test_a_column_of_true_and_false(tmp_path, column, values):
    assert splits_of(load_pairs(table(tmp_path, column, values))) == {0: "train", 1: "test"}


def test_a_split_column_in_shards_and_parquet(tmp_path):
    import pyarrow.parquet

    records = [{"image": picture(n), "text": "x", "usage": name} for n, name in enumerate(["train", "test"])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for n, record in enumerate(records):
        write_tar(
            tmp_path / f"{n}.tar", [("a.png", record.pop("image")), ("a.json", json.dumps(record).encode())]
        )
    for source in ("a.parquet", "*.tar"):
        assert splits_of(load_pairs(tmp_path / source)) == {0: "train", 1: "test"}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("subset", ["A", "B"]),
        ("partition", ["0", "1", "2"]),
        ("fold", ["1", "2", "3"]),
        ("set", ["train", "final"]),
        ("usage", ["train", "leaderboard"]),
        ("kind", ["train", "test", "extra"]),
        ("is_valid", ["True", "False"]),
        ("phrase_type", ["freeform", "para", "test_freeform", "test_para"]),
    ],
)
def test_a_column_that_is_not_understood_is_named(tmp_path, column, values):
    path = table(tmp_path, column, values * 5)
    with pytest.raises(ModalignError, match=f"'{column}' looks like a split"):
        load_pairs(path, skip_bad=True)
    assert load_pairs(path, split_column="none").carved == ("val", "test")


@pytest.mark.parametrize(
    "folders",
    [
        ["train", "final"],
        ["train", "query", "gallery"],
        ["train_images", "a", "b"],
        ["fold1", "fold2"],
        ["a", "b", "eval"],
    ],
)
def test_folders_that_are_not_understood_are_named(tmp_path, folders):
    with pytest.raises(ModalignError, match="folder.*`split_column` none"):
        load_pairs(pictures_in(tmp_path, folders))


def test_two_columns_that_disagree_need_a_choice(tmp_path):
    path = table(tmp_path, "split_a,split_b", ["train,test", "test,train"])
    with pytest.raises(ModalignError, match="different splits"):
        load_pairs(path)
    assert splits_of(load_pairs(path, split_column="split_b")) == {0: "test", 1: "train"}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", ["train", "bus", "car"]),
        ("topic", ["blood test", "driving test", "train station"]),
        ("source", ["test_1.jpg", "train_2.jpg"]),
        ("is_balanced_subset", ["True", "False"]),
        ("valid", ["True"]),
    ],
)
def test_other_columns_name_no_split(tmp_path, column, values):
    assert not load_pairs(table(tmp_path, column, values * 3)).names_splits


@pytest.mark.parametrize(
    "name", ["blood_test_photos.csv", "train_station.csv", "contest.csv", "dev_kits/pairs.csv"]
)
def test_a_split_word_inside_a_name_is_no_split(tmp_path, name):
    table((tmp_path / name).parent, "note", [""] * 10, name.rpartition("/")[2])
    assert not load_pairs(tmp_path).names_splits


def test_folds_do_not_matter_beside_a_test_table(tmp_path):
    table(tmp_path, "fold", ["1", "2", "1"], "train.csv")
    write(tmp_path / "9.png", picture(9))
    write(tmp_path / "test.csv", "image,caption\n9.png,x")
    assert [item.captions for item in load_pairs(tmp_path).split("test")] == [("x",)]


def test_tables_for_each_split_win_over_the_table_of_all_rows(tmp_path):
    table(tmp_path, "note", [""] * 3, "metadata.csv")
    for n, name in enumerate(["train", "val", "test"]):
        write(tmp_path / f"splits/{name}.csv", f"image,caption\n{n}.png,x")
    assert splits_of(load_pairs(tmp_path)) == {0: "train", 1: "val", 2: "test"}


def test_lists_of_held_out_files_leave_the_rest_to_train_on(tmp_path):
    for n, word in enumerate(["yes", "no", "up"]):
        write(tmp_path / word / "a.png", picture(n))
    write(tmp_path / "validation_list.txt", "no/a.png\n")
    write(tmp_path / "testing_list.txt", "up/a.png\n")
    assert splits_of(load_pairs(tmp_path)) == {0: "train", 1: "val", 2: "test"}


def test_a_file_in_two_lists_is_reported_and_not_trained_on(tmp_path):
    in_lists(tmp_path, ["train", "val", "test"])
    write(tmp_path / "train.txt", "0.png\n2.png")
    pairs = load_pairs(tmp_path)
    assert splits_of(pairs)[2] == "test" and "two lists name them: 1 file" in pairs.notes[0]


def test_a_list_written_on_another_machine(tmp_path):
    in_lists(tmp_path, ["train", "val", "test"])
    write(tmp_path / "test.txt", "D:\\photos\\2.png 7")
    assert splits_of(load_pairs(tmp_path))[2] == "test"


def test_a_column_of_origins_does_not_overrule_the_folders(tmp_path):
    pictures_in(tmp_path, ["train", "test"])
    write(tmp_path / "metadata.csv", "image,text,origin\ntrain/0.png,x,val2017\ntest/1.png,y,train2017")
    assert splits_of(load_pairs(tmp_path)) == {0: "train", 1: "test"}


def test_version_1_splits_ignore_what_it_did_not_know(tmp_path):
    values = ["train"] * 15 + ["test"] * 5
    pairs = load_pairs(table(tmp_path, "subset", values))
    unsplit = load_pairs(table(tmp_path, "note", [""] * 20))
    assert carved_as_in_version_1(pairs).fingerprint == unsplit.fingerprint != pairs.fingerprint


def test_inspection_shows_how_splits_and_columns_were_understood(tmp_path):
    text = describe(inspect_data(table(tmp_path, "Subset", ["train", "eval"])))
    assert "Splits named by: the column 'Subset' (eval is test)" in text
    assert "caption from 'caption', image from 'image', split from 'Subset'" in text
