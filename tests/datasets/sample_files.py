"""Small media, and a writer for each layout."""

import csv
import io
import json
import tarfile

import numpy as np
import soundfile
from PIL import Image

from modalign.datasets import load_image


def encoded(image, format="PNG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, format, **settings)
    return buffer.getvalue()


def picture(number):
    """A PNG whose colour is its number."""
    return encoded(Image.new("RGB", (4, 4), (number % 256, number // 256, 0)))


def tone(hertz=440, rate=16_000, seconds=0.25):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype("float32")


def sound(samples=None, rate=16_000, format="WAV", **settings):
    buffer = io.BytesIO()
    soundfile.write(buffer, tone() if samples is None else samples, rate, format=format, **settings)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_pictures(folder, count):
    for number in range(count):
        write(folder / f"{number}.png", picture(number))


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def number_of(item):
    red, green, _ = load_image(item.media["image"].open()).getpixel((0, 0))
    return red + 256 * green


def captions_of(pairs):
    return {number_of(item): list(item.captions) for item in pairs.items}


def splits_of(pairs):
    return {number_of(item): item.split for item in pairs.items}


def pictures_in(root, folders, sidecars=False):
    """Picture `n` lies in `folders[n]`. Returns what to load."""
    for number, folder in enumerate(folders):
        write(root / folder / f"{number}.png", picture(number))
        if sidecars:
            write(root / folder / f"{number}.txt", f"photo {number}")
    if not sidecars:
        rows = (f"{folder}/{number}.png,photo {number}\n" for number, folder in enumerate(folders))
        write(root / "metadata.csv", "file_name,caption\n" + "".join(rows))
    return root


# Each writer takes a folder and a list of (captions, split), and returns the caption file if there is one.


def _write_table(path, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return write(path, text.getvalue())


def as_csv(folder, items, name="pairs.csv", **dialect):
    write_pictures(folder, len(items))
    rows = [(f"{n}.png", text, split) for n, (texts, split) in enumerate(items) for text in texts]
    return _write_table(folder / name, [("image", "caption", "split"), *rows], **dialect)


def as_tsv(folder, items):
    return as_csv(folder, items, "pairs.tsv", delimiter="\t")


def as_semicolons(folder, items):
    return as_csv(folder, items, delimiter=";", quoting=csv.QUOTE_ALL)


def as_csv_with_lists(folder, items):
    write_pictures(folder, len(items))
    rows = [(f"{n}.png", repr(texts), split) for n, (texts, split) in enumerate(items)]
    return _write_table(folder / "pairs.csv", [("filepath", "captions", "split"), *rows])


def _records(items, key="image"):
    return [{key: f"{n}.png", "captions": texts, "split": split} for n, (texts, split) in enumerate(items)]


def as_json_lines(folder, items):
    write_pictures(folder, len(items))
    lines = [json.dumps(record, ensure_ascii=False) for record in _records(items)]
    return write(folder / "pairs.jsonl", "\n".join(lines))


def as_json_list(folder, items):
    write_pictures(folder, len(items))
    return write(folder / "pairs.json", json.dumps(_records(items), indent=1))


def as_coco(folder, items):
    write(folder / "annotations/instances_train2017.json", "not read")
    for split in {split for _, split in items}:
        chosen = [n for n, item in enumerate(items) if item[1] == split]
        for n in chosen:
            write(folder / f"{split}2017/{n}.png", picture(n))
        document = {
            "images": [{"id": n, "file_name": f"{n}.png"} for n in chosen],
            "annotations": [
                {"id": 0, "image_id": n, "caption": text} for n in chosen for text in items[n][0]
            ],
        }
        write(folder / f"annotations/captions_{split}2017.json", json.dumps(document))


def as_karpathy(folder, items):
    write_pictures(folder / "val2014", len(items))
    images = [
        {
            "filepath": "val2014",
            "filename": f"{n}.png",
            "split": split.replace("train", "restval"),
            "sentences": [{"tokens": text.split(), "raw": text} for text in texts],
        }
        for n, (texts, split) in enumerate(items)
    ]
    return write(folder / "dataset_coco.json", json.dumps({"images": images, "dataset": "coco"}))


def as_flickr(folder, items):
    write_pictures(folder / "Flicker8k_Dataset", len(items))
    for split, word in {"train": "train", "val": "dev", "test": "test"}.items():
        names = [f"{n}.png\n" for n, item in enumerate(items) if item[1] == split]
        write(folder / f"Flickr8k_text/Flickr_8k.{word}Images.txt", "".join(names))
    write(folder / "Flickr8k_text/Flickr8k.lemma.token.txt", "0.png#0\tnot read\n")
    lines = [f"{n}.png#{k}\t{text}\n" for n, (texts, _) in enumerate(items) for k, text in enumerate(texts)]
    return write(folder / "Flickr8k_text/Flickr8k.token.txt", "".join(lines))


def as_side_by_side(folder, items):
    for n, (texts, split) in enumerate(items):
        write(folder / split / f"{n}.png", picture(n))
        write(folder / split / f"{n}.txt", "\n".join(texts))


def as_metadata_folders(folder, items):
    for n, (texts, split) in enumerate(items):
        write(folder / split / f"{n}.png", picture(n))
        with (folder / split / "metadata.jsonl").open("a") as file:
            print(json.dumps({"file_name": f"{n}.png", "text": texts}), file=file)


def as_parquet(folder, items):
    import pyarrow.parquet

    records = _records(items)
    for n, record in enumerate(records):
        record["image"] = {"bytes": picture(n), "path": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "all.parquet", row_group_size=2)
    return folder / "all.parquet"


def as_shards(folder, items):
    for split in {split for _, split in items}:
        members = []
        for n in [n for n, item in enumerate(items) if item[1] == split]:
            members += [
                (f"{n}.png", picture(n)),
                (f"{n}.json", json.dumps({"caption": items[n][0]}).encode()),
            ]
        write_tar(folder / f"{split}-000.tar", members)


LINE_BASED_LAYOUTS = [as_flickr, as_side_by_side]
LAYOUTS = [
    *(as_csv, as_tsv, as_semicolons, as_csv_with_lists, as_json_lines, as_json_list, as_coco, as_karpathy),
    *(as_metadata_folders, as_parquet, as_shards, *LINE_BASED_LAYOUTS),
]
