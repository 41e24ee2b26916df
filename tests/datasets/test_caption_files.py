import pytest

from modalign.datasets import limits, load_pairs
from modalign.errors import ModalignError
from tests.datasets.sample_files import captions_of, picture, sound, write, write_pictures

CLEAN = {0: ["a dog, wet"], 1: ["café"]}


@pytest.fixture
def read(tmp_path):
    write_pictures(tmp_path, 3)
    return lambda content, name="pairs.csv", **options: captions_of(
        load_pairs(write(tmp_path / name, content), **options)
    )


@pytest.mark.parametrize(
    "content",
    [
        'image,caption\n0.png,"a dog, wet"\n1.png,café',
        "image\tcaption\n0.png\ta dog, wet\n1.png\tcafé\n",
        "image\tcaption\n0.png\ta\xa0dog, wet\0\n1.png\tcafe\u0301\n",
        "sep=;\nimage;caption\n0.png;a dog, wet\n1.png;café\n",
        '\ufeff"image","caption"\r\n0.png,"a dog, wet"\r\n1.png,café\r\n',
        'image,caption\r0.png,"a dog, wet"\r1.png,café\r',
        '\nimage,caption\n\n,\n0.png,"a dog, wet"\n  \n1.png,café\n,\n',
        'Photos, with a caption each\nExported today,\n\nimage,caption\n0.png,"a dog, wet"\n1.png,café\n',
        ' File Name , CAPTION \n0.png , "a dog, wet"\n 1.png, café \n',
        ',filepath,title,,\n0,0.png,"a dog, wet",,\n1,.\\1.png,café,,\n',
        'text,file_name\n"a dog, wet",0.png\ntext,file_name\ncafé,1.png\n',
    ],
)
def test_saved_variants_give_the_same_pairs(read, content):
    assert read(content) == CLEAN


@pytest.mark.parametrize("cell", ['"[""a"", ""b""]"', "\"['a', 'b']\"", "['a' 'b']"])
def test_a_list_in_one_cell(read, cell):
    assert read(f"image,captions\n0.png,{cell}\n1.png,[laughs]\n") == {0: ["a", "b"], 1: ["[laughs]"]}


def test_numbered_caption_columns(read):
    assert read("file_name,caption_1,caption_2\n0.png,a,b\n1.png,c,\n") == {0: ["a", "b"], 1: ["c"]}


def test_json_numbers_stay_as_written(read):
    assert read('{"image": "0.png", "caption": [1.50, 7, true]}', "p.jsonl") == {0: ["1.50", "7", "true"]}


def test_json_from_file_names_to_captions(read):
    assert read('{"0.png": "a dog, wet", "1.png": ["café"]}', "p.json") == CLEAN


def test_stray_quotes_never_swallow_rows(read):
    content = 'image,caption\n0.png,"open\n1.png,plain\n2.png,12"\n'
    with pytest.raises(ModalignError, match="line 2 cannot be split"):
        read(content)
    assert read(content.replace(",", "\t")) == {0: ['"open'], 1: ["plain"], 2: ['12"']}


@pytest.mark.parametrize(
    "content",
    [
        'image,caption\nmy 0.png,"open\nmy 1.png,12"',
        'caption,image\n"open,0.png\n12",1.png',
        'id,caption\n0,"open\n1,12"',
    ],
)
def test_stray_quotes_are_found_whatever_names_the_media(read, tmp_path, content):
    write(tmp_path / "my 1.png", picture(1))
    with pytest.raises(ModalignError, match="line 2 cannot be split"):
        read(content)


def test_unusual_columns_are_listed_with_the_flag_that_picks_one(read):
    content = "shot,words,fold\n0.png,a,test\n"
    with pytest.raises(ModalignError, match="'shot', 'words', 'fold'.*`caption_column`.*`image_column`"):
        read(content)
    assert read(content, image_column="Shot", caption_column="words", split_column="fold") == {0: ["a"]}


def test_a_file_column_beside_a_sound_column_keeps_both(tmp_path):
    write(tmp_path / "a.png", picture(0))
    write(tmp_path / "a.wav", sound())
    write(tmp_path / "p.csv", "file_name,audio,text\na.png,a.wav,x\n")
    assert load_pairs(tmp_path).modalities == ("image", "audio")


def test_other_encodings_are_named_and_never_guessed(read):
    content = 'image,caption\r\n0.png,"a dog, wet"\r\n1.png,café\r\n'
    with pytest.raises(ModalignError, match="pairs.csv line 3 .*`encoding`"):
        read(content.encode("cp1252"))
    for encoding in ("cp1252", "utf-16"):
        assert read(content.encode(encoding), encoding=encoding) == CLEAN


def test_absolute_paths_media_root_and_decomposed_accents(read, tmp_path):
    write(tmp_path / "far/e\u0301.png", picture(7))
    content = f"image,caption\n{tmp_path / '0.png'},a\n\xe9.png,b\n"
    assert read(content, media_root=str(tmp_path / "far")) == {0: ["a"], 7: ["b"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "", "is empty"),
        ("p.csv", "image,caption\n", "holds no captioned"),
        ("p.csv", "absent.png,a dog\n", "has no header"),
        ("p.csv", "image,caption,caption\n0.png,a,b\n", "two columns named"),
        ("p.csv", "image,caption\n0.png,a dog, wet\n", "line 2: it has more cells"),
        ("p.csv", "image,caption,split\n0.png,a,holdout\n", "line 2: the split 'holdout'"),
        ("p.csv", "image,caption,split\n0.png,a,test\n1.png,b,\n", "line 3: it names no split"),
        ("p.csv", "image,caption\nhttps://example.invalid/a.png,a\n", "is a URL"),
        ("p.csv", "image,caption\n.,a\n", "is not a file"),
        ("p.csv", f"image,caption\n{'n' * 5_000}.png,a\n", "does not exist"),
        (
            "p.csv",
            f"image,caption\n0.png,{'a' * (limits.MAX_CAPTION_CHARACTERS + 1)}",
            "longer than the limit",
        ),
        ("p.jsonl", '{"image": "0.png", "text": "a"}\n{"image": ', "line 2: it is not valid JSON"),
        ("p.csv", f"image,caption\n0.png,{'a' * 200_000}", "line 2 has a cell longer than the limit"),
        ("p.jsonl", '{"image": "0.png", "text": NaN}', "is empty"),
        ("p.jsonl", '{"image": "0.png", "text": "\\ud83d"}', "surrogate"),
        ("p.json", "[" * 101 + "]" * 101, "nests deeper"),
        ("p.json", "[" * 100_000, "nests deeper"),
        ("p.xlsx", "PK", "Save it as"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_cause(read, name, content, message):
    with pytest.raises(ModalignError, match=message):
        read(content, name)
