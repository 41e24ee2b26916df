import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import modalign
from modalign import Index, ModalignError
from modalign.cli import main
from modalign.indexing import searching, store
from modalign.models import scoring

TEXTS = ["a small red ring at the top left", "a large blue square", "a cross"]


@pytest.mark.parametrize("trained", ["retrieval_model", "converter_model"])
def test_order_is_that_of_evaluation_under_every_rule(trained, request, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BLOCK_BYTES", 5000)
    model = modalign.load(request.getfixturevalue(trained))
    model.spec = replace(
        model.spec, scoring=replace(model.spec.scoring, correction_weight=1, rerank_weight=2)
    )
    # Briefly trained texts are so alike that their correction would cancel the cosine.
    model.training_queries["text"] = torch.randn_like(model.training_queries["text"])
    index = modalign.index(model, scenes / "images", tmp_path / "index")
    vectors, tokens = model.embed({"image": index.paths}, with_tokens=True)
    media = scoring.Embedded(vectors, [row.half().float() for row in tokens])
    # One copy of the query for each picture as its right answer gives every picture's rank.
    positives = torch.arange(len(index))[:, None].expand(-1, 2)
    vector, words = model.embed({"text": TEXTS[:1]}, with_tokens=True)
    texts = scoring.Embedded(vector.expand(len(index), -1), words * len(index))
    orders = set()
    for rule in ("cosine", "corrected", "reranked"):
        ranks = scoring.rank(model, media, texts, positives, "image", rule).to_media.tolist()
        hits = index.search(TEXTS[0], 1000, rule=rule)
        scores = {hit.path: hit.score for hit in hits}
        ranked = [scores[path] for _, path in sorted(zip(ranks, index.paths, strict=True))]
        assert ranked == pytest.approx([hit.score for hit in hits], abs=1e-6)  # Rounding may swap a near tie.
        assert [hit.score for hit in hits] == sorted(scores.values(), reverse=True)
        assert index.search(TEXTS[0], 3, rule=rule) == hits[:3]
        orders.add(tuple(scores))
        model.spec = replace(model.spec, scoring=replace(model.spec.scoring, rule=rule))
        assert index.search(TEXTS[0], 1000) == hits
    assert len(orders) == 3


def test_a_text_search_loads_only_the_text_tower(made):
    index = Index("index")
    index.search(TEXTS[1], rule="reranked")
    assert list(index.model.towers) == ["text"]


def test_a_file_in_any_form_finds_itself(made):
    picture, sound = Path("photos/3.png"), Path("photos/deep/er/2.wav")
    shutil.copy(picture, "no-suffix")
    forms = {
        picture: [str(picture), picture, picture.read_bytes(), Image.open(picture), "./no-suffix"],
        sound: [str(sound), sound.read_bytes(), soundfile.read(sound)],
    }
    for file, queries in forms.items():
        for query in queries:
            assert made.search(query, 1) == [modalign.indexing.Hit(str(file), pytest.approx(1, abs=1e-4))]
    assert made.search("no-suffix", 1, rule="cosine")[0].score < 0.999


def test_a_clip_of_a_few_samples_can_be_reranked(model, photos):
    soundfile.write(photos / "click.wav", np.ones(5) / 2, 16_000)
    hits = modalign.index(model, photos, "index").search(TEXTS[2], rule="reranked", modality="audio")
    assert [Path(hit.path).suffix for hit in hits] == [".wav"] * 5


def test_paths_are_usable_from_any_directory(made, monkeypatch):
    assert made.paths[0] == "photos/0.png"
    for directory in ("photos", "deep"):
        monkeypatch.chdir(directory)
        assert all(Path(path).is_file() for path in [*made.paths, made.search(TEXTS[2])[0].path])


def test_mistakes_name_their_cause(made, converter_model):
    for query, options, message in [
        ("photos/typo.jpg", {}, "looks like a file"),
        (Path("typo"), {}, "does not exist"),
        (" ", {}, "empty"),
        ([TEXTS], {}, "one query"),
        (TEXTS, {"html": "all.html"}, "one query"),
        ("a ring", {"top": 0}, "at least 1"),
        ("a ring", {"rule": "best"}, "no rule 'best'"),
        ("a ring", {"modality": "video"}, "only audio and image"),
        ("a ring", {"model": converter_model}, "another model"),
        ("photos/0.png", {"rule": "reranked"}, "cosine"),
    ]:
        with pytest.raises(ModalignError, match=message):
            modalign.search(made, query, **options)
    with pytest.raises(ModalignError, match="not a modalign index"):
        Index("photos")


def test_the_page_holds_its_media_and_keeps_text_as_text(model, photos):
    (photos / "0.png").rename(photos / '"><script>.png')
    index = modalign.index(model, photos, "index")
    (photos / "1.png").unlink()
    index.search("<script>alert(1)</script>", 12, html="text.html")
    page = Path("text.html").read_text()
    assert "<script" not in page
    assert [page.count(part) for part in ("data:image/jpeg", "data:audio/mpeg", "Gone or")] == [7, 4, 1]
    index.search(Image.new("RGB", (8, 8)), 1, modality="audio", html="picture.html")
    assert Path("picture.html").read_text().count("data:image/jpeg") == 1


def test_a_page_never_replaces_a_photo(model, photos):
    index, before = modalign.index(model, photos, "index"), (photos / "0.png").read_bytes()
    with pytest.raises(ModalignError, match="left alone"):
        index.search("red", html=photos / "0.png")
    assert (photos / "0.png").read_bytes() == before


def test_a_query_in_another_encoding_is_refused(model, photos):
    with pytest.raises(ModalignError, match="UTF-8"):
        modalign.index(model, photos, "index").search("caf\udce9")


def test_saved_embeddings_read_back(made, monkeypatch):
    from pyarrow import parquet

    monkeypatch.setattr(store, "BLOCK_BYTES", 5 * made.embeddings[0].nbytes)
    made.save_embeddings("out.npy")
    made.save_embeddings("out.parquet")
    table = parquet.read_table("out.parquet").to_pydict()
    assert json.loads(Path("out.paths.json").read_text()) == table["path"] == made.paths
    np.testing.assert_array_equal(np.load("out.npy"), np.array(made.embeddings), strict=True)
    np.testing.assert_array_equal(table["embedding"], made.embeddings)
    with pytest.raises(ModalignError, match=".npy or .parquet"):
        made.save_embeddings("out.csv")


def test_the_commands(retrieval_model, photos, capsys):
    assert main(["index", str(retrieval_model), "photos", "--out", "index", "--embeddings", "out.npy"]) == 0
    assert capsys.readouterr().out == "12 files in index\n"
    assert main(["search", "index", "photos/5.png", "--top", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0] == {"path": "photos/5.png", "score": pytest.approx(1)}


@pytest.mark.parametrize("scores_per_pass", [24, 1_000])
def test_many_queries_give_what_each_gives_alone(made, monkeypatch, scores_per_pass):
    monkeypatch.setattr(searching, "SCORES_PER_PASS", scores_per_pass)
    mixed = [TEXTS[0], "photos/3.png", soundfile.read("photos/deep/er/2.wav"), *TEXTS[1:]]
    for queries, rule in ((mixed, None), (TEXTS, "reranked"), (np.array(TEXTS), "cosine"), (TEXTS[:1], None)):
        for query, hits in zip(queries, modalign.search(made, queries, 12, rule=rule), strict=True):
            alone = {hit.path: hit.score for hit in made.search(query, 12, rule=rule)}
            assert {hit.path: hit.score for hit in hits} == pytest.approx(alone, abs=1e-4)
    assert made.search([]) == []


def write_output(index, name):
    if name.endswith(".html"):
        index.search("red", html=name)
    else:
        index.save_embeddings(name)


def test_outputs_never_replace_a_users_file(made, retrieval_model):
    import pyarrow
    from pyarrow import parquet

    np.save("alone.npy", made.embeddings)
    np.save("pair.npy", made.embeddings)
    Path("pair.paths.json").write_text(json.dumps(made.paths))
    Path("list.paths.json").write_text('{"mine": 1}')
    made.save_embeddings("swapped.npy")
    np.save("swapped.npy", made.embeddings * 2)
    parquet.write_table(pyarrow.table({"path": ["a.jpg"], "embedding": [[1.0]]}), "table.parquet")
    texts = ["mine.html", "text.npy", "text.parquet"]
    for name in texts:
        Path(name).write_text("mine")
    Path("folder.npy").mkdir()
    before = {file: file.read_bytes() for file in Path().iterdir() if file.is_file()}
    for name in [*texts, "alone.npy", "pair.npy", "list.npy", "swapped.npy", "table.parquet", "folder.npy"]:
        with pytest.raises(ModalignError, match="left alone"):
            write_output(made, name)
    with pytest.raises(ModalignError, match="left alone"):
        modalign.explain(out="mine.html")
    assert main(["index", str(retrieval_model), "photos", "--out", "new", "--embeddings", "alone.npy"]) == 2
    assert before == {file: file.read_bytes() for file in Path().iterdir() if file.is_file()}
    assert not Path("new").exists()


@pytest.mark.parametrize("name", ["out.html", "out.npy", "out.parquet"])
def test_outputs_replace_their_own_kind_and_keep_links(made, name):
    Path(name).symlink_to(f"disk/{name}")
    Path("folder").symlink_to("disk")
    for target in (name, f"folder/{name}"):
        with pytest.raises(ModalignError, match="unmounted"):
            write_output(made, target)
    Path("disk").mkdir()
    Path("disk", name).touch()
    for _ in range(2):
        write_output(made, name)
        assert Path(name).is_symlink() and Path("disk", name).stat().st_size
