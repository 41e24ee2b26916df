import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.benches import weights_of
from tests.training.two_processes import first_steps


@pytest.fixture(scope="module")
def launched(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    settings = {**quick, "image_encoder": str(tiny_checkpoint("dinov2")), "device": "cpu"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = ["--nproc-per-node", "2", "--max-restarts", "1", "-m", "tests.training.two_processes"]
    done = subprocess.run(
        [*launcher, *job, json.dumps(settings), str(folder)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "MODALIGN_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return settings, folder, done.stderr


def test_two_processes_give_the_loss_and_gradients_of_one(launched):
    settings, folder, _ = launched
    expected = first_steps(settings)
    for rank in range(2):
        assert_close(torch.load(folder / f"steps-{rank}.pt"), expected, atol=1e-5, rtol=1e-4)


def test_the_encoding_is_shared(launched):
    assert "Caching 32 image inputs" in launched[2] and "Caching 64 image inputs" not in launched[2]


def test_a_killed_worker_resumes_to_the_same_weights(launched):
    _, folder, log = launched
    assert "Resuming from step" in log
    assert weights_of(folder / "killed") == weights_of(folder / "whole") != {}
