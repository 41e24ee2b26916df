import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.tiny_checkpoints import tiny_checkpoint
from tests.training.experiments import weights_of
from tests.training.two_processes import first_steps


@pytest.fixture(scope="module")
def launched(quick, tmp_path_factory):
    """Two agents, as on two machines, with a worker each."""
    folder = tmp_path_factory.mktemp("torchrun")
    settings = {**quick, "image_encoder": str(tiny_checkpoint("dinov2")), "device": "cpu"}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--max-restarts", "3"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1"]
    job = ["-m", "tests.training.two_processes", json.dumps(settings), str(folder)]
    environment = {**os.environ, "MODALIGN_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    with (folder / "log").open("a") as log:
        agents = [
            subprocess.Popen(
                [*launcher, *meeting, *job], cwd=Path(__file__).parents[2], env=environment, stderr=log
            )
            for _ in range(2)
        ]
    try:
        statuses = [agent.wait(timeout=400) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert statuses == [0, 0], (folder / "log").read_text()
    return settings, folder, (folder / "log").read_text()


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
