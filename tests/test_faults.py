"""Real signals and failing writes at random moments. FAULT_ROUNDS=20 runs the long version."""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import pytest

import modalign
from modalign.cli import main
from tests.tiny_checkpoints import tiny_checkpoint

resource = pytest.importorskip("resource")

ROUNDS = int(os.environ.get("FAULT_ROUNDS", 0))
EXIT_STATUS = {"kill": -signal.SIGKILL, "interrupt": 130, "full disk": 2}
COMMANDS = ["train", "compare", "index", "cache"]
QUICK = [("train", "kill"), ("compare", "interrupt"), ("index", "kill"), ("cache", "full disk")]
CASES = [(command, fault) for command in COMMANDS for fault in EXIT_STATUS] if ROUNDS else QUICK
PRELOADED = [
    "modalign.comparison.protocol",
    "modalign.indexing",
    "modalign.encoders.pretrained.audio",
    "modalign.encoders.pretrained.text",
    "modalign.encoders.pretrained.vision",
    "matplotlib.figure",
    "torch._dynamo",
    "torchaudio",
    "tests.test_faults",
]


def strike(fault):
    if fault == "full disk":  # From now on, no file can grow past its first bytes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
    else:
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGINT)


def child(arguments, cache, fault, delay):
    import torch

    torch.set_num_threads(1)
    os.environ.update(MODALIGN_CACHE=str(cache), HF_HUB_OFFLINE="1")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
    if fault:
        timer = threading.Timer(delay, strike, [fault])
        timer.daemon = True
        timer.start()
    os._exit(main(arguments))


def run(arguments, folder, fault=None, delay=0.0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(
        target=child, args=([*arguments, "--out", str(folder / "out")], folder / "cache", fault, delay)
    )
    process.start()
    started = time.monotonic()
    process.join(300)
    process.kill()
    return process.exitcode, time.monotonic() - started


def outcome(command, folder):
    out = folder / "out"
    if command == "index":
        index = modalign.Index(out)
        return list(index.paths), index.embeddings.tobytes()
    weights = {file.relative_to(out): file.read_bytes() for file in out.rglob("model*.safetensors")}
    assert weights
    return weights, command == "compare" and json.loads((out / "results.json").read_text())["differences"]


@pytest.fixture(scope="module")
def arguments(scenes, retrieval_model):
    tiny = ["--data", str(scenes), "--preset", "tiny", "--epochs", "1", "--batch-size", "22"]
    towers = {"--image-encoder": "dinov2", "--text-encoder": "bert", "--audio-encoder": "whisper"}
    frozen = [word for flag, kind in towers.items() for word in (flag, str(tiny_checkpoint(kind)))]
    return {
        "train": ["train", *tiny],
        "compare": ["compare", *tiny, "--seeds", "1", "--methods", "converter,perceiver"],
        "index": ["index", str(retrieval_model), str(scenes)],
        "cache": ["train", *tiny, *frozen, "--fusion", "cca"],
    }


@pytest.mark.parametrize(("command", "fault"), CASES)
def test_the_same_command_finishes_with_the_uninterrupted_result(arguments, tmp_path, command, fault):
    status, duration = run(arguments[command], tmp_path / "whole")
    assert status == 0
    expected = outcome(command, tmp_path / "whole")
    moments, struck = random.Random(f"{command} {fault}"), 0
    for attempt in range(10 * max(ROUNDS, 1)):
        folder = tmp_path / str(attempt)
        status, took = run(arguments[command], folder, fault, moments.uniform(0.02, 1) * duration)
        if status == 0:  # It finished before the moment came.
            duration = took
        else:
            assert status == EXIT_STATUS[fault]
            assert run(arguments[command], folder)[0] == 0
            struck += 1
        assert outcome(command, folder) == expected
        if struck >= max(ROUNDS, 1):
            return
    pytest.fail("The command kept finishing before the fault.")
