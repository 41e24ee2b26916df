import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
NEEDS_NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="torch drives one accelerator at a time")


@pytest.mark.parametrize(
    "device", [pytest.param("mock", marks=NEEDS_NO_GPU), pytest.param("cuda", marks=NEEDS_GPU)]
)
def test_every_job_runs_on_an_accelerator(device):
    # In a process of its own, since the mock device cannot be taken out of torch again.
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/device_jobs.py"],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "TEST_DEVICE": device},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
