import gzip
import io
import json
import pickle
import tarfile
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from modalign.datasets import as_media, inspect_data, limits, load_pairs
from modalign.errors import ModalignError
from tests.datasets import sample_files as files
from tests.datasets.sample_files import captions_of, number_of, picture, sound, tone, write, write_tar

AWKWARD = ['a "big", red; dog', "007", "1.50", "NA", "null", "=1+1", "雪の中の犬", "a\u2028b", '"hi"', "x\ny"]
characters = st.sampled_from(" ,;\t\n\"'[]\\#") | st.characters(
    codec="utf-8", exclude_characters="\r\0\xa0\ufeff"
)
caption = (st.text(characters, min_size=1, max_size=12).map(str.strip)).filter(
    lambda text: text[:1] not in "["
)
caption_lists = st.lists(st.lists(caption, min_size=1, max_size=3), min_size=3, max_size=4)
THREE = [(["zero"], "train"), (["one"], "val"), (["two"], "test")]


@pytest.mark.parametrize("layout", files.LAYOUTS)
@settings(max_examples=8)
@example(captions=[AWKWARD, ["b"], ["c"]])
@given(captions=caption_lists)
def test_every_layout_reads_back_from_its_file_and_its_folder(layout, tmp_path_factory, captions):
    captions = [[unicodedata.normalize("NFC", text) for text in texts] for texts in captions]
    if layout in files.LINE_BASED_LAYOUTS:
        captions = [[" ".join(text.replace('""', "-").split()) for text in texts] for texts in captions]
    items = [(texts, ("train", "val", "test")[n % 3]) for n, texts in enumerate(captions)]
    folder = tmp_path_factory.mktemp("layout")
    for source in filter(None, [layout(folder, items), folder]):
        pairs = load_pairs(source)
        assert {number_of(item): (list(item.captions), item.split) for item in pairs.items} == dict(
            enumerate(items)
        )


def test_flickr_rows_in_no_split_list_are_left_out_with_a_note(tmp_path):
    tokens = files.as_flickr(tmp_path, THREE)
    write(tokens, tokens.read_text() + "absent.jpg.1#0\ta caption\n")
    pairs = load_pairs(tmp_path)
    assert len(pairs) == 3 and pairs.notes == ["Left out 1 picture (1 caption) that no split list names."]


def test_split_lists_are_found_in_any_letter_case(tmp_path):
    folder = files.as_flickr(tmp_path, THREE).parent
    (folder / "Flickr_8k.testImages.txt").rename(folder / "FLICKR_8K.TESTIMAGES.TXT")
    assert [number_of(item) for item in load_pairs(tmp_path).split("test")] == [2]


def test_a_token_file_that_went_through_a_spreadsheet(tmp_path):
    tokens = files.as_flickr(tmp_path, [(['"a ""big"" dog"', "extra\tcolumn"], "test")])
    pairs = load_pairs(tokens, skip_bad=True)
    assert captions_of(pairs) == {0: ['a "big" dog']} and pairs.skipped == 1


def test_one_coco_file_finds_its_pictures(tmp_path):
    files.as_coco(tmp_path, THREE)
    assert captions_of(load_pairs(tmp_path / "annotations/captions_val2017.json")) == {1: ["one"]}


def test_a_folder_with_a_file_for_each_split(tmp_path):
    files.write_pictures(tmp_path, 3)
    for n, name in enumerate(["train", "dev", "test"]):
        write(tmp_path / f"{name}.csv", f"image,caption\n{n}.png,x\n")
    write(tmp_path / "config.json", '{"epochs": 3}')
    assert {number_of(item): item.split for item in load_pairs(tmp_path).items} == {
        0: "train",
        1: "val",
        2: "test",
    }
    write(tmp_path / "other.csv", "image,caption\n0.png,x\n")
    assert "other.csv" in load_pairs(tmp_path).notes[0]
    (tmp_path / "train.csv").unlink()
    with pytest.raises(ModalignError, match="several caption files.*other.csv"):
        load_pairs(tmp_path)


def test_side_by_side_joins_a_picture_and_a_sound_and_names_the_uncaptioned(tmp_path):
    files.write_pictures(tmp_path, 3)
    write(tmp_path / "0.wav", sound())
    write(tmp_path / "0.txt", "both\r\n")
    write(tmp_path / "1.png.txt", "one")
    write(tmp_path / "._1.png", "left by macOS")
    write(tmp_path / "scores.csv", "a,b\n1,2\n")
    with pytest.raises(ModalignError, match="no caption file 2.txt"):
        load_pairs(tmp_path)
    assert [set(item.media) for item in load_pairs(tmp_path, skip_bad=True).items] == [
        {"image", "audio"},
        {"image"},
    ]


def test_shard_patterns(tmp_path):
    for n in range(3):
        write_tar(tmp_path / f"part-{n:03}.tar", [("a.png", picture(n)), ("a.txt", b"x")])
    assert len(load_pairs(tmp_path / "part-*.tar")) == 3
    assert len(load_pairs(tmp_path / "part-{000..001}.tar")) == 2
    with pytest.raises(ModalignError, match="part-003.tar does not exist"):
        load_pairs(tmp_path / "part-{000..999999999999}.tar")


def test_shard_keys_and_a_strangers_members(tmp_path):
    outside = write(tmp_path / "private.wav", sound())
    members = [
        ("v1.0/a.left.PNG", picture(1)),
        ("v1.0/a.txt", b"one"),
        ("v1.0/a.json", json.dumps({"audio": str(outside), "caption": "not this"}).encode()),
        ("v1.0/a.pkl", b"never unpickled"),
        ("v1.0/._a.png", b"left by macOS"),
        ("__meta__/b.png", b"skipped"),
        ("../escape.png", picture(2)),
        ("../escape.txt", b"two"),
    ]
    (tmp_path / "data").mkdir()
    shard = write_tar(tmp_path / "data/all.tar", members)
    pairs = load_pairs(shard)
    assert captions_of(pairs) == {1: ["one"], 2: ["two"]} and pairs.modalities == ("image",)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {outside, shard}


@pytest.mark.parametrize("damage", [lambda data: data[:600], lambda data: data[:1100], gzip.compress])
def test_a_cut_or_compressed_shard_is_refused(tmp_path, damage):
    shard = write_tar(tmp_path / "a.tar", [("a.png", picture(0)), ("a.txt", b"x")])
    with pytest.raises(ModalignError, match="a.tar is not a whole, uncompressed tar"):
        load_pairs(write(shard, damage(shard.read_bytes())))


def test_oversized_shard_members_are_refused_unread(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("a.txt", b"x")])
    member = tarfile.TarInfo("a.png")
    member.size = limits.MAX_MEMBER_BYTES + 512
    with shard.open("r+b") as file:
        file.seek(1024)
        file.write(member.tobuf())
        file.truncate(member.size + 4096)  # Sparse: it takes no room on disk.
    assert "larger than the limit" in inspect_data(shard)["problems"][0]

    member.type = tarfile.GNUTYPE_LONGNAME
    with pytest.raises(ModalignError, match="past the limit"):
        load_pairs(write(shard, member.tobuf()))


@pytest.mark.parametrize("layout", [files.as_parquet, files.as_shards])
def test_embedded_media_are_read_on_demand_from_any_thread(tmp_path, layout):
    layout(tmp_path, [(["x"], "test")] * 20)
    media = [item.media["image"] for item in load_pairs(tmp_path).items]
    assert picture(0) not in pickle.dumps(media)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda one: one.open(), media * 3)) == [picture(n) for n in range(20)] * 3


def test_parquet_with_paths_plain_bytes_and_class_labels(tmp_path):
    write(tmp_path / "0.png", picture(0))
    features = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pyarrow.table(
        {"image": ["0.png"], "audio": [sound()], "label": [1]}, metadata={"huggingface": json.dumps(features)}
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pairs = load_pairs(tmp_path, caption_column="label")
    assert captions_of(pairs) == {0: ["dog"]} and pairs.modalities == ("image", "audio")
    with pytest.raises(ModalignError, match="cannot be read as Parquet"):
        load_pairs(write(tmp_path / "b.parquet", "not Parquet"))


def test_python_objects(tmp_path):
    pairs = load_pairs(
        [
            (write(tmp_path / "no_suffix", picture(0)), "a path"),
            (picture(1), ["bytes", "two captions"]),
            (Image.new("RGB", (3, 3)), "PIL"),
            (np.ones((9, 9, 3), "uint8"), "an array"),
            (sound(), "sound bytes"),
            ((tone(), 8_000), "samples"),
            {"image": picture(2), "audio": {"array": tone(), "sampling_rate": 16_000}, "caption": "both"},
            ({"image": picture(3), "audio": tone(220)}, "both again"),
        ]
    )
    assert [sorted(item.media) for item in pairs.items] == [["image"]] * 4 + [["audio"]] * 2 + [
        ["audio", "image"]
    ] * 2
    assert load_pairs(pairs) is pairs
    assert load_pairs(pairs.items).fingerprint == pairs.fingerprint


def test_a_modality_of_ones_own(tmp_path):
    write(tmp_path / "a.npy", b"anything")
    write(tmp_path / "p.jsonl", '{"series": "a.npy", "text": "file"}\n{"series": [0.5, 2], "text": "inline"}')
    pairs = load_pairs(tmp_path, media_columns={"sensor": "series"})
    assert [item.media["sensor"].open() for item in pairs.items] == [tmp_path / "a.npy", [0.5, 2]]
    assert pickle.loads(pickle.dumps(pairs)).fingerprint == pairs.fingerprint


def test_a_missing_file_of_ones_own_modality_is_named_up_front(tmp_path):
    with pytest.raises(ModalignError, match="line 2.*absent.npy does not exist"):
        load_pairs(write(tmp_path / "p.csv", "series,text\nabsent.npy,x"), media_columns={"sensor": "series"})


def test_hugging_face_data_sets():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    )
    parts = {
        split: datasets.Dataset.from_dict(
            {"image": [{"bytes": picture(n), "path": None}], "label": [n]}, features
        )
        for n, split in enumerate(["validation", "test"])
    }
    pairs = load_pairs(datasets.DatasetDict(parts), caption_column="label")
    assert captions_of(pairs) == {0: ["cat"], 1: ["dog"]}
    assert pairs.split("val")[0].media["image"].digest == as_media(picture(0)).digest
    assert captions_of(load_pairs(parts["test"].to_iterable_dataset(), caption_column="label")) == {
        1: ["dog"]
    }


def test_digests_follow_content_not_names(tmp_path):
    forms = [write(tmp_path / "a.png", picture(0)), picture(0), io.BytesIO(picture(0)), {"bytes": picture(0)}]
    assert len({as_media(form).digest for form in forms}) == 1
    zeros = np.zeros((2, 3))
    different = [zeros, zeros.T, zeros + 1, (zeros, 8_000), (zeros, 16_000), Image.new("L", (2, 3))]
    assert len({as_media(form).digest for form in different}) == len(different)
    assert as_media(zeros.copy()).digest == as_media(zeros).digest
