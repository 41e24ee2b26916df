import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from modalign.encoders import load_encoder
from modalign.encoders.batching import batch_runner
from tests.tiny_checkpoints import tiny_checkpoint


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_workers_share_the_cores_and_leave_the_thread_count_as_it_was():
    with batch_runner(lambda batch: (batch, torch.get_num_threads()), concurrent=True) as run_all:
        assert run_all("abc") == [("a", 1), ("b", 1), ("c", 1)]
        assert run_all("a") == [("a", 2)]
    assert torch.get_num_threads() == ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == 2


@pytest.mark.parametrize("frozen", [True, False])
def test_only_a_frozen_encoder_runs_in_workers_and_it_gives_the_same_tokens(frozen):
    encoder = load_encoder(str(tiny_checkpoint("bert")), precision="float32", frozen=frozen)
    texts, callers = [" ".join(["dog"] * words) for words in (9, 1, 5, 3, 7, 2)], set()
    together = encoder.encode(texts)
    encoder.batch_elements = 1
    encoder.register_forward_hook(lambda *_: callers.add(threading.current_thread()))
    assert_close(encoder.encode(texts).rows(), together.rows(), atol=1e-5, rtol=0)
    assert (threading.current_thread() not in callers) == frozen
