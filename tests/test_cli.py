import errno
import io
import json
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import modalign
from modalign.cli import main


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_train_then_evaluate(capsys, scenes, tmp_path):
    flags = ["--data", scenes, "--preset", "tiny", "--fusion", "cca", "--out", tmp_path]
    assert run(capsys, "train", *flags)[:2] == (0, f"{tmp_path}\n")
    _, printed, _ = run(capsys, "evaluate", tmp_path, "--data", scenes, "--json")
    figures = json.loads(printed)
    assert figures == modalign.evaluate(tmp_path, scenes)
    assert (
        set(figures["image_to_text"]) == set(figures["corrected"]["text_to_audio"]) >= {"R@1", "median_rank"}
    )
    assert "text_to_image, corrected" in run(capsys, "evaluate", tmp_path, "--data", scenes)[1]


def test_caption_prints_one_line_a_file(capsys, caption_model, scenes):
    files = [next(scenes.rglob("*.png")), next(scenes.rglob("*.wav"))]
    captions = modalign.load(caption_model).caption(files)
    lines = run(capsys, "caption", caption_model, *files)[1].splitlines()
    assert [line.split("\t") for line in lines] == [
        [str(file), text] for file, text in zip(files, captions, strict=True)
    ]
    assert len(run(capsys, "caption", caption_model, *files, "--together", "--beams", 2)[1].splitlines()) == 1
    assert "wrong media" in run(capsys, "evaluate", caption_model, "--data", scenes)[1]


def test_index_then_search(capsys, retrieval_model, scenes, tmp_path):
    assert run(capsys, "index", retrieval_model, scenes, "--out", tmp_path / "index")[0] == 0
    picture = next(scenes.rglob("*.png"))
    hits = json.loads(run(capsys, "search", tmp_path / "index", picture, "--top", 3, "--json")[1])
    assert (
        len(hits) == 3
        and picture.samefile(hits[0]["path"])
        and hits[0]["score"] == pytest.approx(1, abs=1e-3)
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "COMMAND"),
        ("train", "--data"),
        ("compare --data nowhere.csv", "nowhere.csv"),
        ("compare --seeds none", "seeds"),
        ("compare --config nowhere.yaml", "nowhere.yaml"),
        ("compare --device abacus", "abacus"),
        ("train --data scenes --batch-size 0", "--batch-size must be above 0"),
        ("train --data scenes --fusion blender", "Known: blind, converter"),
        ("train --data scenes --fusion-options {perceiver:{depth:1}}", "mapping|options|setting"),
        ("train --data scenes --image-encoder no/such-model", "no/such-model"),
        ("train --data scenes --objective caption --prompt <image>", "placeholder"),
        ("train --data scenes --fusion-options '{percever: {layers: 1}}'", "percever"),
        ("train --data scenes --fusion-options '{perceiver: {heads: 0}}'", "at least 1"),
        ("train --data scenes --encoder-options '{images: {layers: 1}}'", "'images'"),
        ("train --data scenes --encoder-options '{image: {precision: float32}}'", "cannot set precision"),
        ("train --config /dev/null", "Say what to train on"),
        ("index model photos --out index --embeddings all.csv", ".npy or .parquet"),
        ("evaluate runs/nothing/here --data scenes", "runs/nothing/here"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_writes_nothing(
    capsys, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    status, printed, message = run(capsys, *shlex.split(arguments))
    assert (status, printed) == (2, "") and message.count("modalign: ") == 1
    assert any(word in message for word in cause.split("|"))
    assert not list(tmp_path.iterdir())


def test_a_piped_config_is_read_once(tmp_path):
    command = [sys.executable, "-m", "modalign", "train", "--config", "/dev/stdin"]
    done = subprocess.run(command, input="data: nowhere.csv", capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "nowhere.csv" in done.stderr


def test_a_command_that_trains_ends_without_a_librarys_report_of_leaks(scenes, tmp_path):
    options = ["--data", scenes, "--preset", "tiny", "--epochs", "1", "--out", tmp_path / "model"]
    command = [sys.executable, "-m", "modalign", "train", *options]
    assert "leaked" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def exhaust_memory(**settings):
    torch.empty(2**60, dtype=torch.uint8)


def fill_disk(**settings):
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt(**settings):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "status", "advice"),
    [(exhaust_memory, 2, "--batch-size"), (fill_disk, 2, "disk is full"), (interrupt, 130, "same command")],
)
def test_a_fault_says_what_to_do(capsys, monkeypatch, fault, status, advice):
    monkeypatch.setattr(modalign, "compare", fault)
    outcome = run(capsys, "compare")
    assert outcome[0] == status and advice in outcome[2]


def test_inspect_and_cache_load_no_model_library(scenes):
    script = (
        "import sys; from modalign.cli import main;"
        f"main(['cache']); main(['inspect', {str(scenes)!r}, '--json']);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout[done.stdout.index("{") :])["items"] == 96


def test_output_survives_a_terminal_that_is_not_utf8(monkeypatch):
    monkeypatch.setattr(modalign, "search", lambda **arguments: [SimpleNamespace(path="雪é.jpg", score=1)])
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert (main(["search", "index", "snow"]), main(["inspect", "雪.csv"])) == (0, 2)
    assert rb"\u96ea" + b"\xe9.jpg" in sys.stdout.buffer.getvalue()
    assert rb"\u96ea.csv" in sys.stderr.buffer.getvalue()
