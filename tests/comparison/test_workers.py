import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

import modalign
from modalign.comparison import workers
from modalign.comparison.workers import count_workers, run_jobs
from modalign.errors import BadArgument, ModalignError

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.is_available(), reason="workers need Linux, and no GPU"
)


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(workers, "count_workers", lambda jobs, device: 2)


@pytest.mark.parametrize(
    ("jobs", "threads", "gigabytes", "expected"),
    [(13, 2, 64, 2), (13, 1, 64, 1), (1, 2, 64, 1), (3, 16, 64, 1), (13, 16, 64, 13), (13, 2, 3, 1)],
)
def test_workers_are_used_only_where_they_pay(monkeypatch, jobs, threads, gigabytes, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gigabytes * 2**30))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=2**30))
    assert count_workers(jobs, CPU) == expected
    assert count_workers(jobs, torch.device("meta")) == 1


def test_results_keep_their_order(two_workers):
    results = run_jobs([lambda number=number: (number, os.getpid()) for number in range(5)], CPU)
    assert [number for number, _ in results] == list(range(5))
    assert os.getpid() not in {process for _, process in results}


def refuse():
    raise BadArgument("tokens", "is wrong")


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (refuse, BadArgument, "tokens is wrong"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ModalignError, "was killed"),
    ],
)
def test_a_fault_reaches_the_caller_and_stops_the_other_jobs(two_workers, fault, kind, message):
    forever = partial(time.sleep, 600)
    with pytest.raises(kind, match=message):
        run_jobs([forever, fault, forever, forever], CPU)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(ending):
    script = (
        "import os, signal, time; from modalign.comparison import workers;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "workers.count_workers = lambda *arguments: 2;"
        "workers.run_jobs([lambda: (os.write(1, b'began\\n'), time.sleep(600))] * 3, None)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"began\n"] * 2
        parent.send_signal(ending)
        assert parent.communicate(timeout=60)[0] == b""  # The pipe ends only once the workers have.


def test_a_comparison_gives_the_same_models_with_workers(quick, tmp_path, monkeypatch):
    settings = {**quick, "methods": "converter,cca", "seeds": 2, "epochs": 1, "learning_rate": "1e-3,3e-3"}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = modalign.compare(**settings, out=tmp_path / "alone")
        monkeypatch.setattr(workers, "count_workers", lambda jobs, device: 2)
        together = modalign.compare(**settings, out=tmp_path / "together")
    finally:
        torch.set_num_threads(threads)
    assert together["differences"] == alone["differences"]
    weights = [sorted((tmp_path / run).rglob("*.safetensors")) for run in ("alone", "together")]
    assert weights[0]
    assert [file.read_bytes() for file in weights[0]] == [file.read_bytes() for file in weights[1]]
