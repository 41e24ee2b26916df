import os
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MODALIGN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from modalign.datasets import generate_scenes

    return generate_scenes(tmp_path_factory.mktemp("data") / "scenes", train=64, val=16, test=16)


@pytest.fixture(scope="session")
def quick(scenes, private_cache):
    """Settings for a few steps with our own tiny encoders."""
    return {"data": str(scenes), "preset": "tiny", "epochs": 2, "batch_size": 32, "precision": "float32"}


def trained(factory, quick, **settings):
    import modalign

    return modalign.train(**quick, **settings, out=factory.mktemp("model")).folder


@pytest.fixture(scope="session")
def retrieval_model(tmp_path_factory, quick):
    return trained(tmp_path_factory, quick, fusion="perceiver", rerank=True)


@pytest.fixture(scope="session")
def converter_model(tmp_path_factory, quick):
    return trained(tmp_path_factory, quick, fusion="converter", rerank=True)


@pytest.fixture(scope="session")
def caption_model(tmp_path_factory, quick):
    return trained(tmp_path_factory, quick, fusion="perceiver", objective="caption")
