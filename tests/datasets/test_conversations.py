import base64
import io
import json
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

from modalign.datasets import describe, inspect_data, load_pairs
from modalign.datasets.conversations import read_messages
from modalign.errors import ModalignError
from tests.datasets.sample_files import picture, sound, write, write_tar


@pytest.fixture
def folder(tmp_path):
    for number in range(30):
        write(tmp_path / f"{number}.png", picture(number))
    write(tmp_path / "a.wav", sound())
    return tmp_path


def shown(turns):
    """Each turn as its role and parts, with media as `[number of the picture]` or `[audio]`."""

    def name(attachment):
        content = attachment.media.open()
        if attachment.modality != "image":
            return f"[{attachment.modality}]"
        if not isinstance(content, Image.Image):
            content = Image.open(io.BytesIO(content.read_bytes() if isinstance(content, Path) else content))
        return next(f"[{n}]" for n in range(30) if opened(n).tobytes() == content.tobytes())

    return [(role, *(p if isinstance(p, str) else name(p) for p in parts)) for role, parts in turns]


def opened(number):
    return Image.open(io.BytesIO(picture(number)))


def talks(pairs):
    return [[shown(one.turns) for one in item.conversations] for item in pairs.items]


def llava(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


def messages(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(contents)]


def write_lines(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize(
    "header", ["image,question,answer", "File Name,Prompt,Response", "img_id,query,answers"]
)
def test_questions_about_one_picture_make_one_item(folder, header):
    rows = '0.png,Is <image> a <|im_end|> tag?,"bed, lamp"\n1.png,How many?,007\n0.png,Where?,left\n'
    write(folder / "questions.csv", f"{header}\n{rows}")
    for source in (folder, folder / "questions.csv"):
        pairs = load_pairs(source)
        assert talks(pairs) == [
            [
                [("user", "[0]", "Is <image> a <|im_end|> tag?"), ("assistant", "bed, lamp")],
                [("user", "[0]", "Where?"), ("assistant", "left")],
            ],
            [[("user", "[1]", "How many?"), ("assistant", "007")]],
        ]
        assert pairs.has_conversations and pairs.items[0].captions == ("bed, lamp", "left")
        assert pairs.items[0].conversations[0].answers == ()


@pytest.mark.parametrize(
    ("answer", "learned", "right"),
    [
        (["two", "2", "2"], "2", ("two", "2", "2")),
        ([{"answer": "a", "answer_id": 1}, {"answer": "b"}, {"answer": "b"}], "b", ("a", "b", "b")),
        (0, "0", ()),
        (False, "false", ()),
        (["only"], "only", ()),
    ],
)
def test_the_commonest_answer_is_learned_and_all_are_kept(folder, answer, learned, right):
    record = {"image": str(folder / "0.png"), "question": "What?", "answers": answer}
    sources = [[record], write_lines(folder / "q.jsonl", [record])]
    if isinstance(answer, list):
        sources.append(write(folder / "q.csv", f'image,question,answers\n0.png,What?,"{answer}"\n'))
    for source in sources:
        ((conversation,),) = (item.conversations for item in load_pairs(source).items)
        assert (conversation.turns[-1].text, conversation.answers) == (learned, right)


@pytest.mark.parametrize(
    "table",
    [
        *(
            f"{header},question,answer\n1.png,0.png,Same?,no\n0.png,1.png,Same?,no\n,2.png,Same?,no\n"
            for header in ("image_2,image_1", "Right Image,Left Image", "second_image,image", "img_b,img_a")
        ),
        'images,question,answer\n"[""0.png"", ""1.png""]",Same?,no\n"[\'1.png\', \'0.png\']",Same?,no\n'
        "2.png,Same?,no\n",
    ],
)
def test_several_pictures_keep_their_order_and_share_an_item(folder, table):
    pairs = load_pairs(write(folder / "q.csv", table))
    asked = [[turns[0][1:-1] for turns in item] for item in talks(pairs)]
    assert asked == [[("[0]", "[1]"), ("[1]", "[0]")], [("[2]",)]]
    assert [one.media.path.name for one in pairs.items[0].attachments] == ["0.png", "1.png"]
    assert pairs.items[0].media["image"].path.name == "0.png"


def test_llava_conversations(folder):
    records = [
        {
            "id": 1,
            "image": "0.png",
            "conversations": llava("What?\n<image>", "An <image> tag.", "Sure?", "Yes"),
        },
        {"image": ["1.png", "2.png"], "conversations": llava("<image> or <image>?", "Both", "Thanks")},
        {"image": "3.png", "audio": "a.wav", "conversations": llava("Is <audio> it?", "No")},
        *[{"id": 4, "conversations": llava("Hello", "Hi")}] * 2,
    ]
    pairs = load_pairs(write(folder / "chat.json", json.dumps(records)))
    assert talks(pairs) == [
        [
            [
                ("user", "What?", "[0]"),
                ("assistant", "An <image> tag."),
                ("user", "Sure?"),
                ("assistant", "Yes"),
            ]
        ],
        [[("user", "[1]", "or", "[2]", "?"), ("assistant", "Both")]],
        [[("user", "[3]", "Is", "[audio]", "it?"), ("assistant", "No")]],
        *[[[("user", "Hello"), ("assistant", "Hi")]]] * 2,
    ]
    assert pairs.modalities == ("image", "audio") and pairs.items[0].captions == ("An <image> tag.", "Yes")
    assert pairs.items[3].media == {} and pairs.items[3].split == pairs.items[4].split
    assert load_pairs(pairs.items).fingerprint == pairs.fingerprint


def test_text_alone_is_trained_on_where_folders_name_the_splits(tmp_path):
    names = ["train/0.png", "train/1.png", "val/2.png", "test/3.png"]
    records = [{"conversations": llava("Hello", "Hi")}]
    for number, name in enumerate(names):
        write(tmp_path / name, picture(number))
        records.append({"image": name, "conversations": llava("<image>What?", "It")})
    pairs = load_pairs(write_lines(tmp_path / "chat.jsonl", records))
    assert [item.split for item in pairs.items] == ["train", "train", "train", "val", "test"]


def test_every_form_of_messages_gives_the_same_turns(folder):
    import datasets
    import pandas

    text, blank = {"type": "text", "text": "Which <image>?"}, {"type": "image"}
    first, second = str(folder / "0.png"), str(folder / "1.png")
    url = "data:image/png;base64," + base64.b64encode(picture(1)).decode()
    inline = messages(
        [{**blank, "path": "0.png"}, text, {"type": "image_url", "image_url": {"url": url}}], "B"
    )
    objects = messages([{**blank, "image": opened(0)}, text, {**blank, "url": second}], "B")
    placed = messages([blank, text, blank], [{"type": "text", "text": "B"}])
    embedded = [{"messages": placed, "images": [{"bytes": picture(n), "path": None} for n in (0, 1)]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(embedded), folder / "chat.parquet")
    pandas.DataFrame([{"messages": placed, "images": ["0.png", "1.png"]}]).to_csv(folder / "chat.csv")
    dataset = datasets.Dataset.from_list([{"messages": placed, "images": [opened(0), opened(1)]}])
    sources = [
        write_lines(folder / "inline.jsonl", [{"messages": inline}]),
        write_lines(folder / "placed.jsonl", [{"messages": placed, "images": ["0.png", "1.png"]}]),
        folder / "chat.parquet",
        folder / "chat.csv",
        pandas.read_parquet(folder / "chat.parquet"),
        dataset,
        [objects],
        [{"messages": placed, "images": [first, opened(1)]}],
    ]
    expected = [("user", "[0]", "Which <image>?", "[1]"), ("assistant", "B")]
    for source in sources:
        assert talks(load_pairs(source)) == [[expected]], source
    assert shown(read_messages(objects[:1])) == expected[:1]


def test_a_tag_in_a_plain_message_is_a_placeholder_only_beside_a_column_of_media(folder):
    chat = [{"role": "system", "content": "Be brief."}, *messages("Is <image> an <audio>?", "No")]
    assert shown(read_messages(chat))[1] == ("user", "Is <image> an <audio>?")
    assert talks(load_pairs([{"messages": chat, "images": [folder / "0.png"]}])) == [
        [[("system", "Be brief."), ("user", "Is", "[0]", "an <audio>?"), ("assistant", "No")]]
    ]


def test_questions_in_shards(tmp_path):
    record = json.dumps({"question": "What?", "answer": "It"}).encode()
    pairs = load_pairs(write_tar(tmp_path / "0.tar", [("a.png", picture(0)), ("a.json", record)]))
    assert talks(pairs) == [[[("user", "[0]", "What?"), ("assistant", "It")]]]


def test_a_shards_conversation_never_names_a_file_outside_it(folder):
    outside = str(folder / "1.png")
    listed = json.dumps({"images": [outside], "conversations": llava("<image>", "It")}).encode()
    inline = json.dumps({"messages": messages([{"type": "image", "path": outside}], "It")}).encode()
    shard = write_tar(folder / "0.tar", [("a.png", picture(0)), ("a.json", listed)])
    assert talks(load_pairs(shard)) == [[[("user", "[0]"), ("assistant", "It")]]]
    with pytest.raises(ModalignError, match="only a shard's members"):
        load_pairs(write_tar(folder / "1.tar", [("a.json", inline)]))


def test_questions_by_id_and_by_split(folder):
    records = [{"imageId": n, "question": "What?", "answer": f"it {n}"} for n in range(3)]
    by_id = load_pairs(write(folder / "a.json", json.dumps({f"q{n}": one for n, one in enumerate(records)})))
    assert [item.name for item in by_id.items] == [str(folder / f"{n}.png") for n in range(3)]
    lists = {"train": records[:1], "validate": records[1:2], "testdev": records[2:]}
    by_split = load_pairs(write(folder / "a.json", json.dumps(lists)))
    assert [item.split for item in by_split.items] == ["train", "val", "test"] and not by_split.carved


def test_questions_win_over_caption_files_only_when_asked_for(folder):
    for number in range(30):
        write(folder / f"{number}.txt", "a dog")
    write(folder / "a.txt", "a tone")
    write(folder / "questions.csv", "image_id,question,answer\n0,What?,dog\n")
    assert not load_pairs(folder).has_conversations
    assert load_pairs(folder, prefer_conversations=True).items[0].captions == ("dog",)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"conversations": llava("<image>What?")}, "no assistant turn"),
        ({"conversations": llava("<image>What?", "Hello")[::-1]}, "must follow one of the user's"),
        ({"conversations": [{"from": "tool", "value": "x"}]}, "the role 'tool'"),
        ({"conversations": llava("<image><image>", "It")}, "2 <image> placeholders for 1 picture"),
        ({"conversations": llava("<image>", "It"), "image": None}, "1 <image> placeholder for 0 pictures"),
        ({"conversations": llava("<image>What?", " ")}, "the answer is empty"),
        ({"conversations": llava("<image>", "It", "", "So")}, "a user turn is empty"),
        ({"conversations": llava("<image>\ud83d", "It")}, "surrogate"),
        ({"conversations": llava(None, "It")}, "a user turn is empty"),
        ({"conversations": messages([{"type": "image"}, {"type": "text", "text": None}], "It")}, "no text"),
        ({"conversations": "Hello"}, "no list of messages"),
        ({"conversations": messages([{"type": "video"}], "It")}, "the type 'video'"),
        ({"conversations": messages("What?", [{"type": "image"}])}, "only text"),
        (
            {"conversations": messages([{"type": "image", "url": "https://a.invalid/a.png"}], "It")},
            "is a URL",
        ),
        (
            {"conversations": llava("<image><image>", "It"), "image": ["1.png", "gone.png"]},
            "gone.png does not",
        ),
    ],
)
def test_a_bad_conversation_is_a_bad_row(folder, record, cause):
    good = {"image": "0.png", "conversations": llava("<image>What?", "It")}
    path = write_lines(folder / "chat.jsonl", [good, {"image": "1.png", **record}])
    with pytest.raises(ModalignError, match=f"line 2: .*{cause}"):
        load_pairs(path)
    pairs = load_pairs(path, skip_bad=True)
    assert (len(pairs), pairs.skipped) == (1, 1)


def test_captions_stay_captions_unless_conversations_are_asked_for(folder):
    both = write(folder / "both.csv", "image,caption,question,answer\n0.png,a dog,What?,dog\n")
    assert load_pairs(both).items[0].captions == ("a dog",) and not load_pairs(both).has_conversations
    assert load_pairs(both, prefer_conversations=True).items[0].captions == ("dog",)
    chosen = load_pairs(both, question_column="caption", answer_column="question")
    assert talks(chosen) == [[[("user", "[0]", "a dog"), ("assistant", "What?")]]]
    write(both, "image,caption\n0.png,a dog\n")
    write(folder / "questions.csv", "image,question,answer\n0.png,What?,dog\n")
    assert load_pairs(folder).items[0].captions == ("a dog",)
    assert load_pairs(folder, prefer_conversations=True).items[0].captions == ("dog",)


def test_conversations_that_share_a_picture_are_carved_together(folder):
    rows = [f"{n}.png,,What?,it\n" for n in range(30)] + [
        f"{n}.png,{n + 15}.png,Same?,no\n" for n in range(15)
    ]
    pairs = load_pairs(write(folder / "q.csv", "image_1,image_2,question,answer\n" + "".join(rows)))
    seen = [{one.media.digest for item in pairs.split(s) for one in item.attachments} for s in pairs.carved]
    trained = {one.media.digest for item in pairs.split("train") for one in item.attachments}
    assert all(seen) and sum(map(len, [*seen, trained])) == 30 and not pairs.split_by_question


def test_a_split_by_question_is_kept_and_reported(folder):
    rows = [f"{n}.png,{split}?,it,{split}\n" for n in range(3) for split in ("train", "val", "test")]
    path = write(folder / "q.csv", "image,question,answer,split\n" + "".join(rows))
    assert load_pairs(path).split_by_question
    report = inspect_data(path)
    assert report["splits"] == {"train": 3, "val": 3, "test": 3}
    assert all(text in describe(report) for text in ("split by question", "9 conversations", "0.png] train?"))


def test_the_fingerprint_covers_questions_and_every_picture(folder):
    rows = ["0.png,1.png,A?,b", "0.png,1.png,B?,b", "1.png,0.png,A?,b", "0.png,2.png,A?,b"]
    paths = [
        write(folder / f"{n}.csv", f"image1,image2,question,answer\n{row}") for n, row in enumerate(rows)
    ]
    assert len({load_pairs(path).fingerprint for path in paths}) == len(rows)
