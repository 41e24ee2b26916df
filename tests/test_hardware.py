import pytest
import torch

from modalign import ModalignError
from modalign.hardware import choose_device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no working GPU")
def test_a_card_that_is_visible_but_cannot_compute_is_passed_over(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto") == torch.device("cpu")
    assert "Using the CPU" in capsys.readouterr().err
    with pytest.raises(ModalignError, match="cuda cannot be used"):
        choose_device("cuda")
