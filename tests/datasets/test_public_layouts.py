"""Synthetic media in the layouts of public data sets, read with no flags."""

import gzip
import json
import pickle

import numpy as np
import pytest

from modalign.datasets import inspect_data, load_pairs
from modalign.datasets.audio import Segment, mono_blocks
from modalign.datasets.readers import text
from modalign.errors import ModalignError
from tests.datasets.sample_files import (
    captions_of,
    picture,
    sound,
    splits_of,
    tone,
    write,
    write_pictures,
    write_tar,
)

SPLITS = ("train", "val", "test")


def clip(path, number, seconds=0.05, format="WAV"):
    return write(path, sound(tone(200 + 10 * number, 8_000, seconds), 8_000, format))


def read(source, **options):
    """The file's name, captions and split of each item."""
    items = load_pairs(source, **options).items
    return sorted((next(iter(item.media.values())).path.name, *item.captions, item.split) for item in items)


def seconds(item):
    return sum(len(block) / rate for block, rate in mono_blocks(item.media["audio"]))


def test_clotho(tmp_path):
    for n, name in enumerate(["development", "validation", "evaluation"]):
        clip(tmp_path / f"clotho_audio/{name}/ rain.wav", n)
        write(
            tmp_path / f"csv/clotho_captions_{name}.csv",
            f"file_name,caption_1,caption_2\n rain.wav,a{n},b{n}",
        )
        write(tmp_path / f"csv/clotho_metadata_{name}.csv", "file_name,keywords\n rain.wav,wet")
    assert read(tmp_path) == [(" rain.wav", f"a{n}", f"b{n}", split) for n, split in enumerate(SPLITS)]
    (item,) = load_pairs(tmp_path / "csv/clotho_captions_evaluation.csv").items
    assert item.media["audio"].path.parent.name == "evaluation"


@pytest.mark.parametrize(
    "name", ["{}.wav", "Y{}.wav", "{}_30.wav", "Y{}_30.000_40.000.wav", "[{}]-[30-40].wav"]
)
def test_audiocaps(tmp_path, name):
    ids = ["-0abc_DEF-1", "Yxyz1234567", "007_ABCdefg"]
    for n, split in enumerate(SPLITS):
        clip(tmp_path / "waveforms" / split / name.format(ids[n]), n)
        write(tmp_path / f"{split}.csv", f"audiocap_id,youtube_id,start_time,caption\n{n},{ids[n]},30,c{n}")
    assert read(tmp_path) == sorted((name.format(ids[n]), f"c{n}", split) for n, split in enumerate(SPLITS))


def test_audiocaps_takes_ten_seconds_of_an_uncut_recording(tmp_path):
    clip(tmp_path / "abc.wav", 0, seconds=15)
    (item,) = load_pairs(write(tmp_path / "a.csv", "youtube_id,start_time,caption\nabc,2,x")).items
    assert (item.media["audio"].start, seconds(item)) == (2, pytest.approx(10))


def test_musiccaps(tmp_path):
    lines = ["ytid,start_s,end_s,aspect_list,caption,author_id,is_balanced_subset,is_audioset_eval"]
    for n in range(2):
        clip(tmp_path / f"music/song{n}.wav", n, seconds=1)
        lines.append(f"song{n},30,31,\"['low quality']\",c{n},4,{not n},{bool(n)}")
    items = load_pairs(write(tmp_path / "musiccaps-public.csv", "\n".join(lines))).items
    assert [(item.captions, item.split, seconds(item)) for item in items] == [
        (("c0",), "train", 1),
        (("c1",), "test", 1),
    ]


def test_wavcaps(tmp_path):
    clip(tmp_path / "flac/AudioSet_SL/Yabc.flac", 0, format="FLAC")
    entry = {"id": "Yabc.wav", "caption": "wind", "audio": "wav_path", "duration": 10.0}
    path = write(
        tmp_path / "json_files/AudioSet_SL/as_final.json",
        json.dumps({"num_captions_per_audio": 1, "data": [entry]}),
    )
    assert read(path) == read(tmp_path) == [("Yabc.flac", "wind", "train")]


def test_roco(tmp_path):
    names = [
        (split, kind) for split in ("train", "validation", "test") for kind in ("radiology", "non-radiology")
    ]
    for n, (split, kind) in enumerate(names):
        write(tmp_path / split / kind / f"images/ROCO_{n:05}.png", picture(n))
        write(tmp_path / split / kind / "captions.txt", f"ROCO_{n:05}\t A scan, number {n}\n")
        write(tmp_path / split / kind / "keywords.txt", f"ROCO_{n:05}\t\tscan\n")
    assert read(tmp_path) == [(f"ROCO_{n:05}.png", f"A scan, number {n}", SPLITS[n // 2]) for n in range(6)]


def test_ljspeech_with_its_first_file_missing(tmp_path):
    for n in (1, 2):
        clip(tmp_path / f"wavs/LJ001-000{n}.wav", n)
    lines = [f'LJ001-000{n}|"In 18{n}, he said|"In eighteen-{n}, he said' for n in range(3)]
    write(tmp_path / "metadata.csv", "\n".join(lines))
    assert "LJ001-0000.wav does not exist" in inspect_data(tmp_path)["problems"][0]
    assert read(tmp_path, skip_bad=True)[0][:2] == ("LJ001-0001.wav", '"In eighteen-1, he said')
    assert read(tmp_path, skip_bad=True, caption_column="2")[0][1] == '"In 181, he said'


def test_common_voice(tmp_path):
    header = "client_id\tpath\tsentence\tup_votes\n"
    rows = [f'u{n}\tv{n}.mp3\t"Go," said {n}\t2\n' for n in range(5)]
    for n, name in enumerate(["train", "dev", "test", "other", "invalidated"]):
        clip(tmp_path / f"cv-corpus/en/clips/v{n}.wav", n)
        write(tmp_path / f"cv-corpus/en/{name}.tsv", header + rows[n])
    write(tmp_path / "cv-corpus/en/validated.tsv", header + "".join(rows[:3]))
    assert read(tmp_path) == [(f"v{n}.wav", f'"Go," said {n}', split) for n, split in enumerate(SPLITS)]


def test_librispeech(tmp_path):
    for n, name in enumerate(["train-clean-100", "dev-clean", "test-clean"]):
        clip(tmp_path / name / f"19/{n}/19-{n}-0000.wav", n)
        write(tmp_path / name / f"19/{n}/19-{n}.trans.txt", f"19-{n}-0000 CHAPTER ONE\n")
    assert read(tmp_path) == [(f"19-{n}-0000.wav", "CHAPTER ONE", split) for n, split in enumerate(SPLITS)]


@pytest.mark.parametrize(
    "content",
    [
        '0.png,"a dog, wet"\n1.png,title',
        "0\ta dog, wet\n1\ttitle",
        "a dog, wet;0.png;train\ntitle;1.png;test",
    ],
)
def test_no_header(tmp_path, content):
    write_pictures(tmp_path, 2)
    assert captions_of(load_pairs(write(tmp_path / "a.csv", content))) == {0: ["a dog, wet"], 1: ["title"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [("0.png,a dog, wet\n1.png,a cat, dry", "Put quotes"), ("a.wav\t0.5\t1.5\thello", "look like times")],
)
def test_no_header_and_no_single_reading(tmp_path, content, message):
    write_pictures(tmp_path, 2)
    clip(tmp_path / "a.wav", 0)
    with pytest.raises(ModalignError, match=message):
        load_pairs(write(tmp_path / "a.csv", content))


def test_the_id_column_is_the_one_that_names_the_media(tmp_path):
    for n in range(2):
        write(tmp_path / f"any name/{n:012}.png", picture(n))
    pairs = load_pairs(write(tmp_path / "a.csv", "row,id,image_id,caption\n0,0,1,one\n1,1,0,zero"))
    assert captions_of(pairs) == {0: ["zero"], 1: ["one"]} and pairs.columns["file"] == "image_id"


def test_a_search_never_picks_another_file_of_the_same_name(tmp_path):
    write_pictures(tmp_path / "full", 2)
    write(tmp_path / "thumbnails/0.png", picture(7))
    with pytest.raises(ModalignError, match="fits several files.*`media_root`"):
        load_pairs(write(tmp_path / "a.csv", "image,caption\n0.png,x"))
    with pytest.raises(ModalignError, match="gone/0.png does not exist"):
        load_pairs(write(tmp_path / "a.csv", "image,caption\nfull/1.png,x\ngone/0.png,y"))


def test_another_data_sets_media_are_not_borrowed(tmp_path):
    write_pictures(tmp_path / "theirs/images", 1)
    write(tmp_path / "theirs/pairs.csv", "image,caption\n0.png,theirs")
    with pytest.raises(ModalignError, match="does not exist"):
        load_pairs(write(tmp_path / "ours/pairs.csv", "image,caption\n0.png,ours"))


def test_missing_sounds_are_not_replaced_by_pictures(tmp_path):
    write_pictures(tmp_path, 1)
    with pytest.raises(ModalignError, match="a.wav does not exist"):
        load_pairs(write(tmp_path / "a.csv", "id,file_name,audio,caption\n0,0.png,a.wav,x"))


@pytest.mark.parametrize(
    "backup",
    [
        "old/backup/metadata.csv",
        "v1/metadata.csv",
        "pairs_old.csv",
        "Copy of pairs.csv",
        "pairs (1).csv",
        "metadata.bak.csv",
    ],
)
def test_a_backup_never_wins(tmp_path, backup):
    write_pictures(tmp_path, 1)
    write(tmp_path / "pairs.csv", "image,caption\n0.png,new")
    write(tmp_path / backup, f"image,caption\n{tmp_path / '0.png'},stale")
    pairs = load_pairs(tmp_path)
    assert captions_of(pairs) == {0: ["new"]} and any(backup in note for note in pairs.notes)


def test_a_backup_is_not_joined_to_its_original(tmp_path):
    for folder, caption in ((tmp_path, "new"), (tmp_path / "old", "stale")):
        write_pictures(folder, 1)
        write(folder / "metadata.csv", f"file_name,text\n0.png,{caption}")
    assert captions_of(load_pairs(tmp_path)) == {0: ["new"]}


@pytest.mark.parametrize("old", ["backup", "old", "v1"])
def test_a_backup_does_not_stand_in_for_other_captions(tmp_path, old):
    write_pictures(tmp_path, 1)
    write(tmp_path / old / "metadata.csv", "file_name,text\n../0.png,stale")
    write(tmp_path / "pairs.csv", "shot,words\n0.png,new")
    with pytest.raises(ModalignError, match="'shot', 'words'"):
        load_pairs(tmp_path)
    write(tmp_path / "0.txt", "new")
    assert captions_of(load_pairs(tmp_path)) == {0: ["new"]}


def test_numbered_versions_are_not_parts(tmp_path):
    write_pictures(tmp_path, 1)
    for number in ("001", "002"):
        write(tmp_path / f"pairs_{number}.csv", f"image,caption\n0.png,{number}")
    with pytest.raises(ModalignError, match="several caption files"):
        load_pairs(tmp_path)


def test_a_text_file_of_any_name_is_read_if_it_names_the_media(tmp_path):
    for n, folder in enumerate("ab"):
        write(tmp_path / folder / f"{n}.png", picture(n))
    write(tmp_path / "README.txt", "café".encode("cp1252"))
    write(tmp_path / "words.txt", "My photos\n\na/0.png\ta dog\nb/1.png\ta cat")
    assert captions_of(load_pairs(tmp_path)) == {0: ["a dog"], 1: ["a cat"]}


def test_a_folder_for_each_class(tmp_path):
    for n, folder in enumerate(["train/train", "train/007.red_fox", "val/red_fox/images", "test/train"]):
        write(tmp_path / folder / f"{n}.png", picture(n))
    pairs = load_pairs(tmp_path)
    assert captions_of(pairs) == {0: ["train"], 1: ["red fox"], 2: ["red fox"], 3: ["train"]}
    assert splits_of(pairs) == {0: "train", 1: "train", 2: "val", 3: "test"}


@pytest.mark.parametrize(
    ("name", "content"), [("notes.csv", "shot,words\ncat/0.png,a cat"), ("cat/0.json", '{"alt": "a cat"}')]
)
def test_folder_names_do_not_stand_in_for_captions_that_were_not_read(tmp_path, name, content):
    for n, folder in enumerate(["cat", "dog"]):
        write(tmp_path / folder / f"{n}.png", picture(n))
    write(tmp_path / "settings.json", '{"size": 3}')
    assert len(load_pairs(tmp_path)) == 2
    write(tmp_path / name, content)
    with pytest.raises(ModalignError, match=name):
        load_pairs(tmp_path)


def test_caption_files_beside_tag_files_or_in_their_own_folder(tmp_path):
    write_pictures(tmp_path / "a", 1)
    write(tmp_path / "a/0.caption", "a fox")
    write(tmp_path / "a/0.txt", "fox, outdoors")
    assert captions_of(load_pairs(tmp_path / "a")) == {0: ["a fox"]}
    assert captions_of(load_pairs(tmp_path / "a", caption_column="txt")) == {0: ["fox, outdoors"]}
    write_pictures(tmp_path / "b/photos", 1)
    write(tmp_path / "b/captions/0.txt", "a fox")
    assert captions_of(load_pairs(tmp_path / "b")) == {0: ["a fox"]}


def test_gzipped_tables(tmp_path, monkeypatch):
    write_pictures(tmp_path, 3)
    write(tmp_path / "train-000.csv.gz", gzip.compress(b"image,caption\n0.png,a"))
    write(tmp_path / "train-001.csv.gz", gzip.compress(b"image,caption\n1.png,b"))
    path = write(tmp_path / "test.jsonl.gz", gzip.compress(b'{"image": "2.png", "text": "c"}'))
    pairs = load_pairs(tmp_path)
    assert captions_of(pairs) == {0: ["a"], 1: ["b"], 2: ["c"]} and splits_of(pairs)[2] == "test"
    with pytest.raises(ModalignError, match="not a whole gzip file"):
        load_pairs(write(tmp_path / "cut.csv.gz", path.read_bytes()[:-9]))
    monkeypatch.setattr(text, "MAX_UNZIPPED_BYTES", 10)
    with pytest.raises(ModalignError, match="more than the limit"):
        load_pairs(path)


def test_gzipped_shards_with_a_caption_a_line(tmp_path):
    for n in range(2):
        plain = write_tar(tmp_path / "plain", [("a.png", picture(n)), ("a.txt", b"one\r\n\r\ntwo\n")])
        shard = write(tmp_path / f"{n}.tar.gz", gzip.compress(plain.read_bytes()))
    pairs = pickle.loads(pickle.dumps(load_pairs(tmp_path)))
    assert captions_of(pairs) == {0: ["one", "two"], 1: ["one", "two"]} and pairs.caption_column == "txt"
    with pytest.raises(ModalignError, match="not a whole, gzipped tar"):
        load_pairs(write(shard, shard.read_bytes()[:100]))


def test_a_shards_json_never_names_a_file_outside_it(tmp_path):
    record = {"source_id": str(write(tmp_path / "private.png", picture(0))), "caption": "x"}
    with pytest.raises(ModalignError, match="no picture or sound column"):
        load_pairs(write_tar(tmp_path / "a.tar", [("a.json", json.dumps(record).encode())]))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start,end", "0.5,0.75"),
        ("Start Time (s),End Time (s)", "0:00.5,00:00:00.750"),
        ("offset,duration", '"0,5",.25'),
        ("onset,offset", "0.5,0.75"),
        ("start_ms,end_ms", "500,750"),
        ("offset", "0.75"),
    ],
)
def test_times_give_a_segment(tmp_path, header, cells):
    clip(tmp_path / "talk.wav", 0, seconds=1)
    (item,) = load_pairs(write(tmp_path / "a.csv", f"audio,text,{header}\ntalk.wav,x,{cells}")).items
    assert seconds(item) == 0.25 and item.media["audio"].start >= 0.5


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("start,end\ntalk.wav,x,soon,1", "no time in seconds"),
        ("start_sample,end_sample\ntalk.wav,x,0,1", "no time in seconds"),
        ("start,end\ntalk.wav,x,,0.5", "'start' is empty"),
        ("offset,duration\ntalk.wav,x,,0.5", "'offset' is empty"),
        ("start,end\ntalk.wav,x,1,0.5", "is no segment"),
        ("start,end\ntalk.wav,x,5,9", "outside the recording"),
        ("start\ntalk.wav,x,0\ntalk.wav,y,0.5", "several start times"),
    ],
)
def test_times_that_give_no_segment(tmp_path, rows, message):
    clip(tmp_path / "talk.wav", 0, seconds=1)
    with pytest.raises(ModalignError, match=message):
        load_pairs(write(tmp_path / "a.csv", f"audio,text,{rows}"))


@pytest.mark.parametrize(
    "rows", ["offset,duration\ntalk.wav,x,,1", "start_time,end_time\ntalk.wav,x,2020-01-01 10:00,"]
)
def test_times_that_only_describe_the_file(tmp_path, rows):
    clip(tmp_path / "talk.wav", 0, seconds=1)
    assert read(write(tmp_path / "a.csv", f"audio,text,{rows}")) == [("talk.wav", "x", "train")]


def test_segments_of_one_recording_are_carved_together():
    sounds = [sound(tone(200 + 10 * n)) for n in range(10)]
    rows = [{"audio": one, "start": k / 10, "duration": 0.1, "text": "x"} for one in sounds for k in range(2)]
    items = load_pairs([*rows, *({"audio": one, "text": "whole"} for one in sounds)]).items
    wholes = [
        media.recording if isinstance(media := item.media["audio"], Segment) else media for item in items
    ]
    assert len(items) == 30 and {item.split for item in items} == set(SPLITS)
    assert len({(whole.digest, item.split) for whole, item in zip(wholes, items, strict=True)}) == 10


@pytest.mark.parametrize(
    "entry",
    [
        (tone(), 16_000),
        (16_000, tone()),
        (picture(0), "bark.wav"),
        (picture(0), sound(), "a dog"),
        (picture(0), tone()),
        (picture(0), [101, 2023, 102]),
        ((picture(0), sound()), "a dog"),
        (picture(0), "a dog", "another caption"),
    ],
    ids=range(8),
)
def test_a_tuple_of_other_things_is_not_read_as_media_and_caption(entry):
    with pytest.raises(ModalignError, match="entry 0"):
        load_pairs([entry])


def test_a_class_number_beside_a_picture_is_its_caption():
    assert load_pairs([(np.ones((28, 28), "uint8"), 7)]).items[0].captions == ("7",)


def test_files_of_one_name_in_dev_and_val_folders_stay_apart(tmp_path):
    for number, split in enumerate(("dev", "val", "eval")):
        write(tmp_path / f"data/{split}/a.png", picture(number))
        write(tmp_path / f"captions/{split}.csv", f"file_name,caption\na.png,{split}\n")
    found = {
        item.media["image"].path.parent.name: (*item.captions, item.split)
        for item in load_pairs(tmp_path).items
    }
    assert found == {"dev": ("dev", "train"), "val": ("val", "val"), "eval": ("eval", "test")}


def test_class_folders_with_split_lists_in_two_formats(tmp_path):
    for number in range(6):
        write(tmp_path / f"images/{('pho', 'apple_pie')[number % 2]}/p{number}.png", picture(number))
    for split, names in {"train": ["pho/p0", "apple_pie/p1", "pho/p2"], "test": ["pho/p4"]}.items():
        write(tmp_path / f"meta/{split}.txt", "\n".join(names))
        write(tmp_path / f"meta/{split}.json", json.dumps({"pho": names}))
    pairs = load_pairs(tmp_path)
    assert len(pairs) == 4 and [item.media["image"].path.name for item in pairs.split("test")] == ["p4.png"]


def test_several_files_for_one_caption_are_refused_as_such():
    with pytest.raises(ModalignError, match="several files for one caption"):
        load_pairs([{"image": ["a.png", "b.png"], "caption": "two"}])
