import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

import modalign
from modalign import Index, ModalignError
from modalign.cli import main
from modalign.indexing import building
from modalign.indexing.sources import list_folder, select_media
from modalign.models.model import RetrievalModel
from tests.tiny_checkpoints import tiny_checkpoint


@pytest.fixture
def encoded(monkeypatch):
    """The names of the files that reach an encoder."""
    names = []
    embed = RetrievalModel.embed

    def recording(self, inputs, *options, **named):
        names.extend(raw.name for raws in inputs.values() for raw in raws if isinstance(raw, Path))
        return embed(self, inputs, *options, **named)

    monkeypatch.setattr(RetrievalModel, "embed", recording)
    return names


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix != ".lock"}


def assert_matches_files(index, model):
    for path, row in zip(index.paths, index.embeddings, strict=True):
        encode = model.encode_audio if path.endswith(".wav") else model.encode_image
        np.testing.assert_allclose(row, encode(path)[0], atol=1e-5)


def test_walks_media_at_any_depth_but_nothing_hidden(model, photos):
    (photos / "._0.png").write_bytes(b"resource fork")
    (photos / "notes.txt").write_text("not media")
    (photos / "deep/loop").symlink_to("..")
    shutil.copytree(photos / "deep/er", photos / ".trash")
    odd = os.fsdecode(b"line\nbreak \xff \xc3\xa9.PNG")
    shutil.copy(photos / "0.png", photos / odd)
    index = modalign.index(model, photos, photos / "index")
    names = [*(f"{n}.png" for n in range(8)), odd, *(f"deep/er/{n}.wav" for n in range(4))]
    assert index.paths == [f"photos/{name}" for name in names]
    assert isinstance(index.embeddings, np.memmap)
    assert_matches_files(index, model)


def test_encodes_only_new_content_and_drops_what_is_gone(model, photos, encoded, capsys):
    Image.new("RGB", (8, 8), "red").save(photos / "same-size.bmp")
    modalign.index(model, photos, "index")
    before = (photos / "same-size.bmp").stat()
    Image.new("RGB", (8, 8), "blue").save(photos / "same-size.bmp")
    os.utime(photos / "same-size.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    Image.new("RGB", (8, 8), "green").save(photos / "new.png")
    (photos / "0.png").rename(photos / "deep/renamed.png")
    (photos / "1.png").touch()
    (photos / "2.png").unlink()
    encoded.clear()
    index = modalign.index(model, photos, "index")
    assert encoded == ["new.png", "same-size.bmp"]
    assert "Encoded 2 files, reused 11, dropped 2." in capsys.readouterr().err
    assert_matches_files(index, model)
    assert len(snapshot("index")) == 6


def test_with_nothing_to_do_loads_no_tower_and_changes_nothing(made, retrieval_model, photos):
    before = snapshot("index")
    fresh = modalign.load(retrieval_model)
    modalign.index(fresh, photos, "index")
    assert not fresh.towers
    assert snapshot("index") == before


def test_names_every_broken_file_first_or_skips_them(model, photos, encoded, capsys):
    (photos / "cut.png").write_bytes((photos / "0.png").read_bytes()[:60])
    (photos / "dangling.jpg").symlink_to("nowhere")
    (photos / "empty.wav").touch()
    with pytest.raises(ModalignError, match=r"(?s)3 bad files.*cut.png.*dangling.jpg.*empty.wav.*`skip_bad`"):
        modalign.index(model, photos, "index")
    assert not encoded
    for _ in range(2):
        assert len(modalign.index(model, photos, "index", skip_bad=True)) == 12
        assert "Left out 3 bad files" in capsys.readouterr().err


def test_a_picture_model_notes_the_sounds_that_it_leaves_out(photos, capsys):
    assert len(select_media(photos, list_folder(photos, Path("index")), ["image"])) == 8
    assert "Left out 4 files" in capsys.readouterr().err


@pytest.mark.parametrize("update", [False, True])
def test_a_full_disk_at_any_write_ends_as_an_uninterrupted_run(model, photos, encoded, monkeypatch, update):
    monkeypatch.setattr(building, "CPU_CHUNK_FILES", 3)
    Path("start").mkdir()
    if update:
        (photos / "deep").rename("aside")
        modalign.index(model, photos, "start")
        Path("aside").rename(photos / "deep")
    writes = []
    failing = None

    def fsync(_):
        writes.append(None)
        if len(writes) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    encoded.clear()
    modalign.index(model, photos, shutil.copytree("start", "whole"))
    needed = len(encoded)
    for failing in range(1, len(writes) + 1):
        writes.clear()
        encoded.clear()
        out = shutil.copytree("start", f"stopped-{failing}")
        with pytest.raises(OSError, match="No space"):
            modalign.index(model, photos, out)
        if update:
            assert len(Index(out)) == 8
        else:
            with pytest.raises(ModalignError, match="not finished|not a modalign index"):
                Index(out)
        if Path(out, "index.json").exists():
            Path(out, f"chunk-{'0' * 16}.npy.partial").write_bytes(b"what a kill leaves")
        modalign.index(model, photos, out)
        assert snapshot(out) == snapshot("whole")
        assert len(encoded) <= needed + 3


def test_an_open_index_outlives_an_update(made, model, photos):
    (photos / "0.png").unlink()
    assert len(modalign.index(model, photos, "index")) == 11
    assert len(made.search("a ring", 50)) == 12


def test_refusals_change_nothing(made, model, converter_model, photos, scenes):
    before = snapshot("index")
    Path("unmounted").mkdir()
    Path("unrelated").mkdir()
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("mine")
    shutil.copy(scenes / "images/test-0000.png", "unrelated")
    for arguments, message in [
        ((converter_model, photos, "index"), "another model"),
        ((model, "missing", "index"), "not a folder"),
        ((model, "unmounted", "index"), "holds no image or audio"),
        ((model, "unrelated", "index"), "shares no file"),
        ((model, photos, "mine"), "other files"),
        ((model, photos, "mine/thesis.txt"), "is a file"),
    ]:
        with pytest.raises(ModalignError, match=message):
            modalign.index(*arguments)
    with FileLock("index/.modalign.lock"), pytest.raises(ModalignError, match="Another modalign command"):
        modalign.index(model, photos, "index")
    assert snapshot("index") == before
    assert [path.name for path in Path("mine").iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "format version 3"), ({"arrays": {"files": "../../mine"}}, "arrays.files")],
)
def test_a_newer_or_forged_manifest_is_refused(made, model, photos, change, message):
    manifest = Path("index/index.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **change}))
    before = snapshot("index")
    for use in (lambda: Index("index"), lambda: modalign.index(model, photos, "index")):
        with pytest.raises(ModalignError, match=message):
            use()
    assert snapshot("index") == before


@pytest.mark.parametrize("name", ["files", "paths", "embeddings", "corrections", "tokens"])
def test_a_damaged_array_is_named(made, model, name):
    (file,) = Path("index").glob(f"{name}-*.npy")
    content = file.read_bytes()
    for damage in (
        lambda: None,
        lambda: file.write_bytes(b""),
        lambda: file.write_bytes(content[:-1]),
        lambda: np.save(file, np.array([{"a": "pickle"}])),
        lambda: np.save(file, np.ones((12, 3))),
    ):
        file.unlink(missing_ok=True)
        damage()
        with pytest.raises(ModalignError, match=f"{file.name} is missing or damaged"):
            modalign.search("index", "a ring", model=model)


def test_links_in_an_index_lead_no_write_outside_it(made, model, photos):
    mine = Path("mine.txt").absolute()
    mine.write_text("mine")
    for name in ("index.json.partial", f"tokens-{'0' * 16}.npy"):
        Path("index", name).symlink_to(mine)
    (photos / "0.png").unlink()
    modalign.index(model, photos, "index")
    Path("index/.modalign.lock").unlink(missing_ok=True)
    Path("index/.modalign.lock").symlink_to(mine)
    with pytest.raises(ModalignError, match="is a link"):
        modalign.index(model, photos, "index")
    assert mine.read_text() == "mine"


def test_moves_together_with_its_model_and_files(retrieval_model, photos, encoded, tmp_path):
    shutil.copytree(photos, "here/photos")
    shutil.copytree(retrieval_model, "here/model")
    scores = [hit.score for hit in modalign.index("here/model", "here/photos", "here/index").search("a ring")]
    assert not any(os.fsencode(tmp_path) in content for content in snapshot("here/index").values())
    Path("here").rename("there")
    hits = modalign.search("there/index", "a ring")
    assert [hit.score for hit in hits] == scores
    assert all(Path(hit.path).is_file() for hit in hits)

    Path("there/model").rename("model")
    with pytest.raises(ModalignError, match="--model"):
        modalign.search("there/index", "a ring")
    assert modalign.search("there/index", "a ring", model="model") == hits
    encoded.clear()
    assert modalign.index("model", photos, "there/index").paths[0] == "photos/0.png"
    assert not encoded


def test_files_of_unknown_kinds_are_counted(model, photos, capsys):
    Path("raw").mkdir()
    for name in ("photos/a.CR2", "photos/deep/b.cr2", "photos/README", "photos/Thumbs.db", "raw/c.nef"):
        Path(name).write_text("unknown")
    for _ in range(2):  # The second time, the index itself lies among the files.
        assert len(modalign.index(model, photos, photos / "index")) == 12
        assert (
            "Left out 3 files of kinds that are not read: 2 .cr2, 1 with no suffix."
            in capsys.readouterr().err
        )
    with pytest.raises(ModalignError, match="only 1 file of kinds that are not read: 1 .nef"):
        modalign.index(model, "raw", "index")


def test_a_file_that_changes_while_it_is_encoded_is_not_stored(model, photos, monkeypatch):
    embed = RetrievalModel.embed

    def changing(*arguments):
        Image.new("RGB", (8, 8), "red").save(photos / "0.png")
        return embed(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ModalignError, match="0.png changed"):
        patch.setattr(RetrievalModel, "embed", changing)
        modalign.index(model, photos, "index")
    assert_matches_files(modalign.index(model, photos, "index"), model)


def test_an_update_copes_with_arrays_that_windows_will_not_delete(made, model, photos, monkeypatch):
    (photos / "0.png").unlink()
    unlink = Path.unlink

    def unlink_unless_mapped(path, **options):
        if path.name.startswith("embeddings") and path.suffix == ".npy":
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_unless_mapped)
        assert len(modalign.index(model, photos, "index")) == 11
    modalign.index(model, photos, "index")
    assert len(snapshot("index")) == 6


def test_with_no_model_a_new_index_takes_the_default_and_an_old_one_its_own(made, photos, monkeypatch):
    monkeypatch.setattr(building, "DEFAULT_MODEL", str(tiny_checkpoint("clip")))
    assert main(["index", "photos", "--out", "new"]) == 0
    assert Index("new").model.spec.fusion == "zero-shot" and len(Index("new")) == 8
    assert main(["index", str(tiny_checkpoint("clip")), "--out", "new", "photos"]) == 0
    before = snapshot("index")
    assert modalign.index(photos, out="index").model.folder == made.model.folder
    assert snapshot("index") == before
    with pytest.raises(ModalignError, match="out="):
        modalign.index("photos", "index")


@pytest.mark.parametrize("crop", [False, True])
def test_an_index_keeps_the_encoder_options_that_made_it(photos, crop):
    own, other = (
        modalign.load(tiny_checkpoint("clip"), encoder_options={"image": {"crop": choice}})
        for choice in (crop, not crop)
    )
    modalign.index(own, photos, "index")
    wide = photos / "wide.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (2, 6, 3), "uint8")).resize((90, 30)).save(wide)
    assert not np.allclose(own.encode_image(wide), other.encode_image(wide), atol=1e-3)
    assert_matches_files(modalign.index(other, photos, "index"), own)
    for given in (None, other):
        assert modalign.search("index", wide, model=given)[0].score == pytest.approx(1, abs=1e-5)
