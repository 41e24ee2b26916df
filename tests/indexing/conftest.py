import shutil
from pathlib import Path

import pytest

import modalign


@pytest.fixture
def photos(scenes, tmp_path, monkeypatch):
    """Eight pictures and four sounds in `photos`, below a fresh current directory."""
    monkeypatch.chdir(tmp_path)
    Path("photos/deep/er").mkdir(parents=True)
    for number in range(8):
        shutil.copy(scenes / f"images/train-{number:04}.png", f"photos/{number}.png")
    for number in range(4):
        shutil.copy(scenes / f"audio/train-{number:04}.wav", f"photos/deep/er/{number}.wav")
    return Path("photos")


@pytest.fixture(scope="session")
def model(retrieval_model):
    return modalign.load(retrieval_model)


@pytest.fixture
def made(model, photos):
    return modalign.index(model, photos, "index")
